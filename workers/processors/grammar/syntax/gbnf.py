"""From GBNF to a Lark grammar of exactly the same language."""

import json
from bisect import bisect_left
from itertools import pairwise

from tandem.workers.processors.grammar.syntax.expressions import (
    Alternation,
    Chars,
    Concatenation,
    Expression,
    Lexeme,
    Ranges,
    Reference,
    Repetition,
    Rules,
    Text,
    TokenIds,
    leaves,
)
from tandem.workers.processors.grammar.syntax.gbnf_parser import ROOT, TokenTable, parse
from tandem.workers.processors.grammar.syntax.lexemes import divide

_NOTHING = r"/[^\s\S]/"


def gbnf_to_lark(text: str, tokens: TokenTable) -> str:
    """Raises `ValueError`."""
    try:
        return _Writer(*divide(parse(text, tokens), ROOT)).grammar()
    except RecursionError:
        raise ValueError("GBNF: its groups and repetitions nest too deeply; give the inner ones names") from None


class _Writer:
    """Every group gets a name, because llguidance allows little nesting. Equal groups get the same one."""

    def __init__(self, rules: Rules, terminals: Rules) -> None:
        self._rules, self._terminals = rules, terminals
        self._numbers = {name: number for number, name in enumerate({**terminals, **rules})}
        self._groups: dict[tuple[str, bool], str] = {}
        tokens = [leaf for body in rules.values() for leaf in leaves(body) if isinstance(leaf, TokenIds)]
        self._token_edges = sorted({edge for leaf in tokens for low, high in leaf.ranges for edge in (low, high + 1)})

    def grammar(self) -> str:
        lines = [f"start: r{self._numbers[ROOT]}"]
        for rules, lexical in ((self._rules, False), (self._terminals, True)):
            lines += [
                f"{self._atom(Reference(name), lexical)}: {self._body(body, lexical)}" for name, body in rules.items()
            ]
        return "\n".join([*lines, *(f"{name}: {body}" for (body, _), name in self._groups.items())])

    def _body(self, expression: Expression, lexical: bool) -> str:
        match expression:
            case Concatenation(items):
                return " ".join([self._atom(item, lexical) for item in items]) or '""'
            case Alternation(items):
                return " | ".join([self._atom(item, lexical) for item in items])
            case Repetition(_, _, 0):
                return '""'
            case Repetition(item, least, most):
                return f"{self._atom(item, lexical)}{{{least},{most or ''}}}"
            case TokenIds(ranges):
                return " | ".join(self._token_ranges(ranges)) or _NOTHING
        return self._atom(expression, lexical)

    def _atom(self, expression: Expression, lexical: bool) -> str:
        match expression:
            case Text(text):
                return json.dumps(text)
            case Chars(ranges):
                inside = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
                return f"/[{inside}]/" if inside else _NOTHING
            case Reference(name):
                return f"{'R' if lexical else 'r'}{self._numbers[name]}"
            case Lexeme(body):
                return self._atom(body, True)
        key = self._body(expression, lexical), lexical
        return self._groups.setdefault(key, f"{'G' if lexical else 'g'}{len(self._groups)}")

    def _token_ranges(self, ranges: Ranges) -> list[str]:
        """Cut wherever any range of the grammar ends: llguidance follows only one of two ranges that overlap."""
        edges = self._token_edges
        cuts = [edges[bisect_left(edges, low) : bisect_left(edges, high + 1) + 1] for low, high in ranges]
        return [f"<[{low}-{end - 1}]>" for some in cuts for low, end in pairwise(some)]
