"""One sequence's part in one step: its tokens to compute, and the guesses that follow them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tandem.workers.models.base import Span
from tandem.workers.processors.base import Tokens
from tandem.workers.scheduling.sequence import Sequence

if TYPE_CHECKING:
    from torch import Tensor

    from tandem.workers.speculation.acceptance import Kind


@dataclass(frozen=True, slots=True)
class Guess:
    token: int
    kind: Kind
    q: Tensor | None = None  # [vocab]: what it was drawn from, where rejection sampling needs that
    runner_up: Guess | None = None  # a free guess that was passed over; only its odds are learnt


@dataclass(slots=True, eq=False)
class Slot:
    """Every guess is verified. Those that are also `proposed` get a row, so that the target sees past them.

    Only the last guess can go without a row. It is tested like any other, which is why the choice to
    spend a row on a guess may look at its token without biasing the answer.
    """

    sequence: Sequence
    count: int  # committed tokens to compute
    length: int = field(init=False)  # committed tokens when the step began
    guesses: list[Guess] = field(default_factory=list)
    proposed: list[int] = field(default_factory=list)
    draft_computed: int = field(init=False)  # as far as the draft ran, proposals included

    def __post_init__(self) -> None:
        self.length = len(self.sequence.tokens)
        self.draft_computed = self.sequence.draft_computed

    @property
    def end(self) -> int:
        return self.sequence.computed + self.count

    @property
    def samples(self) -> bool:
        """Whether the step reaches the sequence's last token, and so yields a new one."""
        return self.end == self.length

    def span(self) -> Span:
        sequence = self.sequence
        token_ids = sequence.tokens[sequence.computed : self.end] + self.proposed
        wanted = max(0, self.end - sequence.next_row) + len(self.proposed)
        return Span(token_ids, sequence.computed, sequence.blocks, wanted)

    def history(self, depth: int) -> Tokens:
        """What a processor sees once the first `depth` proposals are taken as true."""
        prompt = self.sequence.job.prompt
        return Tokens(prompt, (*self.sequence.tokens[len(prompt) : self.length], *self.proposed[:depth]))
