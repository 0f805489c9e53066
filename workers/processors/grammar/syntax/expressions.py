"""The right-hand side of a grammar's rule. Expressions compare by identity, so each is one place in a grammar."""

from collections.abc import Iterable
from dataclasses import dataclass

Ranges = tuple[tuple[int, int], ...]  # inclusive, sorted and disjoint


@dataclass(frozen=True, slots=True, eq=False)
class Chars:
    """Any one of these code points."""

    ranges: Ranges


@dataclass(frozen=True, slots=True, eq=False)
class Text:
    text: str


@dataclass(frozen=True, slots=True, eq=False)
class TokenIds:
    """Any one of these tokens of the model."""

    ranges: Ranges


@dataclass(frozen=True, slots=True, eq=False)
class Reference:
    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Concatenation:
    items: tuple["Expression", ...]


@dataclass(frozen=True, slots=True, eq=False)
class Alternation:
    items: tuple["Expression", ...]


@dataclass(frozen=True, slots=True, eq=False)
class Repetition:
    item: "Expression"
    least: int
    most: int | None


@dataclass(frozen=True, slots=True, eq=False)
class Lexeme:
    """A regular expression that the lexer matches, where the parser sees one symbol."""

    body: "Expression"


Expression = Chars | Text | TokenIds | Reference | Concatenation | Alternation | Repetition | Lexeme
Rules = dict[str, Expression]


def concatenation(items: Iterable[Expression]) -> Expression:
    return parts[0] if len(parts := tuple(items)) == 1 else Concatenation(parts)


def alternation(items: Iterable[Expression]) -> Expression:
    return parts[0] if len(parts := tuple(items)) == 1 else Alternation(parts)


def leaves(expression: Expression) -> list[Expression]:
    """All that is not made of other expressions. A lexeme counts as one."""
    found: list[Expression] = []
    pending = [expression]
    while pending:
        match node := pending.pop():
            case Concatenation(items) | Alternation(items):
                pending += reversed(items)
            case Repetition(item):
                pending.append(item)
            case _:
                found.append(node)
    return found


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(pair for pair in ranges if pair[0] <= pair[1]):
        if result and low <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(high, result[-1][1])
        else:
            result.append((low, high))
    return tuple(result)


def complement(ranges: Iterable[tuple[int, int]], last: int) -> Ranges:
    """The numbers from 0 to `last` that are in none of the ranges."""
    edges = [-1, *(edge for pair in merged(ranges) for edge in pair), last + 1]
    return merged((after + 1, min(before - 1, last)) for after, before in zip(edges[::2], edges[1::2], strict=True))
