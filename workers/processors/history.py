"""A sequence's tokens as processors read them: without a copy, and with state that is updated token by token."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar


class Index(Protocol):
    """Something derived from the first `read` tokens of a history."""

    read: int


AnyIndex = TypeVar("AnyIndex", bound=Index)


@dataclass(slots=True, eq=False)
class History:
    """One per sequence. `ids` is the sequence's own list, which only ever grows."""

    prompt: tuple[int, ...]
    ids: list[int]  # the prompt, then the output
    indexes: dict[type, Any] = field(default_factory=dict)
    output: tuple[int, ...] = ()  # as far as a plugin has asked for it


class View(NamedTuple):
    """The first `committed` tokens of a history, and the draft tokens that follow them."""

    history: History
    committed: int
    draft: Sequence[int] = ()

    @property
    def length(self) -> int:
        return self.committed + len(self.draft)

    @property
    def produced(self) -> int:
        return self.length - len(self.history.prompt)

    def since(self, start: int) -> list[int]:
        """The tokens from position `start` on, counted from the prompt's first."""
        return [*self.history.ids[start : self.committed], *self.draft[max(0, start - self.committed) :]]

    def last(self, count: int) -> list[int]:
        return self.since(max(0, self.length - count))

    def output(self) -> tuple[int, ...]:
        """The one operation here that copies the output. It is for plugins, which are promised a tuple."""
        history, start = self.history, len(self.history.prompt)
        history.output += tuple(history.ids[start + len(history.output) : self.committed])
        return history.output[: self.committed - start] + tuple(self.draft)

    def extends(self, earlier: "View") -> bool:
        """Whether this output starts with that one."""
        if earlier.history is not self.history:
            return self.output()[: earlier.produced] == earlier.output()
        start = min(self.committed, earlier.committed)
        return self.since(start)[: earlier.length - start] == earlier.since(start)

    def index_of(self, kind: type[AnyIndex]) -> AnyIndex:
        """The history's index of that kind, which has read no further than `committed`."""
        indexes = self.history.indexes
        if kind not in indexes or indexes[kind].read > self.committed:
            indexes[kind] = kind()
        return indexes[kind]
