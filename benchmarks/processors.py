"""What a request's processors cost a step, and what running them on the draft gains, on the default pair.

python -m benchmarks.processors
"""

import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from benchmarks.comparison.workloads import STRUCTURED, asking
from tandem.cluster.cli.bench.prompts import load_prompts
from tandem.cluster.cli.bench.timing import Prompt
from tandem.cluster.request_builder import build_request
from tandem.workers.config import EngineConfig
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.processors.chain import Chain
from tandem.workers.protocol import Failed, Finished, Origin, Piece
from tandem.workers.sampling import sampler

PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.3}


def answer(engine: SpeculativeEngine, prompt: Prompt, after_first: Callable[[], None] = lambda: None) -> list[Piece]:
    engine.add(engine.preprocessor.prepare(build_request(prompt.input, prompt.options)))
    pieces: list[Any] = []
    while not pieces:
        pieces += engine.step()
    after_first()
    while not isinstance(pieces[-1], Finished):
        if isinstance(pieces[-1], Failed):
            raise pieces[-1].error
        pieces += engine.step()
    return pieces


def acceptance(engine: SpeculativeEngine, prompts: list[Prompt]) -> str:
    """The share of the proposals that verification reached which it accepted."""
    pieces = [piece for prompt in asking(prompts, draft_tokens=4) for piece in answer(engine, prompt)]
    origins = [origin for piece in pieces for origin in piece.origins]
    accepted, recovered = origins.count(Origin.ACCEPTED), origins.count(Origin.RECOVERED)
    return f"{accepted / (accepted + recovered):.2f} ({len(origins) / len(pieces):.2f} tokens a step)"


def penalty_share(engine: SpeculativeEngine, prompts: list[Prompt]) -> float:
    """Time in the processors, the draft's calls included, over the time of the decoding steps."""
    spent, starts, total, launch = [], [], 0.0, sampler.launch

    def clocked(*arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        faults = launch(*arguments, **options)
        spent.append(time.perf_counter() - start)
        return faults

    with patch.object(sampler, "launch", clocked):
        for prompt in asking(prompts, frequency_penalty=0.5):
            answer(engine, prompt, lambda: starts.append(time.perf_counter()))
            total += time.perf_counter() - starts[-1]
    return sum(spent) / total


def main() -> None:
    engine = SpeculativeEngine()
    engine.setup(EngineConfig())
    prompts = asking(load_prompts(None)[:4], max_tokens=64, temperature=0)
    print(f"a frequency penalty takes {penalty_share(engine, prompts[:2]):.2%} of a step", flush=True)
    engine.drafter.proposers = [each for each in engine.drafter.proposers if each.cost]  # the draft model alone
    for name, work in (("penalties", asking(prompts, **PENALTIES)), ("a JSON schema", STRUCTURED)):
        processed = acceptance(engine, work)
        with patch.object(Chain, "fork", lambda _: Chain(forked=True)):
            print(
                f"acceptance under {name}: {processed} with the draft's processing, {acceptance(engine, work)} without"
            )


if __name__ == "__main__":
    main()
