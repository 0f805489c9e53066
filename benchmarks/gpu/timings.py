"""Tandem's timings. Each figure is a median in seconds, and includes the host's work and its wait."""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.gpu.plans import Plan
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.models.base import Batch, Model, Span
from tandem.workers.protocol import Failed
from tandem.workers.request import Request
from tandem.workers.sampling.rows import Row
from tandem.workers.scheduling.block_pool import blocks_for
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.scheduled import Scheduled

GREEDY, SAMPLED = {"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}


def median_seconds(work: Callable[[], object], plan: Plan) -> float:
    times = []
    for _ in range(plan.steps):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def step_seconds(engine: SpeculativeEngine, streams: int, k: int, fields: dict[str, Any], plan: Plan) -> float:
    """A whole step of the engine, with exactly `k` of the draft's proposals for each stream."""
    chance, jobs = random.Random(), []  # new prompts: other timings overwrite the prefix cache's blocks
    for _ in range(streams):
        prompt = chance.choices(range(engine.target.vocab_size), k=plan.prompt_tokens)
        request = Request.parse({"prompt_token_ids": prompt, "draft_tokens": k, "ignore_eos": True, **fields})
        jobs.append(engine.preprocessor.prepare(request))
        engine.add(jobs[-1])

    def step() -> set[str]:
        outputs = engine.step()
        for output in outputs:
            if isinstance(output, Failed):
                raise output.error
        return {output.job_id for output in outputs}

    def whole_step() -> None:
        if len(step()) < streams:
            raise RuntimeError(f"the KV cache does not hold {streams} streams")

    waiting = {job.id for job in jobs}
    while waiting:
        waiting -= step()
    seconds = median_seconds(whole_step, plan)
    for job in jobs:
        engine.abort(job.id)
    return seconds


def pass_seconds(model: Model, streams: int, tokens: int, plan: Plan) -> float:
    """One pass over `tokens` new tokens of each stream, with logits for all."""
    size = blocks_for(plan.prompt_tokens + tokens)
    tables = [range(index * size, (index + 1) * size) for index in range(streams)]
    for table in tables:
        model.forward(Batch.pack([Span(range(plan.prompt_tokens), 0, table, 0)]))
    batch = Batch.pack([Span(range(tokens), plan.prompt_tokens, table, tokens) for table in tables])
    return median_seconds(lambda: model.forward(batch)[0, 0].item(), plan)


def sampler_seconds(engine: SpeculativeEngine, count: int, fields: dict[str, Any], plan: Plan) -> float:
    sampler = engine.verifier.sampler
    rows = sampler.rows([sampling_row(engine, **fields)] * count)
    logits = torch.randn(count, engine.target.vocab_size, device=engine.target.device)

    def sample() -> None:
        sampler.process_logits(rows, processed := logits.clone())
        sampler.draw(rows, processed).tolist()

    return median_seconds(sample, plan)


def sampling_row(engine: SpeculativeEngine, **fields: Any) -> Row:
    """The first token of a request with these fields."""
    preprocessor = engine.preprocessor
    job = preprocessor.prepare(Request.parse({"prompt_token_ids": [0], **fields}))
    sequence = Sequence(job, 0, preprocessor.chains.build(job.request), preprocessor.model_info)
    return Scheduled(sequence, 1).row(0, sequence.chain)
