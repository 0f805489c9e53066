"""Writes a grammar in llguidance's Lark, in which a chat format's markers are tokens by id.

llguidance's lexer is greedy and never goes back. So alternatives that start alike are written as whole terminals, and
free text is one terminal together with the delimiter that ends it.
"""

import json
from typing import Any

from tandem.workers.chat_format import CALL_ID
from tandem.workers.processors.strict_json import read_json
from tandem.workers.processors.thought import Markers

ANY_TEXT = "/(?s:.*)/"


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_of(schema: Any) -> str:
    """Raises `ValueError`."""
    value = read_json(schema) if isinstance(schema, str) else schema
    return "%json " + json.dumps(value, ensure_ascii=False, separators=(",", ":"))


class LarkWriter:
    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def name(self) -> str:
        """For a rule that refers to itself, and is defined later."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, *alternatives: str, kind: str = "rule") -> str:
        body = " | ".join(each.strip() or '""' for each in alternatives)
        if (kind, body) not in self._names:
            name = self._names[kind, body] = self.name().upper() if kind == "terminal" else self.name()
            self.define(f"{name}[lazy]" if kind == "lazy" else name, body)
        return self._names[kind, body]

    def literal(self, text: str) -> str:
        """A text of the format."""
        return " /[A-Za-z0-9]{9}/ ".join(
            " ".join(_symbol(part) for part in self._split(piece)) for piece in text.split(CALL_ID)
        )

    def followed(self, pattern: str, text: str) -> str:
        """`pattern` and then the format's `text`, in one terminal up to the first marker."""
        head, rest = self._head(text)
        return " ".join(
            [self.rule(f"({pattern}) {string(head) if head else ''}", kind="terminal"), *map(_symbol, rest)]
        )

    def until(self, pattern: str, delimiter: str) -> str:
        """Text of `pattern` that ends at the first `delimiter`, and that delimiter."""
        head, rest = self._head(delimiter)
        if pattern != ANY_TEXT:
            first = self.markers.decode(self.markers.symbols[rest[0]]) if rest and isinstance(rest[0], int) else head
            pattern = f"({pattern}) & ~({ANY_TEXT} {string(first)} {ANY_TEXT})"
        if rest:  # where the grammar can take a token by its id, llguidance does not read it as text
            return self.followed(pattern, delimiter)
        return self.rule(f"{self.rule(pattern, kind='terminal')} {string(head)}", kind="lazy")

    def _split(self, text: str) -> list[str | int]:
        return list(self.markers.split(self.markers.encode(text)))

    def _head(self, text: str) -> tuple[str, list[str | int]]:
        parts = self._split(text)
        return (parts[0], parts[1:]) if parts and isinstance(parts[0], str) else ("", parts)


def _symbol(part: str | int) -> str:
    return f"<[{part}]>" if isinstance(part, int) else string(part)
