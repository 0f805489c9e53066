"""Tandem's own engine. Its step is the whole algorithm: schedule, propose, score, verify, commit."""

import itertools
import threading
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from tandem.workers.checkpoint.base import open_head
from tandem.workers.config import EngineConfig
from tandem.workers.engine.admission import Admission
from tandem.workers.engine.capacity import Backoff, provision
from tandem.workers.engine.proposers import make_drafter
from tandem.workers.engine.run_ahead import RunAhead
from tandem.workers.engine.scorer import LaunchedScores, Scorer
from tandem.workers.engine.shares import Shares
from tandem.workers.engine.step import Step
from tandem.workers.errors import RequestError
from tandem.workers.frontend.preprocessor import Preprocessor
from tandem.workers.models.arithmetic import describe_arithmetic
from tandem.workers.models.base import Batch, Model
from tandem.workers.models.cuda.memory import needing_memory
from tandem.workers.models.eagle.head import EagleHead, StoringRunner
from tandem.workers.models.eagle.load import load_head, target_part
from tandem.workers.models.load import load_model
from tandem.workers.models.pipeline.model import EarlierStages, SplitModel
from tandem.workers.models.runner import LocalRunner, Runner
from tandem.workers.models.self_draft import load_self_draft
from tandem.workers.protocol import EngineStats, Failed, Finished, Job, Output, Piece
from tandem.workers.request import Request
from tandem.workers.sampling.sampler import Sampler
from tandem.workers.scheduling.block_pool import BlockPool
from tandem.workers.scheduling.scheduler import Scheduler
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.scheduled import Scheduled
from tandem.workers.speculation.verdict import Verdict, processors_do_not_fit
from tandem.workers.speculation.verifier import Verifier
from tandem.workers.transfer import Moment


