"""From the text of an answer's calls to their names and JSON arguments, as it streams. The grammar assures its form.

Each step is a generator that yields while it waits for more text.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress

from tandem.workers.chat_format import CALL_ID, NAME_CHARS, CallSyntax, QuotedArguments, TaggedArguments
from tandem.workers.frontend.chat.schema_view import PYTHON_LITERALS, TYPES, type_of
from tandem.workers.processors.thought import Markers, overlap
from tandem.workers.request import ToolCall

Steps = Generator[None, None, None]
_JSON_SYNTAX = re.compile(r'\\.?|[]["{}]', re.DOTALL)
_ID = "[A-Za-z0-9]{9}"


class CallParser:
    def __init__(
        self,
        syntax: CallSyntax,
        markers: Markers,
        tools: Mapping[str, Mapping[str, frozenset[str]]],
        make_id: Callable[[], str],
    ) -> None:
        self._syntax, self._markers, self._tools, self._make_id = syntax, markers, tools, make_id
        self._text = ""  # not yet read, with markers encoded
        self.ids: list[str] = []
        self._deltas: dict[int, dict[str, str]] = {}
        self._steps = self._calls()

    def feed(self, text: str) -> None:
        self._text += text
        next(self._steps, None)

    def take(self) -> list[ToolCall]:
        """One delta for each call that has grown. A call's first has its id and its name."""
        deltas, self._deltas = self._deltas, {}
        return [ToolCall.model_construct(index=index, **fields) for index, fields in deltas.items()]  # type: ignore[arg-type]

    def _calls(self) -> Steps:
        syntax = self._syntax
        head = f"(?P<name>[{NAME_CHARS}]+)(?=[^{NAME_CHARS}]){self._pattern(syntax.after_name, f'(?P<id>{_ID})')}"
        before = syntax.open.lstrip()
        while True:
            match = yield from self._match(rf"\s*{self._pattern(before)}{head}")
            own = match.groupdict().get("id")
            self.ids.append(own if own and own not in self.ids else self._make_id())
            self._deltas[len(self.ids) - 1] = {"id": self.ids[-1], "name": match["name"], "arguments": ""}
            if isinstance(syntax.arguments, TaggedArguments):
                yield from self._tagged(syntax.arguments, self._tools.get(match["name"], {}))
            elif isinstance(syntax.arguments, QuotedArguments):
                yield from self._quoted(self._markers.encode(syntax.arguments.quote))
            else:
                yield from self._json()
            if syntax.between is None:
                return
            before = syntax.between.lstrip()

    def _json(self) -> Steps:
        """An object or an array, whose strings may hold any delimiter."""
        depth, in_string = 0, False
        while True:
            end = len(self._text)
            for found in _JSON_SYNTAX.finditer(self._text):
                if found[0] == "\\":  # what it escapes has not come yet
                    end = found.start()
                elif found[0] == '"':
                    in_string = not in_string
                elif found[0] in "{}[]" and not in_string:
                    depth += 1 if found[0] in "{[" else -1
                    if not depth:
                        self._emit(self._pop(found.end()))
                        return
            self._emit(self._pop(end))
            yield

    def _tagged(self, style: TaggedArguments, types: Mapping[str, frozenset[str]]) -> Steps:
        ends = "|".join(self._pattern(text.lstrip()) for text in (self._syntax.close, self._syntax.between) if text)
        before = f"(?P<string>{self._pattern(style.before_string)})|" if style.before_string else ""
        argument = f"{self._pattern(style.before_key)}(?P<key>.+?)(?:{before}{self._pattern(style.before_value)})"
        after, separator = self._markers.encode(style.after_value), ""
        self._emit("{")
        while (match := (yield from self._match(rf"{argument}|\s*(?={ends})")))["key"]:
            key = self._markers.decode(match["key"])
            self._emit(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            kinds, separator = types.get(key) or types.get("") or TYPES, ", "
            if style.before_string:
                kinds = frozenset({"string"}) if match["string"] else TYPES - {"string"}
            if kinds == {"string"}:
                yield from self._string(after)
            else:
                yield from self._typed(after, kinds)
        self._emit("}")

    def _typed(self, end: str, kinds: frozenset[str]) -> Steps:
        """A value that is JSON if it can be JSON of one of these types, and else a string."""
        while not self._text:
            yield
        if {"{": "object", "[": "array"}.get(self._text[0]) in kinds:
            yield from self._json()
            yield from self._match(re.escape(end))
            return
        while end not in self._text:
            yield
        text = self._markers.decode(self._pop(self._text.index(end)))
        self._pop(len(end))
        written = json.dumps(text, ensure_ascii=False)
        with suppress(ValueError):
            bare = json.dumps(PYTHON_LITERALS[text]) if text in PYTHON_LITERALS else text
            kind = type_of(json.loads(bare, parse_constant=str))
            if kind != "string" and bare == bare.strip() and (kind in kinds or "string" not in kinds):
                written = bare
        self._emit(written)

    def _quoted(self, quote: str) -> Steps:
        item = rf"(?P<quote>{re.escape(quote)})|(?P<sign>[][{{}},])|(?P<word>[\w.+-]+)(?=[],}}])"
        containers: list[str] = []
        while True:
            match = yield from self._match(item)
            sign = match["sign"]
            if match["quote"]:
                yield from self._string(quote)
            else:
                self._emit({"None": "null", ",": ", "}.get(match[0], match[0]))
            if sign in ("{", "["):
                containers.append(sign)
            elif sign in ("}", "]"):
                containers.pop()
            if not containers:
                return
            if containers[-1] == "{" and sign in ("{", ",") and (key := (yield from self._match("(?=})|([^:]+):"))[1]):
                self._emit(json.dumps(self._markers.decode(key), ensure_ascii=False) + ": ")

    def _string(self, end: str) -> Steps:
        self._emit('"')
        while end not in self._text:
            self._emit_escaped(self._pop(len(self._text) - overlap(self._text, end)))
            yield
        self._emit_escaped(self._pop(self._text.index(end)))
        self._pop(len(end))
        self._emit('"')

    def _match(self, pattern: str) -> Generator[None, None, re.Match[str]]:
        while not (match := re.match(pattern, self._text, re.DOTALL)):
            yield
        self._pop(match.end())
        return match

    def _pattern(self, text: str, call_id: str = _ID) -> str:
        return call_id.join(re.escape(self._markers.encode(part)) for part in text.split(CALL_ID))

    def _pop(self, size: int) -> str:
        taken, self._text = self._text[:size], self._text[size:]
        return taken

    def _emit_escaped(self, text: str) -> None:
        self._emit(json.dumps(self._markers.decode(text), ensure_ascii=False)[1:-1])

    def _emit(self, text: str) -> None:
        if text:
            delta = self._deltas.setdefault(len(self.ids) - 1, {"arguments": ""})
            delta["arguments"] += self._markers.decode(text)
