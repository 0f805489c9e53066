"""A batch as its recurrent layers read it.

A layer's inputs are put in a table: a row of zeros, the batch's rows, and the rows that it loads from slots. The scan
rows are those that the recurrence runs over: for each span, the accepted rows that its state has yet to take in, and
then the span's own. They are cut into segments, and at the end of a segment the state may be saved.
"""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tandem.workers.models.base import PENDING_ROWS, Batch, StatePlan
from tandem.workers.transfer import upload

NO_SLOT = -1


def input_rows(taps: int) -> int:
    """In a slot: the convolution's history before the state's position, and the pending rows after it."""
    return taps - 1 + PENDING_ROWS


@dataclass(frozen=True, slots=True)
class ScanLayout:
    loaded: Tensor  # the rows of the slots that the table ends with
    stored: Tensor  # the rows of the table that go to slots
    stored_at: Tensor  # where they go
    new_rows: Tensor  # [rows]: the scan row of each row of the batch
    windows: Tensor  # int32 [scan rows, taps]: the rows of the table that the convolution takes
    sources: NDArray[np.int32]  # [spans]: the slot that the state comes from, or NO_SLOT for zeros
    segments: NDArray[np.int32]  # [spans + 1]: span i has segments[i] to segments[i + 1]
    bounds: NDArray[np.int32]  # [segments + 1]: segment i is scan rows bounds[i] to bounds[i + 1], perhaps none
    saves: NDArray[np.int32]  # [segments]: the slot that the state goes to, or NO_SLOT

    @classmethod
    def of(cls, batch: Batch, taps: int, slots: int, device: torch.device) -> Self:
        history, slot_rows, starts = taps - 1, input_rows(taps), batch.starts.tolist()
        loaded, stored, stored_at, new_rows, windows = (list[int]() for _ in range(5))
        sources, segments, bounds, saves = [], [0], [0], []
        for plan, first, last in zip(batch.states, starts[:-1], starts[1:], strict=True):
            start, count = int(batch.positions[first]), last - first
            _check(plan, start, start + count, slots)
            behind, rows = start - plan.position, [0] * history  # rows[i] is at position plan.position - history + i
            if plan.source is not None:
                rows = list(range(at := 1 + starts[-1] + len(loaded), at + history + behind))
                loaded += range(plan.source * slot_rows, plan.source * slot_rows + history + behind)
            rows += range(1 + first, 1 + last)
            origin = bounds[-1]
            new_rows += range(origin + behind, origin + behind + count)
            windows += (row for index in range(behind + count) for row in rows[index : index + taps])
            for number, (position, slot) in enumerate(plan.saves, 1):
                taken = position - plan.position
                kept = rows[taken:] if number == len(plan.saves) else rows[taken : taken + history]
                stored += kept
                stored_at += range(slot * slot_rows, slot * slot_rows + len(kept))
                bounds.append(origin + taken)
                saves.append(slot)
            bounds.append(origin + behind + count)
            saves.append(NO_SLOT)
            sources.append(NO_SLOT if plan.source is None else plan.source)
            segments.append(len(saves))
        indices, array = partial(upload, dtype=torch.int64, device=device), partial(np.array, dtype=np.int32)
        return cls(
            indices(loaded),
            indices(stored),
            indices(stored_at),
            indices(new_rows),
            indices(windows, dtype=torch.int32).view(-1, taps),
            array(sources),
            array(segments),
            array(bounds),
            array(saves),
        )


def _check(plan: StatePlan, start: int, end: int, slots: int) -> None:
    """Kernels check no bounds."""
    if not plan.position <= start <= (0 if plan.source is None else plan.position + PENDING_ROWS):
        raise ValueError(f"a span at position {start} cannot go on from a state at position {plan.position}")
    positions = [plan.position, *(position for position, _ in plan.saves), end]
    if positions != sorted(positions) or (plan.saves and end - positions[-2] > PENDING_ROWS):
        raise ValueError(f"a span from {start} to {end} cannot save states at positions {positions[1:-1]}")
    for slot in (plan.source, *(slot for _, slot in plan.saves)):
        if slot is not None and not 0 <= slot < slots:
            raise ValueError(f"state slot {slot} is outside 0 to {slots - 1}")
