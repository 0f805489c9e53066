"""Faults that only a GPU worker can have. Those of logits, noise, waits, experts and memory are in those parts."""

import gc
import time
from collections.abc import Iterator
from functools import partial

import torch
from pydantic import BaseModel
from torch import Tensor

from benchmarks.gpu import probes
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.results import Result, at_most, check, figure, plural
from benchmarks.gpu.streams import Streams, complete, pass_seconds
from tandem import LogitsProcessor, Tokens
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.errors import ProcessorError
from tandem.workers.models.base import BLOCK_SIZE, Batch, Part, Span
from tandem.workers.models.cuda.kv_cache import KVCache
from tandem.workers.models.cuda.layout import PaddedShape
from tandem.workers.scheduling.block_pool import blocks_for

MOST_MISPRICING = 1.5
MOST_PAUSE_MS = 20
LONG_CONTEXT, SHORT_CONTEXT, MOST_LAYOUT_BYTES = 32_768, 512, 100_000


class OutOfRange(LogitsProcessor):
    """Bans a token that does not exist."""

    class Params(BaseModel):
        pass

    def __call__(self, tokens: Tokens, logits: Tensor) -> Tensor:
        logits[torch.tensor([len(logits)], device=logits.device)] = -torch.inf
        return logits


def plain_engine(bench: Bench) -> SpeculativeEngine:
    return bench.engine(bench.model(bench.plan.target), plugins={"out_of_range": OutOfRange})


def attention(bench: Bench) -> Iterator[Result]:
    """One layer's, for one new token of each sequence. Its keys are too many for the card's cache."""
    plan = bench.plan
    [layer] = bench.model(plan.target, part=Part(range(1))).kv_cache.layers
    cache = KVCache([layer], bench.device, plan.dtype)
    for count, context in ((plan.crowd, 4 * plan.prompt_tokens), (1, 16 * plan.max_context)):
        size = blocks_for(context)
        cache.allocate(count * size)
        for stored in (*cache.keys, *cache.values):
            stored.normal_()
        tables = torch.randperm(count * size).view(count, size).tolist()
        layout = cache.layout_of(Batch.pack([Span([0], context - 1, table, 1) for table in tables]))
        queries = torch.randn(count, layer.heads * layer.head_size, device=bench.device).to(plan.dtype)
        seconds = probes.device_seconds(partial(cache.attend, 0, queries, layout), plan.steps, bench.device)
        share = 100 * count * size * cache.block_bytes / seconds / bench.bandwidth
        yield figure(f"attention reads {plural(count, 'context')} of {context} tokens", share, "% of bandwidth")
    spans = [Span([0], end - 1, range(end // BLOCK_SIZE), 1) for end in (LONG_CONTEXT, *[SHORT_CONTEXT] * 199)]
    size = PaddedShape.of(batch := Batch.pack(spans), cache.partition).fill(batch).nbytes
    detail = f"a pass uploads {size / 1e3:.0f} KB for 199 contexts of {SHORT_CONTEXT} tokens and one of {LONG_CONTEXT}"
    yield check("block tables are not padded", size <= MOST_LAYOUT_BYTES, detail)


def cost_curve(bench: Bench) -> Iterator[Result]:
    """As start-up leaves it, before any step has corrected it."""
    engine, plan = bench.shared(plain_engine), bench.plan
    for rows in plan.streams:
        priced, taken = engine.drafter.planner.target_cost(rows), pass_seconds(engine.target, plan, rows)
        detail = f"priced at {1e3 * priced:.2f} ms, and takes {1e3 * taken:.2f}"
        ratio = max(priced / taken, taken / priced)
        yield at_most(f"the planner's error for {plural(rows, 'row')}", ratio, MOST_MISPRICING, "times", detail)


def pauses(bench: Bench) -> Iterator[Result]:
    engine, plan = bench.shared(plain_engine), bench.plan
    steps, moments = [], []

    def note(*_: object) -> None:  # at the start and at the end of each collection
        moments.append(time.perf_counter())

    for _ in range(plan.rounds):
        with Streams(engine, plan, plan.crowd, plan.penalized) as streams:
            gc.callbacks.append(note)
            steps += streams.step_times(4 * plan.steps)
            gc.callbacks.remove(note)
    longest = max((end - start for start, end in zip(moments[::2], moments[1::2], strict=True)), default=0)
    detail = f"in {len(steps)} steps of {1e3 * min(steps):.1f} to {1e3 * max(steps):.1f} ms"
    yield at_most("the garbage collector's longest pause", 1e3 * longest, MOST_PAUSE_MS, "ms", detail)


def bad_index(bench: Bench) -> Iterator[Result]:
    engine, fields = bench.shared(plain_engine), {"prompt_token_ids": [5, 6], "max_tokens": 2, "ignore_eos": True}
    bad, beside = complete(engine, [fields | {"processors": [{"name": "out_of_range"}]}, fields])
    probes.synchronize(bench.device)  # raises if a kernel's assertion has failed
    holds = isinstance(bad.error, ProcessorError) and len(beside.tokens) == 2
    yield check("a plugin's index out of range ends only its request", holds, str(bad.error))


CHECKS = (attention, cost_curve, pauses, bad_index)
