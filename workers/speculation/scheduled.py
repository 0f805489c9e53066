"""One sequence's part in one step: its tokens to compute, and the proposals that follow them."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tandem.workers.models.base import Span
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.chain import Chain
from tandem.workers.processors.history import View
from tandem.workers.processors.share import Share
from tandem.workers.sampling.rows import Row, Settings
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.scheduling.state_cache import States
from tandem.workers.speculation.acceptance import Category


@dataclass(slots=True)
class Proposal:
    token: int
    category: Category
    q: Tensor | None = None  # [rows, vocab]: the distributions of its pass, where rejection sampling needs them
    q_row: int = 0  # the one that it was drawn from
    alternatives: tuple["Proposal", ...] = ()  # free proposals that were not used, best first; kept for statistics


@dataclass(slots=True, eq=False)
class Scheduled:
    """Every proposal is verified. Those in `draft_tokens` also get a row, so that the target scores what follows them.

    Only the last proposal can go without a row. It is tested like any other, so the decision to give a proposal a
    row may depend on its token without biasing the answer.

    Until they are collected, tokens that a GPU drew are in `draft_tokens` as negative ids, with no proposal.
    """

    sequence: Sequence
    count: int  # committed tokens to compute
    length: int = field(init=False)  # committed tokens when the step began
    proposals: list[Proposal] = field(default_factory=list)
    draft_tokens: list[int] = field(default_factory=list)
    proposer_state: dict[object, Any] = field(default_factory=dict)  # by proposer, for this step only
    seed: int | None = None  # if set, proposers draw for an unseeded request with this seed's noise

    def __post_init__(self) -> None:
        self.length = len(self.sequence.tokens)
        if not self.sequence.job.max_tokens:  # it only scores its prompt, which needs no row for the last token
            self.count = min(self.count, self.sequence.uncomputed - 1)

    @property
    def share(self) -> Share:
        return self.sequence.chain.share

    @property
    def end(self) -> int:
        return self.sequence.computed + self.count

    @property
    def samples(self) -> bool:
        """Whether the step reaches the sequence's last token, and so yields a new one."""
        return self.sequence.computed + self.count == self.length

    @property
    def wanted(self) -> int:
        """Its rows of logits in the target's pass."""
        sequence = self.sequence
        return max(0, sequence.computed + self.count - sequence.first_row) + len(self.draft_tokens)

    def span(self, states: States) -> Span:
        sequence, end = self.sequence, self.end
        token_ids = sequence.tokens[sequence.computed : end] + self.draft_tokens
        return Span(token_ids, sequence.computed, sequence.blocks, self.wanted, states.plan(sequence, end))

    def history(self, ahead: int) -> Tokens:
        """What a processor sees once the first `ahead` draft tokens are taken as accepted."""
        return Tokens.of(View(self.sequence.history, self.length, tuple(self.draft_tokens[:ahead])))

    def row(self, ahead: int, chain: Chain) -> Row:
        """The sampler's input for the token after the first `ahead` draft tokens."""
        sequence = self.sequence
        job, history = sequence.job, View(sequence.history, self.length, tuple(self.draft_tokens[:ahead]))
        request, position = job.request, self.length - len(job.prompt) + ahead
        if self.seed is not None:
            return Row(request, sequence.index, position, chain, history, self.seed)
        if sequence.settings is None:
            sequence.settings = Settings.of(request, sequence.index)
        return Row(request, sequence.index, position, chain, history, None, sequence.settings)
