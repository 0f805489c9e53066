"""Proposals sampled from a smaller model, under the request's own processors and sampling settings."""

import time
from bisect import bisect

import torch
from torch import Tensor

from tandem.workers.models.base import Batch, Model, Span
from tandem.workers.sampling.sampler import Sampler, temperature, uses_rejection
from tandem.workers.scheduling.scheduler import Scheduler
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.acceptance import MODEL_PRIORS, Category
from tandem.workers.speculation.costs import CostCurve
from tandem.workers.speculation.proposer import Draft, Proposer
from tandem.workers.speculation.scheduled import Proposal, Scheduled

CATCH_UP_STEPS = 8  # one pass may compute this many times the target's token budget
CONFIDENCE_EDGES = (0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9, 0.97)  # of the drawn token's probability


class DraftModelProposer(Proposer):
    name = "draft model"
    cost: CostCurve

    def __init__(
        self, model: Model, cost: CostCurve, vocab_size: int, sampler: Sampler, scheduler: Scheduler[Sequence]
    ) -> None:
        """`vocab_size` is the target's."""
        self.model, self.cost = model, cost
        self._vocab_size, self._sampler, self._scheduler = vocab_size, sampler, scheduler

    def lag(self, draft: Draft) -> int | None:
        return draft.length - self._computed(draft.entry) - 1 if draft.length <= self.model.max_context else None

    def propose(self, drafts: list[Draft]) -> dict[Draft, Proposal]:
        """A draft that it cannot catch up with in one pass gets no proposal yet."""
        start = time.perf_counter()
        budget, spans, caught_up = CATCH_UP_STEPS * self._scheduler.step_tokens, [], []
        for draft in drafts:
            computed = self._computed(draft.entry)
            lag = draft.length - computed - 1
            if count := lag + 1 if lag <= budget else budget:
                tokens = (draft.sequence.tokens[computed:] + draft.tokens)[-lag - 1 :][:count]
                # The target's vocabulary may be the longer one. A wrong input token only lowers acceptance.
                known = [token if token < self.model.vocab_size else 0 for token in tokens]
                spans.append(Span(known, computed, draft.sequence.blocks, int(lag <= budget)))
                draft.entry.proposer_state[self] = computed + count
            if lag <= budget:
                caught_up.append(draft)
            budget -= min(lag, budget)
        batch = Batch.pack(spans)
        logits = self.model.forward(batch)
        proposals = self._sample(caught_up, logits) if caught_up else {}
        self.cost.observe(len(batch.token_ids), time.perf_counter() - start)
        return proposals

    def observe(self, batch: list[Scheduled]) -> None:
        for entry in batch:
            self._scheduler.advance_draft(entry.sequence, self._computed(entry))

    def _computed(self, entry: Scheduled) -> int:
        """Tokens whose keys and values this model has stored, this step's draft tokens included."""
        return entry.proposer_state.get(self, entry.sequence.draft_computed)

    def _sample(self, drafts: list[Draft], logits: Tensor) -> dict[Draft, Proposal]:
        if missing := self._vocab_size - logits.shape[1]:  # a negative amount cuts
            logits = torch.nn.functional.pad(logits, (0, missing), value=-torch.inf)
        rows = [draft.entry.row(len(draft.tokens), draft.chain) for draft in drafts]
        errors = self._sampler.process_logits(rows, logits)
        drawn = self._sampler.draw(rows, logits)
        q = logits.softmax(-1)
        confidences = q.gather(1, drawn.clamp_min(0)[:, None])[:, 0].tolist()
        proposals = {}
        for index, (draft, row, token) in enumerate(zip(drafts, rows, drawn.tolist(), strict=True)):
            if index not in errors and token >= 0:
                prior = MODEL_PRIORS[bisect(CONFIDENCE_EDGES, confidences[index])]
                agrees = draft.free[0].token == token if draft.free else None
                category = Category(self.name, prior, temperature(row.request) > 0, agrees)
                proposals[draft] = Proposal(token, category, q[index] if uses_rejection(row.request) else None)
        return proposals
