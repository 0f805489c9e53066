"""What the proposers that sample from a model share. They sample under the request's own processors and settings."""

from abc import abstractmethod
from bisect import bisect
from collections.abc import Sequence as Items

import torch
from torch import Tensor

from tandem.workers.models.base import Model, Span
from tandem.workers.sampling.rows import Row, temperature, uses_rejection
from tandem.workers.sampling.sampler import Sampler
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.acceptance import Category
from tandem.workers.speculation.costs import CostCurve
from tandem.workers.speculation.proposer import Draft, Proposer
from tandem.workers.speculation.scheduled import Proposal, Scheduled

CONFIDENCE_EDGES = (
    0.1,
    0.2,
    0.3,
    0.45,
    0.6,
    0.75,
    0.9,
    0.97,
)  # of the drawn token's probability; one prior for each band


class ModelProposer(Proposer):
    cost: CostCurve

    def __init__(self, model: Model, cost: CostCurve, vocab_size: int, sampler: Sampler) -> None:
        """`vocab_size` is the target's."""
        self.model, self.cost, self._vocab_size, self._sampler = model, cost, vocab_size, sampler

    @abstractmethod
    def computed_before(self, sequence: Sequence) -> int:
        """Tokens whose keys and values the model had when the step began."""

    def lag(self, draft: Draft) -> int | None:
        if (length := draft.length) > self.model.max_context:
            return None
        return max(0, length - 1 - self._computed(draft.entry, draft.entry.draft_tokens))

    def _computed(self, entry: Scheduled, draft_tokens: Items[int]) -> int:
        """How many of the committed tokens and then `draft_tokens` the model has keys and values for."""
        if self not in entry.proposer_state:
            return self.computed_before(entry.sequence)
        computed, read = entry.proposer_state[self]
        return min(computed, entry.length + common_prefix(read, draft_tokens))

    def _span(self, draft: Draft, start: int, end: int, wanted: int) -> Span:
        """The draft's tokens from `start` to `end`, which from now on count as computed."""
        entry = draft.entry
        entry.proposer_state[self] = end, tuple(entry.draft_tokens)
        tokens = entry.sequence.tokens[start:end]
        if end > entry.length:
            tokens += entry.draft_tokens[max(0, start - entry.length) : end - entry.length]
        if self.model.vocab_size < self._vocab_size:  # a wrong input token only lowers acceptance
            tokens = [token if token < self.model.vocab_size else 0 for token in tokens]
        return Span(tokens, start, entry.sequence.blocks, wanted)

    def _fit(self, logits: Tensor) -> Tensor:
        """Pad or cut them to the target's vocabulary."""
        missing = self._vocab_size - logits.shape[1]
        return torch.nn.functional.pad(logits, (0, missing), value=-torch.inf) if missing else logits

    def _sample(self, drafts: list[Draft], rows: list[Row], logits: Tensor) -> dict[Draft, Proposal]:
        logits, batch = self._fit(logits), self._sampler.rows(rows)
        errors = self._sampler.process_logits(batch, logits).read()
        drawn = self._sampler.draw(batch, logits)
        q = logits.softmax(-1)
        confidences = q.gather(1, drawn.clamp_min(0)[:, None])[:, 0].tolist()
        proposals = {}
        for index, (draft, row, token) in enumerate(zip(drafts, rows, drawn.tolist(), strict=True)):
            if index not in errors and token >= 0:
                prior = self.priors[bisect(CONFIDENCE_EDGES, confidences[index])]
                agrees = draft.free[0].token == token if draft.free else None
                category = Category(self.name, prior, temperature(row.request) > 0, agrees)
                proposals[draft] = Proposal(token, category, q if uses_rejection(row.request) else None, index)
        return proposals


def common_prefix(a: Items[int], b: Items[int]) -> int:
    count = 0
    for one, other in zip(a, b, strict=False):
        if one != other:
            break
        count += 1
    return count
