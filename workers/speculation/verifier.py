"""From the target's logits and the guesses to the tokens that count."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from tandem.workers.checkpoint.token_bytes import TokenBytes
from tandem.workers.errors import Overloaded, RequestError
from tandem.workers.limits import MAX_LOGPROBS
from tandem.workers.processors.base import Tokens
from tandem.workers.protocol import Logprob, Origin
from tandem.workers.sampling.sampler import Row, Sampler, upload
from tandem.workers.speculation.batch import Slot

WAVE_ROWS = 256  # sampled at once, which bounds the memory that the sampler takes

_Scores = tuple[float, list[int], list[float]]  # a token's logprob, then the likeliest ids and theirs


@dataclass(slots=True, eq=False)
class Verdict:
    slot: Slot
    first_row: int  # where its depth 0 lies in the step's logits
    open: bool  # whether the next depth is still to be looked at
    tokens: list[int] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    error: RequestError | None = None
    starved: bool = False  # the device ran out of memory before its next token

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

    def starve(self) -> None:
        """Stop here, and draw the next token in a later step. A stateful plugin cannot be asked for it twice."""
        if self.open:
            self.open, self.starved = False, True
            if self.slot.sequence.chain.needs_replay:
                self.error = Overloaded("the GPU ran out of memory while its processors ran: try again")


class Verifier:
    """Goes depth by depth, so each processor is called as it would be without speculation.

    With `waves`, a sequence whose processors are all pure has all its depths shaped at once, and what
    lies past a rejection or a stop is discarded, errors included. That saves a device round trips.
    """

    def __init__(self, sampler: Sampler, token_bytes: TokenBytes, *, waves: bool) -> None:
        self.sampler = sampler
        self.token_bytes = token_bytes
        self.waves = waves

    def verify(self, slots: list[Slot], logits: Tensor) -> list[Verdict]:
        """`logits` holds the rows that the slots' spans wanted, in order."""
        verdicts, row = [], 0
        for slot in slots:
            replayed = max(0, min(slot.end, slot.length - 1) - slot.sequence.next_row)
            try:
                error = self._replay(slot, logits[row : row + replayed]) if replayed else None
            except torch.OutOfMemoryError:
                error = Overloaded("the GPU ran out of memory while its processors caught up: try again")
            verdicts.append(Verdict(slot, row + replayed, open=slot.samples and error is None, error=error))
            row += replayed + slot.samples + len(slot.proposed)
        live = verdicts
        while live := [verdict for verdict in live if verdict.open]:
            wave = [(verdict, depth) for verdict in live for depth in self._depths(verdict)]
            for first in range(0, len(wave), WAVE_ROWS):
                self._decide(wave[first : first + WAVE_ROWS], logits)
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
        try:
            tokens, errors, logprobs = self._draw(wave, step_logits)
        except torch.OutOfMemoryError:
            for verdict, _ in wave:
                verdict.starve()
            return
        for index, (verdict, _) in enumerate(wave):
            if not verdict.open:
                continue
            if index in errors or tokens[index] < 0:
                verdict.error = errors.get(index) or RequestError("the model's logits hold NaN or infinity")
                verdict.open = False
                continue
            verdict.take(tokens[index])
            if index in logprobs:
                verdict.logprobs.append(self._spell(verdict, tokens[index], *logprobs[index]))

    def _draw(
        self, wave: list[tuple[Verdict, int]], step_logits: Tensor
    ) -> tuple[list[int], dict[int, RequestError], dict[int, _Scores]]:
        """All of a wave's work on the device. No sequence changes until it is done."""
        rows = [Row(verdict.slot, depth, verdict.slot.sequence.chain) for verdict, depth in wave]
        places = upload([verdict.first_row + depth for verdict, depth in wave], step_logits)
        logits = step_logits.index_select(0, places)  # a copy: logprobs are read from the untouched rows
        errors = self.sampler.shape(rows, logits)
        self._test_guesses(rows, logits)
        tokens = self.sampler.draw(rows, logits)
        asking = [index for index, row in enumerate(rows) if row.request.logprobs is not None]
        scores = []
        if asking:
            picks = upload(asking, logits)
            scores = _score(step_logits.index_select(0, places[picks]), tokens[picks].clamp_min(0))
        return tokens.tolist(), errors, dict(zip(asking, scores, strict=True))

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
            places = upload(tested, logits)
            corrected = self.sampler.correct(logits.index_select(0, places), guesses, torch.stack(qs))
            logits.index_copy_(0, places, corrected)

    def _spell(self, verdict: Verdict, token: int, own: float, ids: list[int], values: list[float]) -> Logprob:
        count, spell = verdict.slot.sequence.job.request.logprobs, self.token_bytes.token
        top = tuple(Logprob(i, value, spell(i)) for i, value in zip(ids[:count], values, strict=False))
        return Logprob(token, own, spell(token), top)


def _score(logits: Tensor, tokens: Tensor) -> list[_Scores]:
    logprobs = logits.log_softmax(-1)
    # Always as many as a request may ask for, so that ties fall the same way in every batch.
    best = logprobs.topk(min(MAX_LOGPROBS, logprobs.shape[1]))
    own = logprobs.gather(1, tokens[:, None])[:, 0]
    return list(zip(own.tolist(), best.indices.tolist(), best.values.tolist(), strict=True))
