"""Running out of memory while serving. On a GPU the allocations really fail. A toy run raises the error by hand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from unittest import mock

import torch
from pydantic import BaseModel
from torch import Tensor

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.results import Result, check
from benchmarks.gpu.streams import complete, new_prompt, succeed
from tandem import LogitsProcessor, Tokens
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.engine.capacity import GROWTH_STEPS, RECOVERY_STEPS
from tandem.workers.errors import InvalidRequest
from tandem.workers.models.base import Batch

LEFT_BYTES = 96 * 2**20  # the logits of 200 streams take more
TAKEN_BYTES = (2**30, 2**26, 2**22)  # the pieces in which the rest is taken


class Hungry(LogitsProcessor):
    """Asks for more memory than any GPU has: always, or at its first call."""

    class Params(BaseModel):
        once: bool = False

    pure, calls = True, 0

    def __call__(self, tokens: Tokens, logits: Tensor) -> Tensor:
        self.calls += 1
        if self.calls == 1 or not self.params.once:
            if logits.is_cpu:
                raise torch.OutOfMemoryError("raised by hand")
            logits.new_empty(2**39)
        return logits


def drafting_engine(bench: Bench) -> SpeculativeEngine:
    plan = bench.plan
    return bench.engine(bench.model(plan.target), bench.model(plan.draft), {"hungry": Hungry})


def limits(engine: SpeculativeEngine) -> tuple[int, int]:
    return engine.scheduler.step_tokens, engine.scheduler.max_sequences


def request(bench: Bench, tokens: int) -> dict[str, object]:
    prompt = new_prompt(bench.plan.target.vocab_size, bench.plan.prompt_tokens)
    return bench.plan.penalized | {"prompt_token_ids": prompt, "max_tokens": tokens, "ignore_eos": True}


def one_failure(bench: Bench) -> Iterator[Result]:
    engine, seen = bench.shared(drafting_engine), []
    fields = request(bench, 2) | {"processors": [{"name": "hungry", "params_json": '{"once": true}'}]}
    [answer] = complete(engine, [fields], lambda: seen.append(engine.scheduler.max_sequences))
    holds = len(answer.tokens) == 2 and min(seen) == engine.capacity.max_sequences
    detail = str(answer.error or f"max_sequences was never below {min(seen)}")
    yield check("one failure of a lone request costs neither it nor capacity", holds, detail)


def request_that_never_fits(bench: Bench) -> Iterator[Result]:
    engine = bench.shared(drafting_engine)
    hungry, beside = complete(engine, [request(bench, 2) | {"processors": [{"name": "hungry"}]}, request(bench, 2)])
    is_whole = limits(engine) == (engine.capacity.step_tokens, engine.capacity.max_sequences)
    holds = isinstance(hungry.error, InvalidRequest) and len(beside.tokens) == 2 and is_whole
    yield check("a request that never fits is refused for good, alone", holds, repr(hungry.error))


def shortage(bench: Bench) -> Iterator[Result]:
    """As when another process takes the GPU's free memory, and later gives it back."""
    engine, plan, seen = bench.shared(drafting_engine), bench.plan, []
    whole, tokens = limits(engine), plan.answer_tokens // 2

    def requests() -> list[dict[str, object]]:
        return [request(bench, tokens) | {"draft_tokens": index % 2 * plan.k} for index in range(plan.crowd)]

    succeed(engine, requests())  # the driver loads a kernel when it first runs, and needs memory for that
    with (_free_memory_taken if bench.on_gpu else _batches_refused)(engine) as failures:
        answers = complete(engine, requests(), lambda: seen.append(limits(engine)))
        count = failures()
    finished, lowest = sum(len(answer.tokens) == tokens for answer in answers), tuple(map(min, zip(*seen, strict=True)))
    detail = f"{finished} of {plan.crowd} requests finished through {count} failed allocations"
    detail += "".join({f"; {answer.error!r}" for answer in answers if answer.error})
    yield check("a shortage fails no request", count and finished == plan.crowd, detail)

    seen.clear()
    while limits(engine) != whole and len(seen) < RECOVERY_STEPS + 16 * GROWTH_STEPS:
        seen += succeed(engine, [request(bench, 4) | {"draft_tokens": 0}])[0].tokens
    detail = f"the limits of a step fell from {whole} to {lowest}, and are {limits(engine)} after {len(seen)} steps"
    yield check("capacity comes back after a shortage", lowest != whole == limits(engine), detail)


@contextmanager
def _free_memory_taken(engine: SpeculativeEngine) -> Iterator[Callable[[], int]]:
    """It gives a count of the allocations that have failed since."""
    device, taken = engine.target.device, []
    torch.cuda.empty_cache()  # the steps' own memory too
    for size in TAKEN_BYTES:
        with suppress(torch.OutOfMemoryError):
            while torch.cuda.mem_get_info(device)[0] >= LEFT_BYTES + size:
                taken.append(torch.empty(size, dtype=torch.uint8, device=device))
    before = torch.cuda.memory_stats(device)["num_ooms"]
    yield lambda: torch.cuda.memory_stats(device)["num_ooms"] - before
    taken.clear()
    torch.cuda.empty_cache()


@contextmanager
def _batches_refused(engine: SpeculativeEngine) -> Iterator[Callable[[], int]]:
    forward, refused = engine.target.forward, []

    def one_at_a_time(batch: Batch) -> Tensor:
        if len(batch.block_tables) > 1:
            refused.append(batch)
            raise torch.OutOfMemoryError("raised by hand")
        return forward(batch)

    with mock.patch.object(engine.target, "forward", one_at_a_time):
        yield lambda: len(refused)


CHECKS = (one_failure, request_that_never_fits, shortage)
