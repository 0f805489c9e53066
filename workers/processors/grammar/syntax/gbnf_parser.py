"""Parses GBNF, the grammar format of llama.cpp, in time that is linear in its length."""

import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

from tandem.workers.errors import quote
from tandem.workers.processors.grammar.syntax.expressions import (
    Chars,
    Expression,
    Reference,
    Repetition,
    Rules,
    Text,
    TokenIds,
    alternation,
    complement,
    concatenation,
    merged,
)

ROOT = "root"
MAX_NESTING = 256  # of groups and repetitions within one rule
MAX_COUNT = 10**9
MAX_SYMBOLS = 100_000  # and bars, in all rules

_SURROGATES = (0xD800, 0xDFFF)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", **{char: char for char in '\\"[]-'}}
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*+")
_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*+")
_NAME = re.compile(r"[A-Za-z0-9_-]+")
_NUMBER = re.compile(r"[0-9]{1,20}")
_PLAIN_TEXT = re.compile(r'[^"\\]+')
_CODE_POINT = re.compile(r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8})")
_TOKEN_NAME = re.compile(r"<[^>]*>")


@dataclass(frozen=True, slots=True)
class TokenTable:
    """What a grammar can know of the model's tokens."""

    size: int = 0
    ids: Mapping[str, int] = field(default_factory=dict)  # of those that are written <like this>


def is_gbnf(text: str) -> bool:
    """Whether it opens with `name ::=`."""
    return _Parser(text, TokenTable()).opens_rule()


def parse(text: str, tokens: TokenTable) -> Rules:
    """Raises `ValueError` with the line and column of the first fault."""
    return _Parser(text, tokens).rules()


