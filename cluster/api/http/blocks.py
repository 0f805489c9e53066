"""An answer as a series of blocks, each of which opens, grows and closes, as in Responses and in Messages."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from tandem.cluster.answer import Answer, Choice
from tandem.cluster.api.http.bodies import Json
from tandem.workers.errors import RequestError
from tandem.workers.request import ToolCall

Kind = Literal["thought", "text", "call"]


@dataclass(slots=True)
class Block:
    index: int
    kind: Kind
    call: ToolCall  # of a call's first piece, which has its id and its name
    pieces: list[str] = field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlockReply(ABC):
    """The reply to one request with one choice. A whole reply is made by the steps that make a stream."""

    def __init__(self, return_token_ids: bool) -> None:
        self.blocks: list[Block] = []
        self.size = 0  # tokens and logprobs so far
        self._token_ids: list[int] | None = [] if return_token_ids else None
        self._unenforced: list[str] = []
        self._has_begun = False

    def whole(self, answer: Answer) -> bytes:
        """For a thread."""
        deque(self.events(answer), maxlen=0)
        return self._encode()

    def events(self, part: Answer) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield from self._begin()
        self.size += part.size
        self._unenforced = part.unenforced
        for choice in part.choices:
            if self._token_ids is not None:
                self._token_ids += choice.token_ids
            yield from self._read(choice)
            if choice.finish_reason:
                yield from self._close_last("incomplete" if choice.finish_reason == "length" else "completed")
                yield from self._end(choice)

    @abstractmethod
    def failure(self, error: RequestError) -> Iterator[Json]:
        """The last events of a stream that has failed."""

    def _read(self, choice: Choice) -> Iterator[Json]:
        if choice.reasoning_content:
            yield from self._add("thought", choice.reasoning_content)
        if choice.text:
            yield from self._add("text", choice.text)
        for call in choice.tool_calls:
            yield from self._add("call", call.arguments, call)

    def _add(self, kind: Kind, text: str, call: ToolCall = ToolCall()) -> Iterator[Json]:  # noqa: B008
        if not self.blocks or (self.blocks[-1].kind, self.blocks[-1].call.index) != (kind, call.index):
            yield from self._close_last("completed")
            self.blocks.append(Block(len(self.blocks), kind, call))
            yield from self._open(self.blocks[-1])
        self.blocks[-1].pieces.append(text)
        yield from self._grow(self.blocks[-1], text)

    def _close_last(self, status: Literal["completed", "incomplete"]) -> Iterator[Json]:
        if self.blocks:
            self.blocks[-1].status = status
            yield from self._close(self.blocks[-1])

    def _notes(self) -> Json:
        """Tandem's own fields of a finished reply."""
        notes: Json = {} if self._token_ids is None else {"token_ids": self._token_ids}
        return notes | {"unenforced": self._unenforced} if self._unenforced else notes

    @abstractmethod
    def _begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self, last: Choice) -> Iterator[Json]: ...

    @abstractmethod
    def _encode(self) -> bytes:
        """The whole reply, once it has ended."""
