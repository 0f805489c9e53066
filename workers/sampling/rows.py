"""What decides a token besides its logits, for one row and for a batch of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from tandem.workers.processors.chain import Chain
from tandem.workers.processors.device.counts import TokenCounts
from tandem.workers.processors.device.histories import Histories, Sources
from tandem.workers.processors.device.pending import Pending
from tandem.workers.processors.history import History, View
from tandem.workers.request import Request
from tandem.workers.sampling.noise import choice_key

MIN_TEMPERATURE = 1e-30  # a lower temperature would round to 0 in float32
NO_HISTORY = View(History((), []), 0)


def temperature(request: Request) -> float:
    return 1.0 if request.temperature is None else request.temperature


def uses_rejection(request: Request) -> bool:
    """Unseeded sampling tests proposals by p/q. Greedy and seeded requests share the draft's noise instead."""
    return request.seed is None and temperature(request) > 0


class Settings(NamedTuple):
    """A request's sampling settings, as the kernels take them."""

    scale: float
    top_k: int  # 0 keeps all
    top_p: float
    floor: float  # the log of min-p
    noisy: bool  # false for a greedy request
    key: int | None  # of its choice's noise; None without a seed

    @classmethod
    def of(cls, request: Request, choice: int, seed: int | None = None) -> Self:
        """`seed` is used if the request has none."""
        warmth, seed = temperature(request), seed if request.seed is None else request.seed
        return cls(
            max(warmth or 1.0, MIN_TEMPERATURE),
            request.top_k or 0,
            float(request.top_p or 1),
            math.log(request.min_p) if request.min_p else -math.inf,
            warmth > 0,
            None if seed is None else choice_key(seed, choice),
        )


@dataclass(slots=True)
class Row:
    """The token that follows `history`, draft tokens included."""

    request: Request
    choice: int
    position: int  # in the answer
    chain: Chain  # the sequence's own for the target, a fork for a proposer
    history: View = NO_HISTORY  # an empty chain needs none
    seed: int | None = None  # used if the request has none
    settings: Settings | None = None  # if they are known already


class Rows:
    """A batch. A sequence is described once, by its last row, however many of its positions are sampled."""

    __slots__ = ("aheads", "lasts", "owners", "settings", "sources")

    def __init__(self, rows: Sequence[Row], pending: Pending | None = None, counts: TokenCounts | None = None) -> None:
        self.lasts = rows
        self.settings = [row.settings or Settings.of(row.request, row.choice, row.seed) for row in rows]
        self.sources = Sources([row.history for row in rows], pending, counts)
        self.owners: Sequence[int] = range(len(rows))  # for each row, its index in those lists
        self.aheads: Sequence[int] = [len(row.history.draft) for row in rows]  # and the draft tokens before it

    def __len__(self) -> int:
        return len(self.owners)

    def at(self, owners: Sequence[int], aheads: Sequence[int]) -> "Rows":
        """Other positions of the same sequences."""
        rows = object.__new__(Rows)
        rows.lasts, rows.settings, rows.sources = self.lasts, self.settings, self.sources
        rows.owners, rows.aheads = owners, aheads
        return rows

    def position(self, owner: int, ahead: int) -> int:
        last = self.lasts[owner]
        return last.position - len(last.history.draft) + ahead

    @property
    def histories(self) -> Histories:
        return Histories(self.sources, self.owners, self.aheads)
