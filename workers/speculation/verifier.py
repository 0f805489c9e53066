"""Verification: from the target's logits and the proposals to the tokens of the answer.

Without a seed a proposal is tested by rejection sampling: with p the target's distribution and q the proposer's, it is
accepted with probability min(1, p/q), or else replaced by a draw from max(0, p - q). With a seed, or greedily, it is
accepted if the target draws the same token with the same noise. Either way the answer's distribution is exactly p.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from tandem.workers.checkpoint.token_bytes import TokenBytes
from tandem.workers.errors import Overloaded, RequestError
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.faults import ProcessorOutOfMemory
from tandem.workers.processors.history import View
from tandem.workers.processors.share import next_wave
from tandem.workers.protocol import Logprob, Origin
from tandem.workers.sampling.logprobs import NOT_FINITE, Scores, as_logprobs
from tandem.workers.sampling.sampler import Sampler, upload
from tandem.workers.speculation.scheduled import Scheduled

SAMPLER_ROWS = 256  # sampled at once, which bounds the memory that the sampler takes


@dataclass(slots=True, eq=False)
class Verdict:
    """What one step yields for one sequence. A token's `ahead` is the number of draft tokens before it."""

    entry: Scheduled
    first_row: int  # of its first token in the step's logits
    open: bool  # whether the next position is still to be verified
    tokens: list[int] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    error: RequestError | None = None
    out_of_memory: bool = False

    @property
    def accepted(self) -> int:
        return self.origins.count(Origin.ACCEPTED)

    def append(self, token: int) -> None:
        """Add the token of the next position to the sequence, and go on only if it was the draft token."""
        draft_tokens, ahead = self.entry.draft_tokens, len(self.tokens)
        if ahead == len(draft_tokens):
            origin = Origin.BONUS
        else:
            origin = Origin.ACCEPTED if token == draft_tokens[ahead] else Origin.RECOVERED
        self.tokens.append(token)
        self.origins.append(origin)
        self.entry.sequence.append(token)
        self.open = origin is Origin.ACCEPTED and self.entry.sequence.finish is None

    def is_ready(self, ahead: int) -> bool:
        """If its grammar's mask is not, the token is drawn in a later step. No processor has been called for it."""
        chain = self.entry.sequence.chain
        self.open = self.open and (not chain.constrained or chain.ready(self.entry.history(ahead)))
        return self.open

    def postpone(self) -> None:
        """Out of memory: draw the next token in a later step. A stateful plugin cannot be called twice for it."""
        if self.open:
            self.open, self.out_of_memory = False, True
            if self.entry.sequence.chain.needs_replay:
                self.error = Overloaded("the GPU ran out of memory while its processors ran: try again")


