"""A step between its launch and its finish."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
from torch import Tensor

from tandem.workers.models.runner import Wait
from tandem.workers.speculation.proposer import Drafting
from tandem.workers.speculation.scheduled import Scheduled
from tandem.workers.transfer import Moment, upload


@dataclass(slots=True, eq=False)
class Step:
    """Its sequences are in no other step. One that is aborted or preempted meanwhile leaves it."""

    number: int  # each of its sequences has this as `in_flight`
    batch: list[Scheduled]
    wanted: list[int]  # rows of logits, by entry
    wait: Wait
    drafting: Drafting | None
    speculates: bool  # whether the drafter was asked
    started: Moment
    drafted: Moment
    scored: Moment  # by the target

    @property
    def rows(self) -> int:
        return sum([entry.count + len(entry.draft_tokens) for entry in self.batch])

    @property
    def is_abandoned(self) -> bool:
        return not any(entry.sequence.in_flight == self.number for entry in self.batch)

    def collect(self) -> tuple[list[Scheduled], Tensor]:
        """Wait for the draft tokens. Returns the entries that are still in the step, and their logits."""
        if self.drafting:
            self.drafting.collect()
        stayed = [entry.sequence.in_flight == self.number for entry in self.batch]
        batch = list(compress(self.batch, stayed))
        for entry in batch:
            entry.sequence.in_flight = 0
        logits = self.wait().logits
        if not all(stayed):
            logits = logits.index_select(0, upload(np.flatnonzero(np.repeat(stayed, self.wanted)), logits.device))
        return batch, logits