class SpeculativeEngine:
    honours: ClassVar[frozenset[str]] = frozenset(Request.model_fields)
    can_resume: ClassVar[bool] = True
    stages: EarlierStages | None = None  # of a split model; its worker sets them before `setup`

    def setup(self, config: EngineConfig) -> None:
        preprocessor = Preprocessor.load(config)
        head = open_head(config.draft_model)
        part = target_part(head, config)
        split = SplitModel(config, self.stages, part.aux_layers) if config.pipeline_parallel_size > 1 else None
        target = split or load_model(config.model, config, part=part)
        draft: Model | None = None
        if config.draft_model:
            draft = load_head(head, config, target) if head else load_model(config.draft_model, config, draft=True)
        self_draft = load_self_draft(config, target, draft, preprocessor.max_context)
        self.assemble(config, preprocessor, target, draft, self_draft=self_draft)
        self._arithmetic = split.arithmetic if split else describe_arithmetic(config, target)

    def agree_on_context(self, fitting: int) -> int:
        """The context to use, given what fits here. A worker replaces this with its deployment's agreement."""
        return fitting

    def assemble(
        self,
        config: EngineConfig,
        preprocessor: Preprocessor,
        target: Model,
        draft: Model | None,
        seed: int | None = None,
        *,
        self_draft: Model | None = None,
        as_gpu: bool = False,
    ) -> None:
        """Set up around models that are already loaded. `seed` fixes what unseeded requests draw.

        With `as_gpu`, models on CPU are sampled and verified as a GPU's are, in Triton's interpreter.
        """
        self.preprocessor, self.target = preprocessor, target
        self.runner: Runner = target if isinstance(target, Runner) else LocalRunner(target)
        if isinstance(draft, EagleHead):
            self.runner = StoringRunner(self.runner, draft)
        self._in_flight: list[Step] = []  # oldest first
        self._step_numbers = itertools.count(1)
        self._had_proposals = False  # the step that was launched last
        model_info, device = preprocessor.model_info, target.device
        sampler = Sampler(device, seed, as_gpu=as_gpu)
        with needing_memory(f"the penalties of {config.max_sequences} sequences", "lower --max-sequences"):
            sampler.keep_counts(config.max_sequences, target.vocab_size)
        self.capacity = provision(config, preprocessor.max_context, target, draft, self.agree_on_context)
        preprocessor.max_context = self.capacity.max_context
        blocks, step_tokens = self.capacity.blocks, self.capacity.step_tokens
        self.scheduler: Scheduler[Sequence] = Scheduler(
            BlockPool(blocks), step_tokens, self.capacity.max_sequences, *self.capacity.state_slots
        )
        self._backoff, self.shares = Backoff(self.scheduler, target), Shares()
        self._has_self_draft = self_draft is not None
        if self_draft:
            self_draft.allocate(blocks)
        self.drafter = make_drafter(config, target, draft, self_draft, sampler, self.scheduler)
        self.verifier = Verifier(sampler, model_info.token_bytes, all_positions=sampler.on_gpu)
        # A recurrent state cannot be moved on twice before the first move is committed.
        can_run_ahead = sampler.on_gpu and self.runner.depth == 1 and not target.recurrent_state
        self.run_ahead = RunAhead(self.scheduler, enabled=can_run_ahead)
        self._verified: Moment | None = None  # of the last step
        self.scorer = Scorer(sampler, model_info.token_bytes)
        self._arithmetic = ""  # `setup` knows the files that the target came from
        self._admission = Admission(model_info, preprocessor.chains)
        self._fingerprints = preprocessor.registry.fingerprints()
        self._jobs: dict[str, list[Sequence]] = {}  # each one's unfinished choices
        threading.Thread(target=preprocessor.chains.warm, name="tandem-warm-up", daemon=True).start()

    def step(self) -> list[Output]:
        """Launch as many steps as the target can have in flight, and finish the oldest."""
        outputs = self._admit() + self._drop_finished(self.scorer.recall())
        with torch.no_grad():
            try:
                while len(self._in_flight) < self.runner.depth and (step := self.launch()):
                    self._in_flight.append(step)
            except torch.OutOfMemoryError:  # no sequence has changed yet
                outputs += self._resize_steps(out_of_memory=True)
            return outputs + self.finish(self._in_flight.pop(0)) if self._in_flight else outputs

    def launch(self, pending: Tensor | None = None, *, ahead: bool = False) -> Step | None:
        """Schedule, propose, and start the target's pass. None if no sequence can run now."""
        scheduler, device, suspect = self.scheduler, self.target.device, self._backoff.suspect
        batch = [Scheduled(sequence, count) for sequence, count in scheduler.schedule(self.runner.depth)]
        if alone := suspect and [entry for entry in batch if entry.sequence is suspect]:
            batch = alone
        if not (batch := self.shares.allot(batch, scheduler.step_tokens, alone=not self._in_flight)):
            return None
        speculates = not (ahead or alone) and self._backoff.allows_proposals and self.run_ahead.speculates(batch)
        started, self._had_proposals = Moment(device), speculates  # if memory runs out in a proposer
        drafting = self.drafter.propose(batch) if speculates else None
        self._had_proposals = speculates and any(entry.draft_tokens or entry.proposals for entry in batch)
        drafted = Moment(device)
        spans = [entry.span(scheduler.states) for entry in batch]
        wait = self.runner.launch(Batch.pack(spans, drafting.pending if drafting else pending))
        number, wanted = next(self._step_numbers), [span.wanted for span in spans]
        for entry in batch:
            entry.sequence.in_flight = number
        return Step(number, batch, wanted, wait, drafting, speculates, started, drafted, Moment(device))

    def finish(self, step: Step) -> list[Output]:
        """Verify and commit. Where it can, this launches the next step before it waits for this one's tokens."""
        if step.is_abandoned:
            return []
        resumed = Moment(self.target.device)
        try:
            batch, logits = step.collect()
            scores, logits = self.scorer.score(batch, logits)
        except torch.OutOfMemoryError:  # no sequence has changed yet
            return self._resize_steps(out_of_memory=True)
        work, out_of_memory = self.verifier.launch(batch, logits), False
        if not scores and self.run_ahead.follows(batch, work):
            try:
                with self.run_ahead.past(work) as pending:
                    self._in_flight += filter(None, [self.launch(pending, ahead=True)])
            except torch.OutOfMemoryError:
                out_of_memory = True
        verdicts = self.verifier.finish(work)
        self._record_times(step, verdicts, resumed, work.done)
        outputs = self._commit(step, verdicts, scores)
        if self._backoff.suspect or any(verdict.out_of_memory for verdict in verdicts):
            return outputs + self._judge_shortage(verdicts, out_of_memory=out_of_memory)
        return outputs + self._resize_steps(out_of_memory=out_of_memory)

    def add(self, job: Job) -> None:
        # A job that arrived while the workers were loading was checked against the model's whole context.
        room = self.preprocessor.room(job.request, len(job.prompt))
        self._admission.add(replace(job, max_tokens=min(job.max_tokens, room)))

    def abort(self, job_id: str) -> None:
        self._admission.drop(job_id)
        self.scorer.drop(job_id)
        for sequence in self._jobs.pop(job_id, ()):
            self.scheduler.remove(sequence)

    def stats(self) -> EngineStats:
        pool = self.scheduler.pool
        return EngineStats(
            device=self.capacity.device,
            device_memory_bytes=self.capacity.memory_bytes,
            used_blocks=pool.total - pool.free,
            total_blocks=pool.total,
            fork_failures=self.drafter.fork_failures,
            preemptions=self.scheduler.preemptions,
            registry=self._fingerprints,
            self_draft=self._has_self_draft,
            arithmetic=self._arithmetic,
            max_sequences=self.scheduler.max_sequences,
        )

    def _admit(self) -> list[Output]:
        outputs: list[Output] = []
        for job_id, built in self._admission.collect(idle=not self._jobs):
            if isinstance(built, RequestError):
                outputs.append(Failed(job_id, built))
            elif built:
                self._jobs[job_id] = built
                self.scorer.add(built)
                for sequence in built:
                    self.scheduler.add(sequence)
        return outputs

    def _drop_finished(self, scored: list[Output]) -> list[Output]:
        """A job that wants no tokens ends with its prompt's scores."""
        for output in scored:
            if isinstance(output, Finished):
                self.abort(output.job_id)
        return scored

    def _judge_shortage(self, verdicts: list[Verdict], *, out_of_memory: bool) -> list[Output]:
        """A processor that runs out of memory makes steps smaller only once it has been seen to fit alone."""
        backoff, outputs = self._backoff, list[Output]()
        for verdict in verdicts:
            sequence = verdict.entry.sequence
            if sequence is backoff.suspect and verdict.tokens:
                backoff.suspect, out_of_memory = None, True
            elif not verdict.in_processor or verdict.tokens or verdict.error:
                out_of_memory |= verdict.out_of_memory
            elif sequence.job.id in self._jobs and backoff.blame(sequence):
                self.abort(sequence.job.id)
                outputs.append(Failed(sequence.job.id, processors_do_not_fit(alone=True)))
        if backoff.suspect not in self.scheduler.running:
            backoff.suspect = None
        return outputs + self._resize_steps(out_of_memory=out_of_memory)

    def _resize_steps(self, *, out_of_memory: bool) -> list[Output]:
        if not out_of_memory:
            self._backoff.relax()
        elif too_large := self._backoff.shrink(had_proposals=self._had_proposals):
            self.abort(too_large.job.id)
            return [Failed(too_large.job.id, self._backoff.refusal(too_large))]
        return []

    def _record_times(self, step: Step, verdicts: list[Verdict], resumed: Moment, verified: Moment | None) -> None:
        """The time in which the engine worked on other steps is not charged to this one."""
        before, self._verified = self._verified, verified
        if not (verified and all(verdict.entry.count == 1 and verdict.tokens for verdict in verdicts)):
            return
        planner, target_seconds = self.drafter.planner, step.scored.since(step.drafted) + verified.since(resumed)
        planner.target_cost.observe(step.rows, target_seconds)
        if step.speculates:
            tokens = sum([len(verdict.tokens) for verdict in verdicts])
            seconds = step.drafted.since(step.started) + target_seconds
            planner.finish(tokens, seconds)
            if self.run_ahead.enabled and before:
                idle = min(max(0.0, step.started.since(before)), seconds)
                self.run_ahead.record(tokens / len(verdicts) * planner.target_cost(len(verdicts)) / (idle + seconds))

    def _commit(self, step: Step, verdicts: list[Verdict], scores: dict[Sequence, LaunchedScores]) -> list[Output]:
        for verdict in verdicts:
            entry, sequence = verdict.entry, verdict.entry.sequence
            # Setting this count is all that it takes to roll the KV cache back past a rejection.
            self.scheduler.advance(sequence, min(entry.end + verdict.accepted, len(sequence.tokens) - entry.samples))
        self.drafter.observe([verdict.entry for verdict in verdicts if step.speculates or verdict.entry.count > 1])
        outputs = self._commit_scores(verdicts, scores) if scores else []
        errors = {verdict.entry.sequence.job.id: verdict.error for verdict in reversed(verdicts) if verdict.error}
        counted: set[str] = set()
        for verdict in verdicts:
            sequence = verdict.entry.sequence
            job_id = sequence.job.id
            if verdict.tokens:
                outputs.append(_piece(verdict, counts_step=job_id not in counted))
                counted.add(job_id)
            if sequence.finish:
                self.scheduler.remove(sequence)
                self._jobs[job_id].remove(sequence)
                if not self._jobs[job_id]:
                    del self._jobs[job_id]
        for job_id, error in errors.items():
            self.abort(job_id)
            outputs.append(Failed(job_id, error))
        return outputs

    def _commit_scores(self, verdicts: list[Verdict], scores: dict[Sequence, LaunchedScores]) -> list[Output]:
        outputs: list[Output] = []
        for verdict in verdicts:
            if (sequence := verdict.entry.sequence) in scores:
                try:
                    outputs += self.scorer.commit(sequence, scores[sequence])
                except RequestError as error:
                    verdict.error, verdict.tokens = error, []
        return self._drop_finished(outputs)


def _piece(verdict: Verdict, *, counts_step: bool) -> Piece:
    sequence = verdict.entry.sequence
    job_id, text = sequence.job.id, sequence.text.take(final=sequence.finish is not None)
    piece = (
        Piece(job_id, text)
        if sequence.finish is None
        else Finished(job_id, text, reason=sequence.finish, matched_stop=sequence.matched_stop)
    )
    piece.index, piece.token_ids = sequence.index, tuple(verdict.tokens)
    piece.logprobs, piece.origins = tuple(verdict.logprobs), tuple(verdict.origins)
    piece.drafted_tokens, piece.target_steps = len(verdict.entry.draft_tokens), int(counts_step)
    if sequence.index == 0 and sequence.produced == len(verdict.tokens):
        piece.cached_tokens = sequence.cached or 0
    return piece
