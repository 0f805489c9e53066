"""Proposals from a copy of the target in fewer bits, which reads the target's own KV cache and so needs no prefill.

The copy writes keys and values only past the target's computed tokens. The target overwrites those that it keeps.

The copy's pass costs a good part of the target's, so for a lone sequence it speculates too: cheaper proposers look
ahead, one pass scores their tokens, and each row is kept for as long as the copy goes on to draw those same tokens.
Every proposal is still drawn from the copy's own distribution, so the look-ahead changes only its speed.
"""

import copy
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.workers.models.base import Batch, Model
from tandem.workers.sampling.sampler import Sampler
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.drafter import Drafter
from tandem.workers.speculation.proposer import Draft
from tandem.workers.speculation.proposers.model import ModelProposer, common_prefix
from tandem.workers.speculation.scheduled import Proposal, Scheduled


@dataclass(slots=True)
class _Pass:
    """One sequence's part in one pass of the copy."""

    ahead: Scheduled  # its draft tokens are the sequence's own, then the look-ahead
    first: int  # how many are the sequence's own
    logits: Tensor  # [1 + look-ahead, vocab]


class SelfDraftProposer(ModelProposer):
    name = "self"
    priors = (0.6, 0.65, 0.7, 0.8, 0.88, 0.95, 0.98, 0.99, 0.995)

    def __init__(self, model: Model, sampler: Sampler, look_ahead: Drafter) -> None:
        """The target of `look_ahead`'s planner is the copy. Our own cost is that of a proposal, not of a pass."""
        super().__init__(model, copy.deepcopy(look_ahead.planner.target_cost), model.vocab_size, sampler)
        self.look_ahead = look_ahead
        self._calls: list[tuple[int, float]] = []  # of this step: rows without the look-ahead, and seconds

    def computed_before(self, sequence: Sequence) -> int:
        return sequence.computed

    def is_ready(self, draft: Draft) -> bool:
        passes = self._passes(draft.entry)
        return bool(passes) and common_prefix(passes[-1].ahead.draft_tokens, draft.tokens) == len(draft.tokens)

    def propose(self, drafts: list[Draft]) -> dict[Draft, Proposal]:
        began, rows = time.perf_counter(), len(drafts)
        if unscored := [draft for draft in drafts if not self.is_ready(draft)]:
            rows += self._score(unscored)
        latest = [(draft, self._passes(draft.entry)[-1]) for draft in drafts]
        logits = torch.stack([own.logits[len(draft.tokens) - own.first] for draft, own in latest])
        proposals = self._sample(
            drafts, [own.ahead.row(len(draft.tokens), draft.chain) for draft, own in latest], logits
        )
        self._calls.append((rows, time.perf_counter() - began))
        return proposals

    def observe(self, batch: list[Scheduled]) -> None:
        calls, self._calls = self._calls, []
        if not calls:
            return
        rows, seconds = map(sum, zip(*calls, strict=True))
        self.cost.observe(round(rows / len(calls)), seconds / len(calls))
        if len(batch) == 1:
            drawn, planner = [proposal.token for proposal in batch[0].proposals], self.look_ahead.planner
            for own in self._passes(batch[0]):
                planner.record(own.ahead, drawn[own.first : common_prefix(own.ahead.draft_tokens, drawn) + 1])
            planner.finish(len(calls), seconds)

    def _score(self, drafts: list[Draft]) -> int:
        """Run one pass of the copy. Returns the rows that it spent on catching up."""
        lags, branches = [self.lag(draft) or 0 for draft in drafts], [draft.branch() for draft in drafts]
        planner = self.look_ahead.planner
        planner.begin(len(drafts) + sum(lags), len(drafts))
        # Shared noise makes the look-ahead agree with the copy. Among several sequences, that noise could decide
        # through their competition for rows whether its own token is proposed, which would bias rejection sampling.
        if len(self.look_ahead.scheduler.running) == 1 and len(branches[0].tokens) < branches[0].limit:
            branches[0].entry.seed = self._sampler.new_seed()
            share = drafts[0].entry.share
            counts = share.proposals, share.rows
            self.look_ahead.grow(branches)
            # These take no row of the target's, and their number must not decide which proposals are made.
            share.proposals, share.rows = counts
        spans = [
            self._span(branch, draft.length - 1 - lag, branch.length, 1 + branch.length - draft.length)
            for draft, branch, lag in zip(drafts, branches, lags, strict=True)
        ]
        began = time.perf_counter()
        logits = self.model.forward(Batch.pack(spans)).split([span.wanted for span in spans])
        planner.target_cost.observe(planner.rows, time.perf_counter() - began)
        for draft, branch, own in zip(drafts, branches, logits, strict=True):
            self._passes(draft.entry).append(_Pass(branch.entry, len(draft.tokens), own))
        return sum(lags)

    def _passes(self, entry: Scheduled) -> list[_Pass]:
        return entry.proposer_state.setdefault(_Pass, [])
