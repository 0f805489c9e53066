"""Verification: from the target's logits and the proposals to the tokens of the answer.

Without a seed a proposal is tested by rejection sampling: with p the target's distribution and q the proposer's, it is
accepted with probability min(1, p/q), or else replaced by a draw from max(0, p - q). With a seed, or greedily, it is
accepted if the target draws the same token with the same noise. Either way the answer's distribution is exactly p.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.workers.checkpoint.token_bytes import TokenBytes
from tandem.workers.errors import RequestError
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.chain import Chain, Faults
from tandem.workers.processors.faults import ProcessorOutOfMemory
from tandem.workers.processors.history import View
from tandem.workers.processors.share import Share
from tandem.workers.sampling.logprobs import NOT_FINITE, Scores, as_logprobs
from tandem.workers.sampling.sampler import Sampler
from tandem.workers.speculation.scheduled import Scheduled
from tandem.workers.speculation.verdict import Verdict, processors_do_not_fit
from tandem.workers.transfer import Download, Moment, upload

SAMPLER_ROWS = 256  # sampled at once where that takes copies, which bounds the memory that the sampler takes


class Run(NamedTuple):
    """Consecutive positions of one sequence."""

    verdict: Verdict
    chain: Chain
    first: int
    end: int


@dataclass(slots=True)
class Draw:
    """The work on the device for some runs, a row for each position. No sequence changes until it is read."""

    tokens: Tensor
    download: Download
    faults: Faults
    scored: dict[int, int]  # for each row that wants logprobs, its index in `scores`
    scores: Callable[[], Scores] | None


@dataclass(slots=True, eq=False)
class Verification:
    """A step's, between its launch and its finish."""

    verdicts: list[Verdict]
    logits: Tensor
    shares: list[Share]  # whose step has not ended
    alone: bool  # one request has the step
    draws: list[tuple[list[Run], Draw | None]] = field(default_factory=list)  # unread; None if memory ran out
    done: Moment | None = None  # of the last draw

    @property
    def ran_out_of_memory(self) -> bool:
        """As far as is known before the draws are read."""
        failed = (error for _, draw in self.draws if draw for error in draw.faults.known.values())
        return not all(draw for _, draw in self.draws) or any(isinstance(each, ProcessorOutOfMemory) for each in failed)


