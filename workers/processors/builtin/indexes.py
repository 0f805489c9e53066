"""What the built-ins need to know of a history. Each reads a token once, and all processors of a sequence share it."""

from array import array
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from tandem.workers.processors.builtin.base import Ids
from tandem.workers.processors.history import View

MAX_MATCH = 64  # the longest repeat that is compared, in tokens

Lengths = NDArray[np.uint8]


class Counts:
    """How often each token occurs in prompt and output."""

    def __init__(self) -> None:
        self.read = 0
        self._slots: dict[int, int] = {}
        self._ids, self._counts = array("q"), array("q")

    def at(self, view: View) -> tuple[Ids, Ids]:
        """The distinct tokens, and the count of each."""
        for token, count in Counter(view.history.ids[self.read : view.committed]).items():
            if token not in self._slots:
                self._ids.append(token)
                self._slots[token] = len(self._counts)
                self._counts.append(0)
            self._counts[self._slots[token]] += count
        self.read = view.committed
        ids, counts = self._ids[:], self._counts[:]
        for token in dict.fromkeys(view.draft):
            if token in self._slots:
                counts[self._slots[token]] += view.draft.count(token)
            else:
                ids.append(token)
                counts.append(view.draft.count(token))
        return np.frombuffer(ids, np.int64), np.frombuffer(counts, np.int64)


class OutputCounts(Counts):
    """The same for the output alone."""

    def at(self, view: View) -> tuple[Ids, Ids]:
        self.read = max(self.read, len(view.history.prompt))
        return super().at(view)


class Repeats:
    """For each position, how many of the tokens before it equal the history's last tokens."""

    def __init__(self) -> None:
        self.read = 0
        self._ids: NDArray[np.int32] = np.empty(0, np.int32)  # with room to grow
        self._lengths: Lengths = np.empty(0, np.uint8)  # after `read` tokens
        self._draft: tuple[int, ...] = ()
        self._drafted = self._lengths  # after those and `_draft`

    def at(self, view: View) -> tuple[NDArray[np.int32], Lengths]:
        """The tokens, and for each the length of the repeat that it followed, up to `MAX_MATCH`."""
        if view.length > len(self._ids):
            self._ids = np.resize(self._ids, view.length + view.length // 2)
        self._ids[self.read : view.length] = view.since(self.read)
        if view.committed > self.read:
            if view.committed - self.read > MAX_MATCH:  # earlier tokens cannot affect the lengths
                self._lengths = np.zeros(view.committed - MAX_MATCH, np.uint8)
            self._lengths = self._drafted = self._extend(self._lengths, view.committed)
            self.read, self._draft = view.committed, ()
        known = self._drafted if view.draft[: len(self._draft)] == self._draft else self._lengths
        self._draft, self._drafted = tuple(view.draft), self._extend(known, view.length)
        return self._ids[: view.length], self._drafted

    def _extend(self, lengths: Lengths, end: int) -> Lengths:
        for position in range(len(lengths), end):
            longer = np.zeros(position + 1, np.uint8)
            np.multiply(lengths + (lengths < MAX_MATCH), self._ids[:position] == self._ids[position], out=longer[1:])
            lengths = longer
        return lengths