class _Parser:
    def __init__(self, text: str, tokens: TokenTable) -> None:
        self._text, self._tokens, self._at = text, tokens, 0
        self._symbols = 0
        self._references: dict[str, int] = {}  # where each name is first used

    def opens_rule(self) -> bool:
        self._match(_LINES)
        named = self._match(_NAME)
        self._match(_SPACE)
        return bool(named) and self._take("::=")

    def rules(self) -> Rules:
        rules: Rules = {}
        self._match(_LINES)
        while self._peek():
            name = self._match(_NAME) or self._fail("a rule's name")
            self._match(_SPACE)
            self._expect("::=")
            self._match(_LINES)
            rules[name] = self._alternatives(0)[0]  # a later definition replaces an earlier one
            if self._peek() not in ("", "\r", "\n"):
                self._fail("the end of the rule")
            self._match(_LINES)
        for name, first_use in self._references.items():
            if name not in rules:
                self._at = first_use
                self._refuse(f"rule {quote(name)} is not defined")
        if ROOT not in rules:
            raise ValueError(f"GBNF needs a rule named '{ROOT}' (got {quote(list(rules))})")
        return rules

    def _alternatives(self, depth: int) -> tuple[Expression, int]:
        """With the nesting at its deepest point. Within parentheses, where `depth` is not 0, lines may break."""
        space, deepest = _LINES if depth else _SPACE, depth
        options: list[list[Expression]] = [[]]
        while True:
            self._symbols += 1
            if self._symbols > MAX_SYMBOLS:
                self._refuse(f"a grammar must have at most {MAX_SYMBOLS} symbols and bars")
            if self._take_bar():
                options.append([])
                continue
            if self._peek() == "(":
                self._check_nesting(depth + 1)
                self._at += 1
                self._match(_LINES)
                item, nesting = self._alternatives(depth + 1)
                self._expect(")")
            elif atom := self._atom():
                item, nesting = atom, depth
            else:
                return alternation(map(concatenation, options)), deepest
            self._match(space)
            while counts := self._counts(space):
                item, nesting = Repetition(item, *counts), nesting + 1
                self._check_nesting(nesting)
                self._match(space)
            options[-1].append(item)
            deepest = max(deepest, nesting)

    def _take_bar(self) -> bool:
        """It may also open a line, which llama.cpp allows only within parentheses."""
        start = self._at
        self._match(_LINES)
        if found := self._take("|"):
            self._match(_LINES)
        else:
            self._at = start
        return found

    def _atom(self) -> Expression | None:
        if self._take('"'):
            return self._literal()
        if self._take("["):
            return self._class()
        if self._take("."):
            return _chars((), negated=True)
        if self._peek() in ("<", "!"):
            return self._token_ids()
        if name := self._match(_NAME):
            self._references.setdefault(name, self._at - len(name))
            return Reference(name)
        return None

    def _literal(self) -> Expression:
        parts = []
        while not self._take('"'):
            if not (plain := self._match(_PLAIN_TEXT)):
                code = self._char("'\"'")
                if code > sys.maxunicode or _SURROGATES[0] <= code <= _SURROGATES[1]:
                    self._refuse(f"U+{code:04X} is not a character; write one above U+FFFF as \\U and eight digits")
            parts.append(plain or chr(code))
        return Text("".join(parts))

    def _class(self) -> Expression:
        negated, ranges = self._take("^"), []
        while not self._take("]"):
            low = self._char("']'")
            is_range = not self._text.startswith("-]", self._at) and self._take("-")
            ranges.append((low, self._char("']'") if is_range else low))
        return _chars(ranges, negated=negated) if ranges else Text("")

    def _char(self, closing: str) -> int:
        if escape := self._match(_CODE_POINT):
            return int(escape[2:], 16)
        char = self._peek() or self._fail(closing)
        if char == "\\":
            char = _ESCAPES.get(self._text[self._at + 1 : self._at + 2]) or self._fail(
                r"one of the escapes \t \r \n \\ \" \[ \] \- \xHH \uHHHH \UHHHHHHHH"
            )
            self._at += 1
        self._at += 1
        return ord(char)

    def _token_ids(self) -> TokenIds:
        negated, ranges = self._take("!"), list[tuple[int, int]]()
        if self._take("<["):
            while not ranges or self._take(","):
                low = self._number()
                high = self._number() if self._take("-") else low
                if not low <= high < self._tokens.size:
                    self._refuse(f"token ids must ascend and be below {self._tokens.size} (got {low} to {high})")
                ranges.append((low, high))
            self._expect("]>")
        elif (name := self._match(_TOKEN_NAME) or self._fail("a token, as <name> or <[id]>")) in self._tokens.ids:
            ranges.append((self._tokens.ids[name],) * 2)
        else:
            self._refuse(f"{quote(name)} is not one token of this model; put text in double quotes")
        return TokenIds(complement(ranges, self._tokens.size - 1) if negated else merged(ranges))

    def _counts(self, space: re.Pattern[str]) -> tuple[int, int | None] | None:
        if counts := _OPERATORS.get(self._peek()):
            self._at += 1
            return counts
        if not self._take("{"):
            return None
        self._match(space)
        least = self._number()
        most: int | None = least
        self._match(space)
        if self._take(","):
            self._match(space)
            most = None if self._peek() == "}" else self._number()
            self._match(space)
        self._expect("}")
        if least > MAX_COUNT or (most is not None and most < least):
            self._refuse(f"a repetition's counts must ascend, from at most {MAX_COUNT} (got {least} and {most})")
        return least, None if most is None or most > MAX_COUNT else most

    def _number(self) -> int:
        return int(self._match(_NUMBER) or self._fail("a number"))

    def _check_nesting(self, nesting: int) -> None:
        if nesting > MAX_NESTING:
            self._refuse(f"groups and repetitions must nest at most {MAX_NESTING} deep")

    def _peek(self) -> str:
        return self._text[self._at : self._at + 1]

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _take(self, text: str) -> bool:
        found = self._text.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _expect(self, text: str) -> None:
        if not self._take(text):
            self._fail(f"'{text}'")

    def _fail(self, expected: str) -> NoReturn:
        rest = self._text[self._at : self._at + 20]
        self._refuse(f"expected {expected} (got {quote(rest) if rest else 'the end'})")

    def _refuse(self, message: str) -> NoReturn:
        line, column = self._text.count("\n", 0, self._at) + 1, self._at - self._text.rfind("\n", 0, self._at)
        raise ValueError(f"GBNF line {line}, column {column}: {message}")


def _chars(ranges: Iterable[tuple[int, int]], *, negated: bool) -> Chars:
    excluded = ranges if negated else complement(ranges, sys.maxunicode)
    return Chars(complement([*excluded, _SURROGATES], sys.maxunicode))
