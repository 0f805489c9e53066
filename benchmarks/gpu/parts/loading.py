"""A worker's start from files, which are written to TMPDIR first. So they are read from the page cache, if they fit."""

import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from benchmarks.gpu.bench import Bench, tokenizer_of
from benchmarks.gpu.reference import Logits
from benchmarks.gpu.results import Result, at_most, check, figure
from benchmarks.gpu.streams import complete, new_prompt
from benchmarks.gpu.weights import RandomWeights
from tandem.workers.checkpoint.base import open_checkpoint
from tandem.workers.config import NO_DRAFT, EngineConfig
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.errors import StartupError
from tandem.workers.models.base import Model
from tandem.workers.models.load import load_model

MOST_EXTRA_MEMORY = 10  # percent of the weights, at the peak of loading


def write_checkpoint(config: PreTrainedConfig, weights: RandomWeights) -> str:
    """The runner removes it."""
    folder = Path(tempfile.mkdtemp())
    weights.save(folder)
    config.save_pretrained(folder)
    tokenizer_of(config.vocab_size).save_pretrained(folder)
    return str(folder)


def folders(bench: Bench) -> tuple[str, str]:
    """The target, and a draft in float16."""
    plan, small = bench.plan, RandomWeights.of(bench.plan.draft, torch.float16, bench.device)
    return write_checkpoint(plan.target, bench.weights(plan.target)), write_checkpoint(plan.draft, small)


def weights(bench: Bench) -> Iterator[Result]:
    plan, (folder, _) = bench.plan, bench.shared(folders)
    logits, size = Logits(plan.target, bench.weights(plan.target), plan), open_checkpoint(folder).weights().stored_bytes
    bench.collect()
    if bench.on_gpu:
        torch.cuda.reset_peak_memory_stats()
    before, began = torch.cuda.memory_allocated(), time.perf_counter()
    model = _load(bench, folder)
    seconds = time.perf_counter() - began
    yield figure("loading the target's weights", seconds, "s", f"{size / 1e9 / seconds:.2f} GB/s")
    if bench.on_gpu:
        extra = 100 * ((torch.cuda.max_memory_allocated() - before) / size - 1)
        yield at_most("GPU memory at the peak of loading", extra, MOST_EXTRA_MEMORY, "% beyond the weights")
    yield logits.check("from files", logits.of(model))


def float16(bench: Bench) -> Iterator[Result]:
    dtype = _load(bench, bench.shared(folders)[1]).kv_cache.dtype
    yield check("a float16 checkpoint keeps its type", dtype == torch.float16, str(dtype))


def start(bench: Bench) -> Iterator[Result]:
    plan, (target, draft) = bench.plan, bench.shared(folders)
    bench.collect()
    began = time.perf_counter()
    engine = start_worker(bench, target, draft)
    detail = f"its KV cache holds {engine.stats().total_blocks} blocks"
    yield figure("a worker's start, with a draft", time.perf_counter() - began, "s", detail)
    fields = plan.penalized | {"max_tokens": plan.answer_tokens, "ignore_eos": True, "draft_tokens": plan.ks[-1]}
    prompts = [new_prompt(plan.target.vocab_size, plan.prompt_tokens) for _ in range(plan.crowd)]
    steps, moments = [], [time.perf_counter()]

    def note() -> None:
        moments.append(time.perf_counter())
        steps.append((engine.scheduler.step_tokens, engine.scheduler.max_sequences))

    answers = complete(engine, [fields | {"prompt_token_ids": prompt} for prompt in prompts], note)
    finished = sum(len(answer.tokens) == plan.answer_tokens for answer in answers)
    holds = finished == plan.crowd and set(steps) == {(engine.capacity.step_tokens, engine.capacity.max_sequences)}
    detail = f"{finished} of {plan.crowd} requests finished, with step tokens and sequences of at least {min(steps)}"
    yield check("the KV cache leaves room for the steps", holds, detail)
    longest = max(end - start for start, end in pairwise(moments[1:]))
    yield figure("the longest of a new worker's steps", 1e3 * longest, "ms", "a late compilation would show here")


def refusal(bench: Bench) -> Iterator[Result]:
    name, (_, folder) = "a KV cache that cannot fit is refused by name", bench.shared(folders)
    bench.collect()
    try:
        start_worker(bench, folder, None, kv_cache_tokens=2**40)
    except StartupError as error:
        yield check(name, "--kv-cache-tokens" in str(error), str(error))
    else:
        yield check(name, False, "the worker started")


def _load(bench: Bench, folder: str) -> Model:
    if bench.on_gpu:
        return load_model(folder, EngineConfig(model=folder, device="cuda"))
    checkpoint = open_checkpoint(folder)  # on a CPU, a worker would not choose the GPU's kernels
    return bench.model(checkpoint.config, checkpoint.weights())


def start_worker(bench: Bench, target: str, draft: str | None, **settings: Any) -> SpeculativeEngine:
    if not bench.on_gpu:
        return bench.engine(_load(bench, target), _load(bench, draft) if draft else None, **settings)
    engine = SpeculativeEngine()
    engine.setup(EngineConfig(model=target, draft=draft or NO_DRAFT, device="cuda", **settings))
    return engine


CHECKS = (weights, float16, start, refusal)
