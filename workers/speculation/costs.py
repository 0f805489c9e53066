"""What a pass of a model costs on this machine, by its number of rows."""

import random
import time
from bisect import bisect_left

from tandem.workers.models.base import Batch, Model, Span
from tandem.workers.scheduling.block_pool import blocks_for

TARGET_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 18, 36, 72, 144, 288)
DRAFT_ROWS = (1, 4, 12, 48, 288)
MEASURE_SECONDS = 1.6  # after this long, only sizes that double the rows are measured
OUTLIER = 1.04  # a time this far above the line between its neighbours is measured again
# Measuring ends at a pass that takes this many one-row passes longer than reading its weights can. That pass is bound
# by arithmetic, so from there on cost follows rows.
LINEAR_FROM = 1.0
UNREAD_SHARE = 0.1  # of a mixture's experts: while a pass leaves more unread, each further row costs less than the last
SCALE_STEP, SHAPE_STEP = 0.2, 0.05


class CostCurve:
    """Measured at start-up, then corrected by every pass.

    Its overall scale follows the machine's speed and the contexts' length quickly; its shape moves slowly.

    A dense model's first rows are nearly free, and later ones cost their arithmetic. In a mixture of experts the first
    rows are the dear ones, since each reads experts that no other has.
    """

    def __init__(self, seconds: dict[int, float], expert_share: float = 1.0) -> None:
        self._expert_share = expert_share
        self._rows = sorted(seconds)
        self._seconds = [seconds[rows] for rows in self._rows]
        self._scale = 1.0
        self._smooth()

    @classmethod
    def measure(cls, model: Model, sizes: tuple[int, ...], capacity: int) -> "CostCurve":
        """Time the model on blocks from 0 up, of which `capacity` tokens exist. None may be in use."""
        seconds: dict[int, float] = {}
        sizes = tuple(rows for rows in sizes if rows <= min(capacity, model.max_context))
        _time_pass(model, 1)  # faults the pages in
        spent, last = 0.0, 0
        for rows in sizes:
            over_time = spent > MEASURE_SECONDS
            if over_time and rows < 2 * last:
                continue
            if model.device.type != "cpu":  # a GPU loads kernels and picks algorithms for each new shape
                _time_pass(model, rows)
            seconds[rows] = _time_pass(model, rows)
            spent, last = spent + seconds[rows], rows
            most_read = (1 - _unread(model.expert_share, rows)) / model.expert_share  # relative to one row
            if rows >= (6 if over_time else 8) and seconds[rows] > (most_read + LINEAR_FROM) * min(seconds.values()):
                break
        for rows in _outliers(seconds):  # another process may have slowed them
            seconds[rows] = min(seconds[rows], _time_pass(model, rows))
        return cls(seconds, model.expert_share)

    def rows_get_cheaper(self, rows: int) -> bool:
        """Whether later rows may cost less than the one after `rows`, because they find their experts read already."""
        return _unread(self._expert_share, rows) > UNREAD_SHARE

    def __call__(self, rows: int) -> float:
        above = bisect_left(self._rows, rows)
        if above == len(self._rows):
            return self._scale * self._seconds[-1] * rows / self._rows[-1]
        if above == 0:
            return self._scale * self._seconds[0]
        (left, right), (low, high) = self._rows[above - 1 : above + 1], self._seconds[above - 1 : above + 1]
        return self._scale * (low + (high - low) * (rows - left) / (right - left))

    def observe(self, rows: int, seconds: float) -> None:
        error = min(max(seconds / self(rows), 0.5), 1.5) - 1  # a stall says little about the next pass
        self._scale *= 1 + SCALE_STEP * error
        if rows in self._rows:
            self._seconds[self._rows.index(rows)] *= 1 + SHAPE_STEP * error
            self._smooth()

    def _smooth(self) -> None:
        """Fewer rows never cost more, and twice the rows never cost more than twice as much."""
        rows, seconds = self._rows, self._seconds
        for index in range(1, len(rows)):
            seconds[index] = min(seconds[index], seconds[index - 1] * max(1.25, rows[index] / rows[index - 1]))
        for index in reversed(range(len(rows) - 1)):
            seconds[index] = min(seconds[index], seconds[index + 1])


def _outliers(seconds: dict[int, float]) -> list[int]:
    points = [(0, min(seconds.values())), *seconds.items()]
    return [
        rows
        for (left, low), (rows, taken), (right, high) in zip(points, points[1:], points[2:], strict=False)
        if taken > OUTLIER * (low + (high - low) * (rows - left) / (right - left))
    ]


def _unread(expert_share: float, rows: int) -> float:
    """The share of the experts that no row picks, if rows pick independently."""
    return (1 - expert_share) ** rows


def _time_pass(model: Model, rows: int) -> float:
    # Equal tokens would all pick the same experts.
    tokens = random.Random(rows).choices(range(model.vocab_size), k=rows)
    batch = Batch.pack([Span(tokens, 0, range(blocks_for(rows)), min(rows, 36))])
    start = time.perf_counter()
    model.forward(batch)[0, 0].item()  # waits for a device
    return time.perf_counter() - start
