"""Proposals from a smaller model, which has a KV cache of its own."""

import time
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tandem.workers.models.base import Batch, Model, Span
from tandem.workers.sampling.sampler import Sampler
from tandem.workers.scheduling.scheduler import Scheduler
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.acceptance import Category
from tandem.workers.speculation.costs import CostCurve
from tandem.workers.speculation.proposer import Draft, Drafting
from tandem.workers.speculation.proposers.launched import LaunchedDrafts
from tandem.workers.speculation.proposers.model import ModelProposer
from tandem.workers.speculation.scheduled import Proposal, Scheduled
from tandem.workers.transfer import Moment

CATCH_UP_STEPS = 8  # one pass may compute this many times the target's token budget


class DraftModelProposer(ModelProposer):
    name = "draft model"

    def __init__(
        self, model: Model, cost: CostCurve, vocab_size: int, sampler: Sampler, scheduler: Scheduler[Sequence]
    ) -> None:
        super().__init__(model, cost, vocab_size, sampler)
        self._scheduler, self.launches = scheduler, sampler.on_gpu

    def computed_before(self, sequence: Sequence) -> int:
        return sequence.draft_computed

    def propose(self, drafts: list[Draft]) -> dict[Draft, Proposal]:
        began = time.perf_counter()
        batch, logits, caught_up = self._catch_up(drafts)
        rows = [draft.entry.row(len(draft.tokens), draft.chain) for draft in caught_up]
        proposals = self._sample(list(caught_up), rows, logits) if caught_up else {}
        self.cost.observe(len(batch.token_ids), time.perf_counter() - began)
        return proposals

    def launch(self, drafts: list[Draft]) -> Drafting | None:
        began = Moment(self.model.device)
        batch, logits, caught_up = self._catch_up(drafts)
        if not caught_up:
            return None
        launched = LaunchedDrafts(list(caught_up), self._sampler, self.model.device)
        spans, passes = np.array(list(caught_up.values())), list[tuple[int, Moment]]()
        for depth, count in enumerate(launched.counts):
            drawn = launched.draw(self._fit(logits))
            passes.append((len(batch.token_ids), launched.drawn_at))
            if depth + 1 < len(launched.counts):
                going_on = launched.drafts[: launched.counts[depth + 1]]
                batch, logits = self._next_pass(going_on, batch, spans[: len(going_on)], drawn)
                spans = np.arange(count)

        def collect() -> None:
            prior = sum(self.priors) / len(self.priors)
            launched.collect({sampled: Category(self.name, prior, sampled) for sampled in (False, True)})
            for draft in launched.drafts:  # the model has read all but the last
                draft.entry.proposer_state[self] = draft.length - 1, draft.entry.draft_tokens[:-1]
            for (rows, end), start in zip(passes, [began, *(end for _, end in passes)], strict=False):
                self.cost.observe(rows, end.since(start))

        return Drafting(launched.pending.tokens.clamp_min(0), collect)

    def reach(self, draft: Draft) -> int:
        return self.model.max_context - draft.length + 1

    def _catch_up(self, drafts: list[Draft]) -> tuple[Batch, Tensor, dict[Draft, int]]:
        """One pass. Its logits are for the drafts that it catches up with, each given with its span's index."""
        budget, spans, caught_up = CATCH_UP_STEPS * self._scheduler.step_tokens, dict[Draft, Span](), {}
        for draft in drafts:
            lag, length = self.lag(draft) or 0, draft.length
            start = length - 1 - lag
            if lag <= budget:
                caught_up[draft], spans[draft] = len(spans), self._span(draft, start, length, 1)
            elif budget:
                spans[draft] = self._span(draft, start, start + budget, 0)
            budget -= min(lag, budget)
        batch = Batch.pack(list(spans.values()))
        return batch, self._forward(batch, list(spans)), caught_up

    def _next_pass(
        self, drafts: list[Draft], before: Batch, spans: NDArray[np.intp], drawn: Tensor
    ) -> tuple[Batch, Tensor]:
        """Over the tokens that were drawn from the last pass, whose first rows are these drafts'."""
        ids = ~np.arange(len(drafts), dtype=np.int32)
        batch = before.following(spans, ids, drawn.clamp(0, self.model.vocab_size - 1))
        if self.model.recurrent_state:
            plan, ends = self._scheduler.draft_states.plan, (batch.positions + 1).tolist()
            batch = replace(batch, states=[plan(draft.sequence, end) for draft, end in zip(drafts, ends, strict=True)])
        return batch, self._forward(batch, drafts)

    def _forward(self, batch: Batch, drafts: list[Draft]) -> Tensor:
        logits = self.model.forward(batch)
        if self.model.recurrent_state:
            for draft in drafts:
                self._scheduler.draft_states.commit(draft.sequence)
        return logits

    def _span(self, draft: Draft, start: int, end: int, wanted: int) -> Span:
        span = super()._span(draft, start, end, wanted)
        if self.model.recurrent_state:
            span.state = self._scheduler.draft_states.plan(draft.sequence, end)
        return span

    def observe(self, batch: list[Scheduled]) -> None:
        for entry in batch:
            self._scheduler.advance_draft(entry.sequence, self._computed(entry, entry.sequence.tokens[entry.length :]))
