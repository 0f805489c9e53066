"""From the target's logits and the guesses to the tokens that count."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from tandem.workers.errors import RequestError
from tandem.workers.limits import MAX_LOGPROBS
from tandem.workers.processors.base import Tokens
from tandem.workers.protocol import Logprob, Origin
from tandem.workers.sampler import Row, Sampler
from tandem.workers.slot import Slot
from tandem.workers.spelling import Spelling


@dataclass(slots=True, eq=False)
class Verdict:
    slot: Slot
    first_row: int  # where its depth 0 lies in the step's logits
    open: bool  # whether the next depth is still to be looked at
    tokens: list[int] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    error: RequestError | None = None

    @property
    def accepted(self) -> int:
        return self.origins.count(Origin.ACCEPTED)

    def take(self, token: int) -> None:
        """Add the token of the next depth to the sequence, and go on only if it was the proposal."""
        proposed, depth = self.slot.proposed, len(self.tokens)
        if depth == len(proposed):
            origin = Origin.BONUS
        else:
            origin = Origin.ACCEPTED if token == proposed[depth] else Origin.RECOVERED
        self.tokens.append(token)
        self.origins.append(origin)
        self.slot.sequence.append(token)
        self.open = origin is Origin.ACCEPTED and self.slot.sequence.finish is None


class Verifier:
    """Goes depth by depth, so each processor is called as it would be without speculation.

    With `waves`, a sequence whose processors are all pure has all its depths shaped at once, and what
    lies past a rejection or a stop is discarded, errors included. That saves a device round trips.
    """

    def __init__(self, sampler: Sampler, spelling: Spelling, *, waves: bool) -> None:
        self.sampler = sampler
        self.spelling = spelling
        self.waves = waves

    def verify(self, slots: list[Slot], logits: Tensor) -> list[Verdict]:
        """`logits` holds the rows that the slots' spans wanted, in order."""
        verdicts, row = [], 0
        for slot in slots:
            replayed = max(0, min(slot.end, slot.length - 1) - slot.sequence.next_row)
            error = self._replay(slot, logits[row : row + replayed]) if replayed else None
            verdicts.append(Verdict(slot, row + replayed, open=slot.samples and error is None, error=error))
            row += replayed + slot.samples + len(slot.proposed)
        live = verdicts
        while live := [verdict for verdict in live if verdict.open]:
            self._decide([(verdict, depth) for verdict in live for depth in self._depths(verdict)], logits)
        return verdicts

    def _replay(self, slot: Slot, logits: Tensor) -> RequestError | None:
        """Show a moved sequence's new processors the logits that its old ones saw."""
        sequence = slot.sequence
        prompt = sequence.job.prompt
        for position, row in enumerate(logits, sequence.next_row):
            if error := sequence.chain.replay(Tokens(prompt, tuple(sequence.tokens[len(prompt) : position + 1])), row):
                return error
        return None

    def _depths(self, verdict: Verdict) -> range:
        depth = len(verdict.tokens)
        at_once = self.waves and verdict.slot.sequence.chain.pure
        return range(depth, (len(verdict.slot.proposed) if at_once else depth) + 1)

    def _decide(self, wave: list[tuple[Verdict, int]], step_logits: Tensor) -> None:
        rows = [Row(verdict.slot, depth, verdict.slot.sequence.chain) for verdict, depth in wave]
        places = [verdict.first_row + depth for verdict, depth in wave]
        logits = step_logits[places]  # a copy: logprobs are read from the untouched rows
        errors = self.sampler.shape(rows, logits)
        self._test_guesses(rows, logits)
        tokens = self.sampler.draw(rows, logits).tolist()
        asking = []
        for index, (verdict, _) in enumerate(wave):
            if not verdict.open:
                continue
            if index in errors or tokens[index] < 0:
                verdict.error = errors.get(index) or RequestError("the model's logits hold NaN or infinity")
                verdict.open = False
                continue
            verdict.take(tokens[index])
            if rows[index].request.logprobs is not None:
                asking.append(index)
        if asking:
            raw = step_logits[[places[index] for index in asking]]
            self._add_logprobs([wave[index][0] for index in asking], [tokens[index] for index in asking], raw)

    def _test_guesses(self, rows: list[Row], logits: Tensor) -> None:
        """Rejection sampling, for the guesses that came with their q.

        The others need no more than a draw from p, which accepts them by agreeing: that is the rule for
        shared noise, and it is what rejection sampling comes to when q is one-hot.
        """
        tested, guesses, qs = [], [], []
        for index, row in enumerate(rows):
            for guess in row.slot.guesses[row.depth : row.depth + 1]:
                if guess.q is not None:
                    tested.append(index)
                    guesses.append(guess.token)
                    qs.append(guess.q)
        if tested:
            logits[tested] = self.sampler.correct(logits[tested], guesses, torch.stack(qs))

    def _add_logprobs(self, verdicts: list[Verdict], tokens: list[int], logits: Tensor) -> None:
        counts = [verdict.slot.sequence.job.request.logprobs or 0 for verdict in verdicts]
        logprobs = logits.log_softmax(-1)
        own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
        # Always as many as a request may ask for, so that ties fall the same way in every batch.
        best = logprobs.topk(min(MAX_LOGPROBS, logprobs.shape[1]))
        values, ids, spell = best.values.tolist(), best.indices.tolist(), self.spelling.token
        for row, verdict in enumerate(verdicts):
            top = tuple(
                Logprob(i, value, spell(i)) for i, value in zip(ids[row][: counts[row]], values[row], strict=False)
            )
            verdict.logprobs.append(Logprob(tokens[row], own[row], spell(tokens[row]), top))
