"""The four kinds of constraint, compiled by llguidance and cached."""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from tandem.workers.errors import quote
from tandem.workers.processors.grammar.guard import try_compiling
from tandem.workers.processors.grammar.matchers import BYTES, LIMITS, serialize
from tandem.workers.processors.grammar.schema import enforceable, relax
from tandem.workers.processors.vocabulary import Vocabulary

CACHED_GRAMMARS = 64


def from_json_schema(text: str) -> str:
    return serialize(json_schema=enforceable(text))


def from_regex(pattern: str) -> str:
    return serialize(lark_grammar=f"start: /{regex_to_lark(pattern, 'dw')}/" if pattern else 'start: ""')


def from_grammar(text: str) -> str:
    try:
        return serialize(lark_grammar=any_to_lark(text))
    except Exception as error:  # the converter raises plain Exceptions
        raise ValueError(f"is neither Lark with a 'start:' rule nor GBNF: {quote(str(error))}") from None


def from_texts(texts: Sequence[str]) -> str:
    # As one terminal they are a trie in the lexer; as rules they would overflow a row of the parser.
    literals = " | ".join(json.dumps(text, ensure_ascii=False) for text in dict.fromkeys(texts) if text)
    start = "start: TEXT?" if "" in texts else "start: TEXT"
    return serialize(lark_grammar=f"{start}\nTEXT: {literals}" if literals else 'start: ""')


def relaxed(vocabulary: Vocabulary, schemas: Sequence[dict[str, Any]]) -> list[tuple[dict[str, Any], list[str]]]:
    """`schema.relax` for each of a client's schemas, as a server should call it."""
    return [relax(schema) for schema in schemas]


@lru_cache(maxsize=CACHED_GRAMMARS)
def check_compile_limits(translate: Callable[[Any], str], source: str | tuple[str, ...]) -> None:
    """Raise `ValueError` for a constraint that would crash or stall the process that compiled it."""
    try_compiling(translate(source))


@lru_cache(maxsize=CACHED_GRAMMARS)
def compiled(vocabulary: Vocabulary, translate: Callable[[Any], str], source: str | tuple[str, ...]) -> LLMatcher:
    """A matcher before its first token, shared: only ever call `deep_copy` on it. Raises `ValueError`."""
    matcher = LLMatcher(vocabulary.ll_tokenizer, translate(source), log_level=0, limits=LIMITS)
    # llguidance never raises. The first mask detects a grammar that admits no text, and fills the copies' cache.
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(f"cannot be enforced: {error_message(matcher)}")
    return matcher


@lru_cache(maxsize=CACHED_GRAMMARS)
def compiled_for_bytes(translate: Callable[[Any], str], source: str | tuple[str, ...]) -> LLMatcher:
    """The same for a vocabulary of single bytes. It does not raise: an error stays in the matcher."""
    return LLMatcher(BYTES, translate(source), log_level=0, limits=LIMITS)


def error_message(matcher: LLMatcher) -> str:
    """The matcher's error as one printable line."""
    message = matcher.get_error().partition("<non-verbose")[0].partition(" Enable 'coerce_one_of'")[0]
    message = "no text that this model can write satisfies it" if message.strip() == "NoExtensionBias" else message
    message = " ".join("".join(char if char.isprintable() else " " for char in message).split())
    return message if len(message) <= 400 else f"{message[:200]} ... {message[-200:]}"