class Verifier:
    """Goes position by position, so each processor is called as it would be without speculation.

    With `all_positions`, a sequence that has no stateful plugin has all its positions sampled at once, and what lies
    past a rejection or a stop is discarded, errors included. A GPU is then waited for once.
    """

    def __init__(self, sampler: Sampler, token_bytes: TokenBytes, *, all_positions: bool) -> None:
        self.sampler = sampler
        self.token_bytes = token_bytes
        self.all_positions = all_positions

    def launch(self, batch: list[Scheduled], logits: Tensor) -> Verification:
        """Draw all that needs no earlier draw's result. `logits`, the rows that the spans wanted, are overwritten."""
        shares, row = list({entry.sequence.chain.share for entry in batch}), 0
        work = Verification([], logits, shares, alone=len(shares) == 1)
        for share in shares:
            share.begin_phase()
        for entry in batch:
            samples, replayed = entry.samples, min(entry.end, entry.length - 1) - entry.sequence.next_row
            verdict = Verdict(entry, row, samples, end=len(entry.draft_tokens) + 1)
            if replayed > 0:
                verdict.first_row += replayed
                self._replay(verdict, logits[row : row + replayed], alone=work.alone)
            work.verdicts.append(verdict)
            row = verdict.first_row + samples + len(entry.draft_tokens)
        self._launch_waves(work, [verdict for verdict in work.verdicts if verdict.open])
        if not any(verdict.open and verdict.launched < verdict.end for verdict in work.verdicts):
            _end_step(work)
        return work

    def finish(self, work: Verification) -> list[Verdict]:
        unfinished = work.verdicts
        while work.draws:
            draws, work.draws = work.draws, []
            if work.done:
                work.done.wait()  # once for all of them
            for runs, draw in draws:
                self._read(runs, draw, alone=work.alone)
            unfinished = [verdict for verdict in unfinished if verdict.open and verdict.launched < verdict.end]
            self._launch_waves(work, unfinished)
        _end_step(work)
        return work.verdicts

    def _replay(self, verdict: Verdict, logits: Tensor, *, alone: bool) -> None:
        """After a failover, call the rebuilt processors with the logits that the old ones saw."""
        entry, sequence = verdict.entry, verdict.entry.sequence
        for position, row in enumerate(logits, sequence.next_row):
            try:
                if entry.share.affordable() >= 1:
                    entry.share.rows += 1
                    tokens = Tokens.of(View(sequence.history, position + 1))
                    verdict.error = sequence.chain.replay(tokens, row, self.sampler.counts)
                    if verdict.error is None:
                        continue
            except torch.OutOfMemoryError:
                verdict.out_of_memory = True
                verdict.error = processors_do_not_fit(alone=alone) if sequence.chain.called_at > position else None
            entry.count, verdict.open = position - sequence.computed, False  # the rest is computed in a later step
            return

    def _launch_waves(self, work: Verification, verdicts: list[Verdict]) -> None:
        """A wave has the rows that their requests can afford before the clock is read again."""
        if len(work.shares) < len(work.verdicts):  # of a request's choices, one that is behind goes first
            verdicts = sorted(verdicts, key=lambda verdict: verdict.entry.length)
        while verdicts:
            runs, verdicts = self._next_wave(verdicts)
            runs.sort(key=lambda run: run.verdict.first_row)
            for some in self._parts(runs):
                try:
                    draw = self._draw(some, work.logits)
                    work.done = draw.download.done
                except torch.OutOfMemoryError:
                    draw = None
                work.draws.append((some, draw))

    def _next_wave(self, verdicts: list[Verdict]) -> tuple[list[Run], list[Verdict]]:
        """Also those to offer again after it. What a request cannot afford waits for a later step."""
        runs, later, rooms = list[Run](), list[Verdict](), dict[Share, float]()
        for verdict in verdicts:
            chain, first = verdict.entry.sequence.chain, verdict.launched
            share = chain.share
            room = rooms[share] if share in rooms else share.affordable()
            if room < 1:
                if share in rooms:
                    later.append(verdict)
                else:
                    verdict.end = first
                continue
            at_once = self.all_positions and not chain.needs_replay
            end = first + int(min(room, verdict.end - first)) if at_once else first + 1
            rooms[share] = room - (end - first)
            share.rows += end - first
            runs += (Run(verdict, chain, first, end),) if chain.pure else _stateful_runs(verdict, first, end)
            verdict.launched = end
            if at_once and end < verdict.end:
                later.append(verdict)
        return runs, later

    def _parts(self, runs: list[Run]) -> Iterator[list[Run]]:
        """A GPU samples consecutive rows in place, so there the commonest steps need no parts."""
        rows = sum([run.end - run.first for run in runs])
        if rows > SAMPLER_ROWS and not (self.sampler.on_gpu and _needs_no_copy(runs, rows)):
            start = rows = 0
            for index, run in enumerate(runs):
                if rows and rows + run.end - run.first > SAMPLER_ROWS:
                    yield runs[start:index]
                    start, rows = index, 0
                rows += run.end - run.first
            runs = runs[start:]
        if runs:
            yield runs

    def _draw(self, runs: list[Run], step_logits: Tensor) -> Draw:
        owners, aheads, indices, scored = list[int](), list[int](), list[int](), dict[int, int]()
        tested: dict[int, tuple[Tensor, list[tuple[int, int, int]]]] = {}  # by the identity of q
        for owner, (verdict, _, first, end) in enumerate(runs):
            row = len(owners)
            if verdict.entry.sequence.job.request.logprobs is not None:
                scored |= {row + index: len(scored) + index for index in range(end - first)}
            for proposal in verdict.entry.proposals[first:end]:
                if (q := proposal.q) is not None:
                    if id(q) not in tested:
                        tested[id(q)] = q, []
                    tested[id(q)][1].append((row, proposal.token, proposal.q_row))
                row += 1
            owners += [owner] * (end - first)
            aheads += range(first, end)
            indices += range(verdict.first_row + first, verdict.first_row + end)
        sampler, device = self.sampler, step_logits.device
        rows = sampler.rows([run.verdict.entry.row(run.end - 1, run.chain) for run in runs]).at(owners, aheads)
        raw = step_logits.index_select(0, upload([indices[row] for row in scored], device)) if scored else None
        if indices[-1] - indices[0] == len(indices) - 1:
            logits = step_logits[indices[0] : indices[-1] + 1]
        else:
            logits = step_logits.index_select(0, upload(indices, device))
        faults = sampler.process_logits(rows, logits)
        # A proposal without its q needs only a draw from p, which accepts it if it agrees. That is the rule under
        # shared noise, and it is what rejection sampling reduces to when q is one-hot.
        for q, triples in tested.values():
            tested_rows, proposals, q_rows = zip(*triples, strict=True)
            sampler.rejection_sample(logits, tested_rows, proposals, q, q_rows)
        tokens, scores = sampler.draw(rows, logits), None
        if raw is not None:
            scores = sampler.launch_score(raw, tokens.index_select(0, upload(list(scored), device)).clamp_min(0))
        return Draw(tokens, Download(tokens), faults, scored, scores)

    def _read(self, runs: list[Run], draw: Draw | None, *, alone: bool) -> None:
        if draw is None:
            for run in runs:
                if run.verdict.open:
                    run.verdict.postpone(alone=alone)
            return
        tokens, errors, row = draw.download.read().tolist(), draw.faults.read(), 0
        scores = draw.scores() if draw.scores else None
        for verdict, chain, first, end in runs:
            for index in range(row, row := row + end - first):
                if not verdict.open:
                    break
                if (token := tokens[index]) < 0 or index in errors:
                    _fail(verdict, chain, errors.get(index), alone=alone)
                    break
                verdict.append(token)
                if scores is not None and (place := draw.scored.get(index)) is not None:
                    count = verdict.entry.sequence.job.request.logprobs or 0
                    verdict.logprobs += as_logprobs([token], scores[place : place + 1], count, self.token_bytes.token)


