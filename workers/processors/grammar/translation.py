"""The four kinds of constraint, each translated to llguidance's own form. All raise `ValueError`."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from llguidance import regex_to_lark

from tandem.workers.processors.grammar.matchers import serialize
from tandem.workers.processors.grammar.schema import enforceable
from tandem.workers.processors.grammar.syntax.gbnf import gbnf_to_lark
from tandem.workers.processors.grammar.syntax.gbnf_parser import TokenTable, is_gbnf
from tandem.workers.processors.grammar.syntax.lark import to_llguidance

Translate = Callable[[Any, TokenTable], str]


def from_json_schema(text: str, tokens: TokenTable) -> str:
    return serialize(json_schema=enforceable(text))


def from_regex(pattern: str, tokens: TokenTable) -> str:
    return serialize(lark_grammar=f"start: /{regex_to_lark(pattern, 'dw')}/" if pattern else 'start: ""')


def from_grammar(text: str, tokens: TokenTable) -> str:
    text = text.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")
    return serialize(lark_grammar=gbnf_to_lark(text, tokens) if is_gbnf(text) else to_llguidance(text))


def from_texts(texts: Sequence[str], tokens: TokenTable) -> str:
    # As one terminal they are a trie in the lexer; as rules they would overflow a row of the parser.
    literals = " | ".join(json.dumps(text) for text in dict.fromkeys(texts) if text)
    start = "start: TEXT?" if "" in texts else "start: TEXT"
    return serialize(lark_grammar=f"{start}\nTEXT: {literals}" if literals else 'start: ""')
