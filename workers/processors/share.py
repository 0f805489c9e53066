"""A request's share of one step. All its choices, their processors and the forks of those are charged to it.

The clock decides only in which step a token is drawn. A processor is never interrupted, skipped or called twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from time import perf_counter as clock
from typing import TypeVar

T = TypeVar("T")

WAVE_ROWS = 8  # of a request whose cost may jump, between two readings of the clock
UNTIMED_SECONDS = 0.025  # what a row of such a request is assumed to take until one has run
# The time of a batched call is split evenly among its rows. After a call this long, each of its requests is called
# apart, to find the slow one, for as long as its own rows are costly.
LONG_CALL_SECONDS = 0.1
COSTLY_ROW_SECONDS = 0.005


@dataclass(slots=True, eq=False)
class Share:
    """A step has two phases, proposing and verifying, and each gets `allowance` seconds.

    They are counted apart, so whether a proposal is verified never depends on which token it is.
    """

    steady: bool = True  # its rows all cost about the same: it has no plugin and no grammar
    row_seconds: float = 0.0  # what a row took to verify, in the last step that had one
    allowance: float = inf
    spent: float = 0.0  # in this phase
    rows: int = 0  # run in this phase
    proposals: float = inf  # that it may still make in this step
    waited: int = 0  # steps since it last ran
    suspect: bool = False  # it took part in a long call in this step
    apart: bool = False  # its processors are not batched with other requests'

    def begin_phase(self) -> None:
        self.spent, self.rows = 0.0, 0

    def end_step(self) -> None:
        if self.rows:
            self.row_seconds = self.spent / self.rows
            self.apart, self.suspect = self.suspect or self.row_seconds > COSTLY_ROW_SECONDS, False

    def charge(self, started: float) -> None:
        """Add the time since `started`, a reading of `clock`."""
        self.spent += clock() - started

    def affordable(self) -> float:
        """How many more rows may run before the clock is read again. The first of a phase always may."""
        each = self.spent / self.rows if self.rows and self.spent else self.row_seconds
        rows = (self.allowance - self.spent) / each if each else inf
        if not self.steady and self.allowance < inf:
            rows = min(rows, WAVE_ROWS)
        return rows if self.rows else max(1.0, rows)


def next_wave(rows: Sequence[T], share_of: Callable[[T], Share]) -> tuple[list[T], list[T]]:
    """The rows to run now, and those to offer again afterwards. The rest wait for a later step."""
    shares = list(map(share_of, rows))
    room = {share: share.affordable() for share in shares}
    now, later, taken = list[T](), list[T](), set[Share]()
    for row, share in zip(rows, shares, strict=True):
        if room[share] >= 1:
            room[share] -= 1
            share.rows += 1
            taken.add(share)
            now.append(row)
        elif share in taken:
            later.append(row)
    return now, later
