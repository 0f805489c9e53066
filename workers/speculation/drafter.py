"""Guesses for every sequence of a step, depth by depth, from whichever source is worth it."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.workers.engine.capacity import CATCH_UP_STEPS, ROWS_PER_SEQUENCE
from tandem.workers.limits import MAX_DRAFT_TOKENS
from tandem.workers.models.base import Batch, Model, Span
from tandem.workers.processors.chain import Chain
from tandem.workers.sampling.sampler import Row, Sampler, temperature, uses_rejection
from tandem.workers.scheduling.scheduler import Scheduler
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.acceptance import Kind
from tandem.workers.speculation.batch import Guess, Slot
from tandem.workers.speculation.planner import Planner


@dataclass(slots=True, eq=False)
class Lane:
    """A sequence while it is being drafted for."""

    slot: Slot
    most: int  # proposals
    fixed: bool  # the request names its draft length, so nothing is weighed
    survival: float = 1.0  # the chance that all its proposals so far are accepted
    free: Guess | None = None  # the best free guess at this depth
    forked: Chain | None = None

    @property
    def chain(self) -> Chain:
        if self.forked is None:
            self.forked = self.slot.sequence.chain.fork()
        return self.forked

    @property
    def length(self) -> int:
        return self.slot.length + len(self.slot.proposed)

    @property
    def lag(self) -> int:
        """Tokens that the draft lacks, besides the last."""
        return self.length - self.slot.draft_computed - 1


class Drafter:
    def __init__(
        self,
        model: Model | None,
        vocab_size: int,
        sampler: Sampler,
        scheduler: Scheduler[Sequence],
        planner: Planner,
        *,
        lookups: bool,
    ) -> None:
        """Without `lookups` and a model, only a request's own prediction is proposed."""
        self.model = model
        self.vocab_size = vocab_size
        self.sampler = sampler
        self.scheduler = scheduler
        self.planner = planner
        self.lookups = lookups
        self.fork_failures = 0

    def propose(self, slots: list[Slot]) -> None:
        """Fill in each slot's guesses. The first token of an answer waits for none."""
        decoding = [slot for slot in slots if slot.samples and slot.count == 1]
        self.planner.begin(sum(slot.count for slot in slots), max(1, len(decoding)))
        lanes = live = [lane for slot in decoding if (lane := self._open(slot))]
        while live:
            for lane in live:
                lane.free = self._free_guess(lane)
            drafted = self._run_draft(self._pick_for_draft(live))
            guesses = {lane: guess for lane in live if (guess := drafted.get(lane, lane.free))}
            live = [lane for lane in self._give_rows(guesses) if len(lane.slot.proposed) < lane.most]
        self.fork_failures += sum(lane.forked.failures for lane in lanes if lane.forked is not None)

    def learn(self, slot: Slot, tokens: list[int]) -> None:
        """Score each guess that verification reached against the token that came."""
        odds, form = self.planner.odds, slot.sequence.form
        form.fade()
        for guess, token in zip(slot.guesses, tokens, strict=False):
            if guess.kind.source == "draft":
                form.record(odds.of(guess.kind), guess.token == token)
                if guess.runner_up:
                    odds.record_duel(draft_right=guess.token == token, free_right=guess.runner_up.token == token)
            for scored in filter(None, (guess, guess.runner_up)):
                odds.record(scored.kind, scored.token == token)

    def _open(self, slot: Slot) -> Lane | None:
        sequence = slot.sequence
        asked = sequence.job.request.draft_tokens
        most = min(MAX_DRAFT_TOKENS if asked is None else asked, sequence.job.max_tokens - sequence.produced - 1)
        if most < 1 or not sequence.produced:
            return None
        sequence.lookup.catch_up(sequence.tokens)
        return Lane(slot, most, fixed=asked is not None)

    def _free_guess(self, lane: Lane) -> Guess | None:
        slot, request = lane.slot, lane.slot.sequence.job.request
        constrained = self.lookups and slot.sequence.chain.constrained
        if constrained and (forced := lane.chain.forced(slot.history(len(slot.proposed)))):
            return Guess(forced[0], Kind("forced"))
        lookup, sampled, guesses = slot.sequence.lookup, temperature(request) > 0, []
        if match := lookup.predicted(slot.proposed):
            guesses.append(Guess(match.token, Kind("prediction", match.length, sampled)))
        if self.lookups and (match := lookup.repeated(slot.proposed)):
            guesses.append(Guess(match.token, Kind("ngram", match.length, sampled)))
        if len(guesses) < 2:
            return next(iter(guesses), None)
        best, other = sorted(guesses, key=lambda guess: -self.planner.odds.of(guess.kind))
        return Guess(best.token, best.kind, runner_up=other)

    def _pick_for_draft(self, live: list[Lane]) -> list[Lane]:
        """The lanes whose next guess the model makes. This is settled before it draws a token."""
        if self.model is None:
            return []
        planner = self.planner
        able = [
            lane
            for lane in live
            if lane.length <= self.model.max_context
            and not (lane.free and planner.prefers_free(lane.free.kind, timed=not lane.fixed))
        ]
        worths = {}
        for lane in able:
            if not lane.fixed:
                sequence = lane.slot.sequence
                left = sequence.job.max_tokens - sequence.produced
                worths[lane] = planner.draft_worth(lane.survival * sequence.form.factor, lane.lag, left, len(live))
        ranked = sorted(worths, key=worths.__getitem__, reverse=True)
        count = planner.drafts_worth([worths[lane] for lane in ranked])
        if ranked and not count and not ranked[0].slot.proposed and planner.affords_probe(ranked[0].lag):
            count = 1
        return [lane for lane in able if lane.fixed] + ranked[:count]

    def _run_draft(self, lanes: list[Lane]) -> dict[Lane, Guess | None]:
        """The model's guess for each lane that it catches up with; None where the rules leave no token."""
        if not lanes or self.model is None or self.planner.draft_cost is None:
            return {}
        start = time.perf_counter()
        budget, spans, ready = CATCH_UP_STEPS * self.scheduler.step_tokens, [], []
        for lane in lanes:
            slot, lag = lane.slot, lane.lag
            caught_up = lag <= budget
            count = lag + 1 if caught_up else budget
            budget -= min(lag, budget)
            if count:
                tokens = (slot.sequence.tokens[slot.draft_computed :] + slot.proposed)[-lag - 1 :][:count]
                # The target's vocabulary may be the longer one. A wrong token costs the draft only its aim.
                known = [token if token < self.model.vocab_size else 0 for token in tokens]
                spans.append(Span(known, slot.draft_computed, slot.sequence.blocks, int(caught_up)))
                slot.draft_computed += count
            if caught_up:
                ready.append(lane)
        batch = Batch.pack(spans)
        logits = self.model.forward(batch)
        guesses = self._sample(ready, self._fit(logits)) if ready else {}
        self.planner.draft_cost.observe(len(batch.token_ids), time.perf_counter() - start)
        return guesses

    def _fit(self, logits: Tensor) -> Tensor:
        """Cut or pad the draft's logits to the target's vocabulary."""
        missing = self.vocab_size - logits.shape[1]
        return torch.nn.functional.pad(logits, (0, missing), value=-torch.inf) if missing else logits

    def _sample(self, lanes: list[Lane], logits: Tensor) -> dict[Lane, Guess | None]:
        rows = [Row(lane.slot, len(lane.slot.proposed), lane.chain) for lane in lanes]
        errors = self.sampler.shape(rows, logits)
        drawn = self.sampler.draw(rows, logits)
        q = logits.softmax(-1)
        confidences = q.gather(1, drawn.clamp_min(0)[:, None])[:, 0].tolist()
        guesses: dict[Lane, Guess | None] = dict.fromkeys(lanes)
        for index, (lane, token) in enumerate(zip(lanes, drawn.tolist(), strict=True)):
            if index in errors or token < 0:
                continue
            request = rows[index].request
            seconded = lane.free.token == token if lane.free else None
            kind = Kind.of_draft(confidences[index], temperature(request) > 0, seconded)
            guesses[lane] = Guess(token, kind, q[index] if uses_rejection(request) else None, lane.free)
        return guesses

    def _give_rows(self, guesses: dict[Lane, Guess]) -> list[Lane]:
        """Hand every guess to the verifier, and propose those that are worth a row of the target's pass."""
        for lane, guess in guesses.items():
            lane.slot.guesses.append(guess)
            form = lane.slot.sequence.form.factor if guess.kind.source == "draft" else 1.0
            lane.survival *= self.planner.odds.of(guess.kind) * form
        going_on = [lane for lane, guess in guesses.items() if not lane.slot.sequence.ends_on(guess.token)]
        fixed = self._extend([lane for lane in going_on if lane.fixed])
        ranked = sorted((lane for lane in going_on if not lane.fixed), key=lambda lane: -lane.survival)
        return fixed + self._extend(ranked[: self.planner.rows_worth([lane.survival for lane in ranked])])

    def _extend(self, lanes: list[Lane]) -> list[Lane]:
        """Propose each lane's last guess, as far as blocks are free and the pass has room."""
        room = self.scheduler.step_tokens + ROWS_PER_SEQUENCE * self.scheduler.max_sequences - self.planner.rows
        lanes = [lane for lane in lanes[: max(0, room)] if self.scheduler.reserve(lane.slot.sequence, lane.length + 1)]
        for lane in lanes:
            lane.slot.proposed.append(lane.slot.guesses[-1].token)
        self.planner.rows += len(lanes)
        return lanes