class Verifier:
    """Goes position by position, so each processor is called as it would be without speculation.

    With `all_positions`, a sequence whose processors are all pure has all its positions sampled at once, and what lies
    past a rejection or a stop is discarded, errors included. That saves round trips to a GPU.
    """

    def __init__(self, sampler: Sampler, token_bytes: TokenBytes, *, all_positions: bool) -> None:
        self.sampler = sampler
        self.token_bytes = token_bytes
        self.all_positions = all_positions

    def verify(self, batch: list[Scheduled], logits: Tensor) -> list[Verdict]:
        """`logits` holds the rows that the entries' spans wanted, in order."""
        verdicts, row, shares = [], 0, {entry.share for entry in batch}
        for share in shares:
            share.begin_phase()
        for entry in batch:
            samples = entry.samples  # a replay that is cut short changes it
            replayed = max(0, min(entry.end, entry.length - 1) - entry.sequence.next_row)
            try:
                error = self._replay(entry, logits[row : row + replayed]) if replayed else None
            except torch.OutOfMemoryError:
                error = Overloaded("the GPU ran out of memory while its processors caught up: try again")
            verdicts.append(Verdict(entry, row + replayed, open=entry.samples and error is None, error=error))
            row += replayed + samples + len(entry.draft_tokens)
        unfinished = sorted(verdicts, key=lambda verdict: verdict.entry.length)  # a choice that is behind goes first
        while unfinished := [verdict for verdict in unfinished if verdict.open]:
            offered = [(verdict, ahead) for verdict in unfinished for ahead in self._next_positions(verdict)]
            positions, later = next_wave(offered, lambda position: position[0].entry.share)
            unfinished = list(dict.fromkeys(verdict for verdict, _ in later + positions))
            positions = [(verdict, ahead) for verdict, ahead in positions if verdict.is_ready(ahead)]
            for first in range(0, len(positions), SAMPLER_ROWS):
                self._decide(positions[first : first + SAMPLER_ROWS], logits)
        for share in shares:
            share.end_step()
        return verdicts

    def _replay(self, entry: Scheduled, logits: Tensor) -> RequestError | None:
        """After a failover, call the rebuilt processors with the logits that the old ones saw."""
        sequence = entry.sequence
        for position, row in enumerate(logits, sequence.next_row):
            if entry.share.affordable() < 1:
                entry.count = position - sequence.computed  # the rest is computed again in a later step
                break
            entry.share.rows += 1
            if error := sequence.chain.replay(Tokens.of(View(sequence.history, position + 1)), row):
                return error
        return None

    def _next_positions(self, verdict: Verdict) -> range:
        ahead = len(verdict.tokens)
        at_once = self.all_positions and verdict.entry.sequence.chain.pure
        return range(ahead, (len(verdict.entry.draft_tokens) if at_once else ahead) + 1)

    def _decide(self, positions: list[tuple[Verdict, int]], step_logits: Tensor) -> None:
        try:
            tokens, errors, logprobs = self._draw(positions, step_logits)
        except torch.OutOfMemoryError:
            for verdict, _ in positions:
                verdict.postpone()
            return
        for index, (verdict, _) in enumerate(positions):
            if not verdict.open:
                continue
            if isinstance(errors.get(index), ProcessorOutOfMemory):
                verdict.postpone()
                continue
            if index in errors or tokens[index] < 0:
                verdict.error = errors.get(index) or RequestError(NOT_FINITE)
                verdict.open = False
                continue
            verdict.append(tokens[index])
            if index in logprobs:
                count = verdict.entry.sequence.job.request.logprobs or 0
                verdict.logprobs += as_logprobs([tokens[index]], logprobs[index], count, self.token_bytes.token)

    def _draw(
        self, positions: list[tuple[Verdict, int]], step_logits: Tensor
    ) -> tuple[list[int], dict[int, RequestError], dict[int, Scores]]:
        """All the work on the device. No sequence changes until it is done."""
        rows = [verdict.entry.row(ahead, verdict.entry.sequence.chain) for verdict, ahead in positions]
        indices = upload([verdict.first_row + ahead for verdict, ahead in positions], step_logits)
        logits = step_logits.index_select(0, indices)  # a copy: logprobs are read from the unprocessed rows
        errors = self.sampler.process_logits(rows, logits)
        self._rejection_sample(positions, logits)
        tokens = self.sampler.draw(rows, logits)
        asking = [index for index, row in enumerate(rows) if row.request.logprobs is not None]
        logprobs = {}
        if asking:
            picks = upload(asking, logits)
            scores = self.sampler.score(step_logits.index_select(0, indices[picks]), tokens[picks].clamp_min(0))
            logprobs = dict(zip(asking, scores[:, None], strict=True))
        return tokens.tolist(), errors, logprobs

    def _rejection_sample(self, positions: list[tuple[Verdict, int]], logits: Tensor) -> None:
        """For the proposals that came with their q.

        The others need only a draw from p, which accepts them if it agrees: that is the rule under shared noise, and
        it is what rejection sampling reduces to when q is one-hot.
        """
        tested, tokens, qs = [], [], []
        for index, (verdict, ahead) in enumerate(positions):
            for proposal in verdict.entry.proposals[ahead : ahead + 1]:
                if proposal.q is not None:
                    tested.append(index)
                    tokens.append(proposal.token)
                    qs.append(proposal.q)
        if tested:
            indices = upload(tested, logits)
            results = self.sampler.rejection_sample(logits.index_select(0, indices), tokens, torch.stack(qs))
            logits.index_copy_(0, indices, results)
