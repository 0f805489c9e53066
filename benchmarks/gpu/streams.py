"""Drives an engine: requests to their end, or streams that all decode while their steps are measured."""

import gc
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from benchmarks.gpu import probes
from benchmarks.gpu.plans import Plan
from benchmarks.gpu.results import Result, at_most, figure, plural
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.errors import RequestError
from tandem.workers.models.base import Batch, Model, Span
from tandem.workers.protocol import Failed, Finished, Origin
from tandem.workers.request import Request
from tandem.workers.scheduling.block_pool import blocks_for

GREEDY = {"temperature": 0}
MOST_WAITS = 2
ACCEPTANCES = (0.6, 0.8)

_seeds = itertools.count()


def new_prompt(vocab_size: int, tokens: int) -> list[int]:
    """One that no prefix cache has seen."""
    return random.Random(next(_seeds)).choices(range(vocab_size), k=tokens)


def submit(engine: SpeculativeEngine, fields: dict[str, Any]) -> str:
    job = engine.preprocessor.prepare(Request.parse(fields))
    engine.add(job)
    return job.id


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""
    accepted: int = 0
    drafted: int = 0
    cached: int = 0
    error: RequestError | None = None


def complete(
    engine: SpeculativeEngine, requests: Iterable[dict[str, Any]], after_step: Callable[[], object] = lambda: None
) -> list[Answer]:
    answers = {submit(engine, fields): Answer() for fields in requests}
    unfinished = set(answers)
    while unfinished:
        for output in engine.step():
            answer = answers[output.job_id]
            if isinstance(output, Failed | Finished):
                unfinished.discard(output.job_id)
            if isinstance(output, Failed):
                answer.error = output.error
                continue
            answer.tokens += output.token_ids
            answer.logprobs += [each.logprob for each in output.logprobs]
            answer.text += output.text
            answer.accepted += output.origins.count(Origin.ACCEPTED)
            answer.drafted += output.drafted_tokens
            answer.cached += output.cached_tokens
        after_step()
    return list(answers.values())


def succeed(engine: SpeculativeEngine, requests: Iterable[dict[str, Any]]) -> list[Answer]:
    """`complete`, but a request's error is raised."""
    answers = complete(engine, requests)
    for answer in answers:
        if answer.error:
            raise answer.error
    return answers


class Streams:
    """Inside `with`, all are past their prompts, and each step gives each of them `k` draft tokens."""

    def __init__(self, engine: SpeculativeEngine, plan: Plan, count: int, fields: dict[str, Any], k: int = 0) -> None:
        self._engine, self._plan, self._count, self._device = engine, plan, count, engine.target.device
        self._fields = fields | {"draft_tokens": k, "ignore_eos": True}

    def __enter__(self) -> Self:
        engine, plan = self._engine, self._plan
        prompts = (new_prompt(engine.target.vocab_size, plan.prompt_tokens) for _ in range(self._count))
        self._jobs = [submit(engine, {"prompt_token_ids": prompt, **self._fields}) for prompt in prompts]
        gc.freeze()  # as a worker does once it has loaded
        waiting = set(self._jobs)
        while waiting:
            waiting -= self._served()
        self.run(plan.warm_steps)
        return self

    def __exit__(self, *_: object) -> None:
        for job_id in self._jobs:
            self._engine.abort(job_id)

    def run(self, steps: int = 1) -> None:
        for _ in range(steps):
            if (served := len(self._served())) < self._count:
                raise RuntimeError(f"a step served {served} of {self._count} streams: the KV cache may be too small")

    def step_times(self, steps: int) -> list[float]:
        """Nothing waits for the device between them, so a step that runs ahead is timed as it is served."""
        ends = [time.perf_counter()]
        for _ in range(steps):
            self.run()
            ends.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(ends)]

    def step_seconds(self) -> float:
        return statistics.median(self.step_times(self._plan.steps))

    def busy_share(self) -> float:
        """The device's time a step, over the whole time of those before and after it: the profiler slows the host."""
        steps = self._plan.steps
        before = self.step_times(steps)
        busy = probes.activity(lambda: self.run(steps), self._device).busy_seconds
        self.run(self._plan.warm_steps)
        return busy / steps / statistics.mean(before + self.step_times(steps))

    def waits(self, name: str) -> Iterator[Result]:
        steps = self._plan.steps
        waits = max(probes.count_waits(self.run, self._device) for _ in range(steps))
        yield at_most(f"waits a step, {name}", waits, MOST_WAITS, "")
        copies = probes.activity(lambda: self.run(steps), self._device).pageable_copies
        yield at_most(f"pageable copies a step, {name}", copies / steps, 0, "")

    def _served(self) -> set[str]:
        outputs = self._engine.step()
        for output in outputs:
            if isinstance(output, Failed):
                raise output.error
        return {output.job_id for output in outputs}


def step_seconds(engine: SpeculativeEngine, plan: Plan, count: int, fields: dict[str, Any], k: int = 0) -> float:
    with Streams(engine, plan, count, fields, k) as streams:
        return streams.step_seconds()


def prompt_seconds(engine: SpeculativeEngine, plan: Plan) -> float:
    """To the first token of a long prompt."""

    def ask() -> None:
        prompt = new_prompt(engine.target.vocab_size, plan.long_prompt_tokens)
        succeed(engine, [{"prompt_token_ids": prompt, "max_tokens": 1, **GREEDY}])

    return probes.median_seconds(ask, plan.rounds, engine.target.device)


def pass_seconds(model: Model, plan: Plan, rows: int, context: int = 0) -> float:
    """One pass of one sequence, with logits for all its rows. It overwrites blocks, so no request may be running."""
    blocks = range(blocks_for(context + rows))
    if context:
        model.forward(Batch.pack([Span(new_prompt(model.vocab_size, context), 0, blocks, 0)]))
    batch = Batch.pack([Span(new_prompt(model.vocab_size, rows), context, blocks, rows)])
    return probes.median_seconds(lambda: model.forward(batch), plan.steps, model.device)


def rates(name: str, engine: SpeculativeEngine, plan: Plan) -> Iterator[Result]:
    for count in plan.streams:
        seconds = step_seconds(engine, plan, count, GREEDY)
        yield figure(
            f"{name}, {plural(count, 'stream')}", count / seconds, "tokens/s", f"{1e3 * seconds:.2f} ms a step"
        )
    yield figure(f"{name}, a prompt", plan.long_prompt_tokens / prompt_seconds(engine, plan), "tokens/s")


def speed_ups(name: str, engine: SpeculativeEngine, plan: Plan) -> Iterator[Result]:
    """Random weights have no real acceptance, so a speed-up is worked out from the time of whole steps."""
    for count in plan.streams:
        plain = step_seconds(engine, plan, count, plan.sampled)
        for k in plan.ks:
            seconds = step_seconds(engine, plan, count, plan.sampled, k)
            gains = {chance: sum(chance**depth for depth in range(k + 1)) * plain / seconds for chance in ACCEPTANCES}
            detail = ", ".join(f"{gain:.2f}x at an assumed acceptance of {chance}" for chance, gain in gains.items())
            yield figure(
                f"a step with {plural(k, 'token')} of {name}, {plural(count, 'stream')}", 1e3 * seconds, "ms", detail
            )
