"""From a flat list of thoughts, texts, calls and results to the messages of a `Request`."""

import base64
from dataclasses import dataclass, field

from tandem.cluster.api.http.bodies import Json, Names
from tandem.workers import limits
from tandem.workers.errors import InvalidRequest

_PACKED = "tandem:"


@dataclass(slots=True)
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str = ""


class Conversation:
    """Each method takes the `path` of its item in the body, and notes it in `names` for later errors."""

    def __init__(self, path: str, names: Names) -> None:
        self._path, self._names = path, names
        names["messages"] = path
        self._turns: list[_Turn] = []

    def add_text(self, path: str, role: str, text: str) -> None:
        turn = self._assistants_turn(path, before_text=True) if role == "assistant" else self._start(path, role)
        turn.texts.append(text)

    def add_thought(self, path: str, thought: str) -> None:
        if thought:
            self._assistants_turn(path, before_text=True).thoughts.append(thought)

    def add_call(self, path: str, call_id: str, name: str, arguments: str | Json) -> None:
        calls = self._assistants_turn(path, before_text=False).calls
        if len(calls) == limits.MAX_TOOLS:
            raise InvalidRequest(f"one turn must have at most {limits.MAX_TOOLS} calls, and this is one more", path)
        self._names[f"messages.{len(self._turns) - 1}.tool_calls.{len(calls)}"] = path
        calls.append({"id": call_id, "name": name, "arguments": arguments})

    def add_result(self, path: str, call_id: str, text: str) -> None:
        turn = self._start(path, "tool")
        turn.texts, turn.call_id = [text], call_id

    def messages(self) -> list[Json]:
        if not self._turns:
            raise InvalidRequest("must hold at least one message that is not empty", self._path)
        return [
            {
                "role": turn.role,
                "content": "\n".join(filter(None, turn.texts)),
                "reasoning_content": "\n".join(turn.thoughts),
                "tool_calls": turn.calls,
                "tool_call_id": turn.call_id,
            }
            for turn in self._turns
        ]

    def _assistants_turn(self, path: str, *, before_text: bool) -> _Turn:
        """A second text starts a turn, unless that would part calls from their results."""
        last = self._turns[-1] if self._turns else None
        if last and last.role == "assistant" and (last.calls or not (before_text and last.texts)):
            return last
        return self._start(path, "assistant")

    def _start(self, path: str, role: str) -> _Turn:
        if len(self._turns) == limits.MAX_MESSAGES:
            text = f"must be at most {limits.MAX_MESSAGES} turns, with the system's and one for each tool's result"
            raise InvalidRequest(text, self._path)
        self._names[f"messages.{len(self._turns)}"] = path
        self._turns.append(_Turn(role))
        return self._turns[-1]


def pack_thought(thought: str) -> str:
    """For clients that send back only an opaque field. It is encoded, not encrypted."""
    return _PACKED + base64.b64encode(thought.encode()).decode()


def unpack_thought(packed: str, path: str) -> str:
    try:
        if packed.startswith(_PACKED):
            return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    except ValueError:
        pass
    raise InvalidRequest("holds a thought that Tandem did not write and cannot read; leave that thought out", path)
