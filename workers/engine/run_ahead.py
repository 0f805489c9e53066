"""Launching a step before the last one is finished, so that a GPU has work while the host commits and schedules.

That is possible after a step without proposals: each sequence gets exactly one token, so its next position is known,
and the next pass takes the token itself from the device. Such a step has no proposals either, since they would have to
follow a token that the host has not seen. So a worker either speculates or runs ahead, whichever has been faster.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tandem.workers.protocol import BLOCK_SIZE
from tandem.workers.scheduling.scheduler import Scheduler
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.scheduled import Scheduled
from tandem.workers.speculation.verifier import Verification

FIRST_GAIN = 1.5  # assumed of speculation, until steps have shown its own
GAIN_STEP = 0.05
REST_STEPS = 24  # without proposals, after which speculation is tried again
SKIPPED = -1  # as a sequence's `in_flight`: the step that runs ahead leaves it out


class RunAhead:
    def __init__(self, scheduler: Scheduler[Sequence], *, enabled: bool) -> None:
        self.enabled = enabled
        self._scheduler = scheduler
        self._gain = FIRST_GAIN  # the speed of steps that speculate, over that of steps which run ahead
        self._rest = 0

    def speculates(self, batch: list[Scheduled]) -> bool:
        """Whether a step that is being launched, and does not run ahead, is to have proposals."""
        return not (self.enabled and self._prefers_running_ahead(batch))

    def follows(self, batch: list[Scheduled], work: Verification) -> bool:
        """Whether the next step is to run ahead of this one."""
        if not self.enabled or any(entry.proposals for entry in batch) or work.ran_out_of_memory:
            return False
        self._rest = max(0, self._rest - 1)
        return self._prefers_running_ahead(batch) and self._has_blocks(batch)

    def record(self, gain: float) -> None:
        """Of a step that speculated: its tokens, over those that running ahead would have made in its time."""
        self._gain += GAIN_STEP * (gain - self._gain)
        if self._gain < 1:
            self._rest = REST_STEPS

    @contextmanager
    def past(self, work: Verification) -> Iterator[Tensor | None]:
        """Show the scheduler the sequences as they will be after this step, with negative ids for their new tokens.

        It gives what those ids stand for. One that then ends or fails leaves the next step, as any removed one does.
        """
        rows, draws = dict[Sequence, int](), []
        for runs, draw in work.draws:
            if draw:
                rows |= {run.verdict.entry.sequence: row for row, run in enumerate(runs, len(rows))}
                draws.append(draw.tokens)
        moved: list[tuple[Sequence, int, int, int]] = []
        try:
            for verdict in work.verdicts:
                entry, sequence = verdict.entry, verdict.entry.sequence
                moved.append((sequence, sequence.computed, sequence.next_row, entry.length))
                if not self._move_on(entry, rows.get(sequence)) or verdict.error:
                    sequence.in_flight = SKIPPED
            yield (torch.cat(draws) if len(draws) > 1 else draws[0]).clamp_min(0) if draws else None
        finally:
            for sequence, computed, next_row, length in moved:
                sequence.computed, sequence.next_row = computed, next_row
                sequence.in_flight = max(0, sequence.in_flight)
                del sequence.tokens[length:]

    def _move_on(self, entry: Scheduled, row: int | None) -> bool:
        """False if it is not known that the sequence goes on, or from where."""
        sequence, end = entry.sequence, entry.end
        if entry.count > 1:  # others may share the blocks of its prompt from now on
            self._scheduler.advance(sequence, min(end, entry.length - 1))
        if end < entry.length:
            sequence.computed = end
            return sequence.next_row == entry.length - 1
        if row is None or end + 1 >= sequence.most_length:
            return False
        self._scheduler.reserve(sequence, end + 1)
        sequence.tokens.append(~row)
        sequence.computed = sequence.next_row = end
        return True

    def _has_blocks(self, batch: list[Scheduled]) -> bool:
        """For each one's next token. Only a step that does not run ahead may preempt."""
        return sum([entry.length % BLOCK_SIZE == 0 for entry in batch]) <= self._scheduler.pool.free

    def _prefers_running_ahead(self, batch: list[Scheduled]) -> bool:
        jobs = [entry.sequence.job for entry in batch if entry.sequence.job.request.draft_tokens != 0]
        return not jobs or (self._rest > 0 and not any(job.request.draft_tokens or job.prediction for job in jobs))
