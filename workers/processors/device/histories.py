"""The histories of a batch's rows. A row's `Tokens` are made only if a processor asks for them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from tandem.workers.processors.base import Tokens
from tandem.workers.processors.device.counts import TokenCounts
from tandem.workers.processors.device.pending import Pending, Unread
from tandem.workers.processors.history import View
from tandem.workers.transfer import upload


@dataclass(eq=False)
class Sources:
    """The sequences that rows belong to. What the device needs of them is uploaded once, for all their positions."""

    views: Sequence[View]  # each with its whole draft, which may name pending tokens
    pending: Pending | None = None
    counts: TokenCounts | None = None
    _slots: dict[int, int] = field(default_factory=dict)  # in `counts`, by index

    @cached_property
    def drafts(self) -> Tensor:
        """[sequences, longest draft], on the device of `counts`."""
        assert self.counts
        width = max([len(view.draft) for view in self.views]) or 1
        padding, ids = [0] * width, list[int]()
        for view in self.views:
            ids += view.draft
            ids += padding[len(view.draft) :]
        return upload(np.array(ids, np.int32).reshape(-1, width), self.counts.table.device)

    def slots(self, owners: Sequence[int]) -> list[int]:
        """Of these sequences in `counts`, which is brought up to date."""
        assert self.counts
        if missing := list(set(owners) - self._slots.keys()):
            self._slots |= zip(missing, self.counts.update([self.views[owner] for owner in missing]), strict=True)
        return [self._slots[owner] for owner in owners]


@dataclass(slots=True, eq=False)
class Histories(Sequence[Tokens]):
    sources: Sources
    owners: Sequence[int]  # each row's sequence
    aheads: Sequence[int]  # how many of its draft tokens come before the row

    def __len__(self) -> int:
        return len(self.owners)

    def __getitem__(self, row: Any) -> Any:
        history, committed, draft = self.sources.views[self.owners[row]]
        draft = draft[: self.aheads[row]]
        if self.sources.pending and draft and draft[-1] < 0:
            draft = Unread(draft, self.sources.pending)
        return Tokens.of(View(history, committed, draft))

    @property
    def are_read(self) -> bool:
        """Whether the host knows all their tokens."""
        views, rows = self.sources.views, zip(self.owners, self.aheads, strict=True)
        return not (self.sources.pending and any(ahead and views[owner].draft[ahead - 1] < 0 for owner, ahead in rows))


def of_rows(tokens: Sequence[Tokens], rows: Sequence[int]) -> Sequence[Tokens]:
    if not isinstance(tokens, Histories):
        return [tokens[row] for row in rows]
    owners, aheads = tokens.owners, tokens.aheads
    return Histories(tokens.sources, [owners[row] for row in rows], [aheads[row] for row in rows])