def _stateful_runs(verdict: Verdict, first: int, end: int) -> list[Run]:
    """A sequence's own processors see only accepted tokens. Later positions go through a fork of its built-ins."""
    entry, chain, runs = verdict.entry, verdict.entry.sequence.chain, []
    if first == len(verdict.tokens):
        if chain.constrained and not chain.ready(entry.history(first)):  # its mask is left for a later step
            verdict.end = first
            return []
        runs.append(Run(verdict, chain, first, first := first + 1))
    if first < end:
        if verdict.look_ahead is None:
            verdict.look_ahead = chain.fork()
            verdict.look_ahead.forked = False  # a plugin that fails must not be left out
        if verdict.look_ahead.failures:
            verdict.end = first
        else:
            runs.append(Run(verdict, verdict.look_ahead, first, end))
    return runs


def _fail(verdict: Verdict, chain: Chain, error: RequestError | None, *, alone: bool) -> None:
    if isinstance(error, ProcessorOutOfMemory):
        verdict.in_processor = True
        verdict.postpone(alone=alone)
    elif chain is not verdict.look_ahead:  # a fork has lower limits, so the next step tries that position again
        verdict.error = error or RequestError(NOT_FINITE)
    verdict.open = False


def _needs_no_copy(runs: list[Run], rows: int) -> bool:
    first, last = runs[0], runs[-1]
    return last.verdict.first_row + last.end - first.verdict.first_row - first.first == rows and all(
        run.chain.steady and run.verdict.entry.sequence.job.request.logprobs is None for run in runs
    )


def _end_step(work: Verification) -> None:
    for share in work.shares:
        share.end_step()
    work.shares = []
