"""Tool calls out of an answer's text, as it streams. The grammar in `tool_grammar` guarantees their form."""

import re
import uuid
from typing import Any

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_HEAD = re.compile(r'\{"name": "([^"]+)", "arguments":\s*(?=\{)')

Delta = dict[str, Any]


class CallReader:
    """Splits one choice into its content and its calls. However the text is cut, the parts join to the same."""

    def __init__(self, *, json_content: bool = False) -> None:
        """With `json_content`, the content is a JSON value and calls can only take its place."""
        self.calls = 0
        self._json_content = json_content
        self._held = ""
        self._state = "start" if json_content else "content"  # then "between" and "arguments" in turn, or "json"
        self._depth, self._in_string, self._escaped = 0, False, False

    def feed(self, text: str, *, last: bool = False) -> tuple[str, list[Delta]]:
        """The content that is now certain, and OpenAI's deltas for the calls."""
        self._held += text
        content, deltas = self._content(last), []
        while self._held and self._state in ("between", "arguments"):
            if self._state == "arguments":
                deltas.append({"index": self.calls - 1, "function": {"arguments": self._arguments()}})
                continue
            if not (head := _HEAD.search(self._held)):
                break
            function = {"name": head[1], "arguments": ""}
            call_id = f"call_{uuid.uuid4().hex[:24]}"
            deltas.append({"index": self.calls, "id": call_id, "type": "function", "function": function})
            self._held, self._state, self.calls = self._held[head.end() :], "arguments", self.calls + 1
        return content, _merged(deltas)

    def _content(self, last: bool) -> str:
        if self._state == "start" and self._held:
            self._state = "content" if self._held[0] == OPEN[0] else "json"
        if self._state == "json":  # where a string may well hold the marker
            content, self._held = self._held, ""
            return content
        if self._state != "content":
            return ""
        before, marker, after = self._held.partition(OPEN)
        if marker:
            self._held, self._state = after, "between"
            return before.rstrip()
        if last:
            self._held = ""
            return "" if self._json_content else before
        # The end may be the marker's beginning, and white space before the marker is no content.
        begun = next(size for size in reversed(range(len(OPEN))) if before.endswith(OPEN[:size]))
        content = before[: len(before) - begun].rstrip()
        self._held = before[len(content) :]
        return content

    def _arguments(self) -> str:
        """Take as much of the held text as belongs to the current JSON object."""
        end = len(self._held)
        for position, char in enumerate(self._held):
            if self._in_string:
                self._in_string = self._escaped or char != '"'
                self._escaped = not self._escaped and char == "\\"
            elif char == '"':
                self._in_string = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if self._depth == 0:
                    end, self._state = position + 1, "between"
                    break
        taken, self._held = self._held[:end], self._held[end:]
        return taken


def _merged(deltas: list[Delta]) -> list[Delta]:
    """One delta for each call: SDKs mishandle a chunk that has an index twice."""
    merged: dict[int, Delta] = {}
    for delta in deltas:
        if merged.setdefault(delta["index"], delta) is not delta:
            merged[delta["index"]]["function"]["arguments"] += delta["function"]["arguments"]
    return list(merged.values())
