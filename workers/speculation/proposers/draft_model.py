"""Proposals from a smaller model, which has a KV cache of its own."""

import time
from dataclasses import replace

from tandem.workers.models.base import Batch, Model, Span
from tandem.workers.sampling.sampler import Sampler
from tandem.workers.scheduling.scheduler import Scheduler
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.costs import CostCurve
from tandem.workers.speculation.proposer import Draft
from tandem.workers.speculation.proposers.model import ModelProposer
from tandem.workers.speculation.scheduled import Proposal, Scheduled

CATCH_UP_STEPS = 8  # one pass may compute this many times the target's token budget


class DraftModelProposer(ModelProposer):
    name = "draft model"

    def __init__(
        self, model: Model, cost: CostCurve, vocab_size: int, sampler: Sampler, scheduler: Scheduler[Sequence]
    ) -> None:
        super().__init__(model, cost, vocab_size, sampler)
        self._scheduler = scheduler

    def computed_before(self, sequence: Sequence) -> int:
        return sequence.draft_computed

    def propose(self, drafts: list[Draft]) -> dict[Draft, Proposal]:
        """A draft that it cannot catch up with in one pass gets no proposal yet."""
        began = time.perf_counter()
        budget, spans, caught_up = CATCH_UP_STEPS * self._scheduler.step_tokens, {}, []
        for draft in drafts:
            lag = self.lag(draft) or 0
            start = draft.length - 1 - lag
            if lag <= budget:
                spans[draft] = self._span(draft, start, draft.length, 1)
                caught_up.append(draft)
            elif budget:
                spans[draft] = self._span(draft, start, start + budget, 0)
            budget -= min(lag, budget)
        batch = Batch.pack(list(spans.values()))
        logits = self.model.forward(batch)
        for draft in spans:
            self._scheduler.draft_states.commit(draft.sequence)
        rows = [draft.entry.row(len(draft.tokens), draft.chain) for draft in caught_up]
        proposals = self._sample(caught_up, rows, logits) if caught_up else {}
        self.cost.observe(len(batch.token_ids), time.perf_counter() - began)
        return proposals

    def _span(self, draft: Draft, start: int, end: int, wanted: int) -> Span:
        state = self._scheduler.draft_states.plan(draft.sequence, end)
        return replace(super()._span(draft, start, end, wanted), state=state)

    def observe(self, batch: list[Scheduled]) -> None:
        for entry in batch:
            self._scheduler.advance_draft(entry.sequence, self._computed(entry, entry.sequence.tokens[entry.length :]))
