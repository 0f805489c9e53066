"""What a request's processors cost: python -m benchmarks.grammar_cost

Compile times are with an empty cache. Masks are timed along a typical answer: first from a freshly compiled grammar,
of whose states llguidance has seen only the start, and then as a later request with that grammar finds them.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.config import DEFAULT_DRAFT
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.builder import ChainBuilder
from tandem.workers.processors.chain import process
from tandem.workers.processors.grammar import compiler, jump_forward
from tandem.workers.processors.grammar.guided import Guided
from tandem.workers.processors.registry import Registry
from tandem.workers.request import Request

ROUNDS = 20
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0},
        "skills": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "skills"],
    "additionalProperties": False,
}
CONSTRAINTS: dict[str, tuple[dict[str, Any], str]] = {
    "phone": ({"regex": r"\(\d{3}\) \d{3}-\d{4}"}, "(555) 010-4477"),
    "date": ({"regex": r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"}, "1815-12-10"),
    "e-mail": ({"regex": r"[\w.+-]+@[a-z\d-]+(\.[a-z\d-]+)+"}, "first.last@mail.example.org"),
    "schema": (
        {"json_schema": json.dumps(PERSON)},
        json.dumps({"name": "Ada Lovelace", "age": 36, "skills": ["mathematics", "writing about engines"]}),
    ),
}


def _clear_caches() -> None:
    for cached in (compiler.slot_of, jump_forward._stable_tokens):
        cached.cache_clear()


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def constraint_cost(builder: ChainBuilder, fields: dict[str, Any], answer: str) -> list[float]:
    """Median seconds of: a compile, the check, a first mask, a cached one, one with its use on a row, a fork."""
    request = Request(prompt_token_ids=(0,), **fields)
    ids = tuple(builder.model_info.tokenizer.encode(answer, add_special_tokens=False))
    histories = [Tokens((0,), ids[:position]) for position in range(len(ids) + 1)]
    compiles, checks, masks, cached_masks, rows, forks = [], [], [], [], [], []
    for _ in range(ROUNDS):
        _clear_caches()
        checks.append(timed(partial(builder.check, request)))
        compiles.append(timed(partial(builder.build, request, grammar=builder.check(request))))
        for times in (masks, cached_masks):
            guided = builder.build(request).entries[0].processor
            assert isinstance(guided, Guided)
            times += [timed(partial(guided.mask, tokens)) for tokens in histories]
        chain = builder.build(request)
        for tokens in histories:
            rows.append(timed(partial(process, [chain], [tokens], torch.zeros(1, builder.model_info.vocab_size))))
            forks.append(timed(chain.fork))
    return [statistics.median(times) for times in (compiles, checks, masks, cached_masks, rows, forks)]


def penalty_cost(builder: ChainBuilder, rows: int, length: int) -> float:
    """Median seconds of one call of the frequency penalty."""
    chains = [builder.build(Request(prompt_token_ids=(0,), frequency_penalty=0.5)) for _ in range(rows)]
    tokens = [Tokens((0,), tuple(torch.randint(2000, (length,)).tolist())) for _ in range(rows)]
    logits = torch.zeros(rows, builder.model_info.vocab_size)
    return statistics.median(timed(partial(process, chains, tokens, logits)) for _ in range(10 * ROUNDS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_DRAFT, help="whose tokenizer to use")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    builder = ChainBuilder(ModelInfo.load(parser.parse_args().model), Registry())
    builder.check(Request(prompt_token_ids=(0,), regex="a"))
    print(f"once per process: {timed(builder.warm) * 1e3:.0f} ms\n")
    print("| constraint | compile | gateway's check | first mask | later mask | applied to a row | fork |")
    print("| --- " * 7 + "|")
    for name, (fields, answer) in CONSTRAINTS.items():
        build, check, *per_token = constraint_cost(builder, fields, answer)
        cells = [name, f"{build * 1e3:.1f} ms", f"{check * 1e3:.0f} ms", *(f"{t * 1e6:.0f} µs" for t in per_token)]
        print(f"| {' | '.join(cells)} |")
    print()
    for rows in (1, 16, 256):
        print(f"frequency penalty, {rows} rows of 256 tokens: {penalty_cost(builder, rows, 256) * 1e6:.0f} µs a call")


if __name__ == "__main__":
    main()
