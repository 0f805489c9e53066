"""Tandem's own engine. Its step is the whole algorithm: schedule, propose, score, verify, commit."""

import itertools
import threading
import time
from dataclasses import replace
from typing import ClassVar

import torch

from tandem.workers.checkpoint.base import open_head
from tandem.workers.config import EngineConfig
from tandem.workers.engine.admission import Admission
from tandem.workers.engine.capacity import Backoff, provision
from tandem.workers.engine.proposers import make_drafter
from tandem.workers.engine.scorer import Scorer
from tandem.workers.engine.shares import Shares
from tandem.workers.engine.step import Step
from tandem.workers.errors import RequestError
from tandem.workers.frontend.preprocessor import Preprocessor
from tandem.workers.models.arithmetic import describe_arithmetic
from tandem.workers.models.base import Batch, Model
from tandem.workers.models.eagle.head import EagleHead, StoringRunner
from tandem.workers.models.eagle.load import load_head, target_part
from tandem.workers.models.load import load_model
from tandem.workers.models.pipeline.model import EarlierStages, SplitModel
from tandem.workers.models.runner import LocalRunner, Runner
from tandem.workers.models.self_draft import load_self_draft
from tandem.workers.protocol import EngineStats, Failed, Finished, Job, Output, Piece
from tandem.workers.request import Request
from tandem.workers.sampling.logprobs import Scores
from tandem.workers.sampling.sampler import Sampler
from tandem.workers.scheduling.block_pool import BlockPool
from tandem.workers.scheduling.scheduler import Scheduler
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.scheduled import Scheduled
from tandem.workers.speculation.verifier import Verdict, Verifier


class SpeculativeEngine:
    honours: ClassVar[frozenset[str]] = frozenset(Request.model_fields)
    can_resume: ClassVar[bool] = True
    stages: EarlierStages | None = None  # of a split model; its worker sets them before `setup`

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

    def launch(self) -> Step | None:
        """Schedule, propose, and start the target's pass. None if no sequence can run now."""
        scheduler = self.scheduler
        batch = [Scheduled(sequence, count) for sequence, count in scheduler.schedule(self.runner.depth)]
        if not (batch := self.shares.allot(batch, scheduler.step_tokens, alone=not self._in_flight)):
            return None
        started = time.perf_counter()
        self.drafter.propose(batch)
        drafted = time.perf_counter()
        spans = [entry.span(scheduler.states) for entry in batch]
        wait, number = self.runner.launch(Batch.pack(spans)), next(self._step_numbers)
        for entry in batch:
            entry.sequence.in_flight = number
        wanted = [span.wanted for span in spans]
        return Step(number, batch, wanted, wait, drafted - started, time.perf_counter() - drafted)

    def finish(self, step: Step) -> list[Output]:
        """Wait for the pass, score, verify and commit."""
        if step.is_abandoned:
            return []
        started = time.perf_counter()
        try:
            batch, logits = step.collect()
            scores, logits = self.scorer.score(batch, logits)
        except torch.OutOfMemoryError:  # no sequence has changed yet
            return self._resize_steps(out_of_memory=True)
        verdicts = self.verifier.verify(batch, logits)
        self._record_times(step, verdicts, step.launch_seconds + time.perf_counter() - started)
        outputs = self._commit(verdicts, scores)
        return outputs + self._resize_steps(out_of_memory=any(verdict.out_of_memory for verdict in verdicts))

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
        self.runner = target if isinstance(target, Runner) else LocalRunner(target)
        if isinstance(draft, EagleHead):
            self.runner = StoringRunner(self.runner, draft)
        self._in_flight: list[Step] = []  # oldest first
        self._step_numbers = itertools.count(1)
        model_info, device = preprocessor.model_info, target.device
        self.capacity = provision(config, preprocessor.max_context, target, draft, self.agree_on_context)
        preprocessor.max_context = self.capacity.max_context
        blocks, step_tokens = self.capacity.blocks, self.capacity.step_tokens
        sampler = Sampler(device, seed, as_gpu=as_gpu)
        self.scheduler: Scheduler[Sequence] = Scheduler(
            BlockPool(blocks), step_tokens, self.capacity.max_sequences, *self.capacity.state_slots
        )
        self._backoff, self.shares = Backoff(self.scheduler, target), Shares()
        self._has_self_draft = self_draft is not None
        if self_draft:
            self_draft.allocate(blocks)
        self.drafter = make_drafter(config, target, draft, self_draft, sampler, self.scheduler)
        self.verifier = Verifier(sampler, model_info.token_bytes, all_positions=as_gpu or device.type != "cpu")
        self.scorer = Scorer(sampler, model_info.token_bytes)
        self._arithmetic = ""  # `setup` knows the files that the target came from
        self._admission = Admission(model_info, preprocessor.chains)
        self._fingerprints = preprocessor.registry.fingerprints()
        self._jobs: dict[str, list[Sequence]] = {}  # each one's unfinished choices
        threading.Thread(target=preprocessor.chains.warm, name="tandem-warm-up", daemon=True).start()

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

    def _resize_steps(self, *, out_of_memory: bool) -> list[Output]:
        if not out_of_memory:
            self._backoff.relax()
        elif too_large := self._backoff.shrink():
            self.abort(too_large.job.id)
            return [Failed(too_large.job.id, self._backoff.refusal(too_large))]
        return []

    def _record_times(self, step: Step, verdicts: list[Verdict], target_seconds: float) -> None:
        """The time in which the engine worked on other steps is not charged to this one."""
        if all(verdict.entry.count == 1 and verdict.tokens for verdict in verdicts):
            planner = self.drafter.planner
            planner.target_cost.observe(step.rows, target_seconds)
            planner.finish(sum(len(verdict.tokens) for verdict in verdicts), step.draft_seconds + target_seconds)

    def _commit(self, verdicts: list[Verdict], scores: dict[Sequence, Scores]) -> list[Output]:
        for verdict in verdicts:
            entry, sequence = verdict.entry, verdict.entry.sequence
            # Setting this count is all that it takes to roll the KV cache back past a rejection.
            self.scheduler.advance(sequence, min(entry.end + verdict.accepted, len(sequence.tokens) - entry.samples))
        self.drafter.observe([verdict.entry for verdict in verdicts])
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

    def _commit_scores(self, verdicts: list[Verdict], scores: dict[Sequence, Scores]) -> list[Output]:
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
