"""A step's time outside the models, as the batch grows and as the answers grow.

    python -m benchmarks.overhead

The models are stand-ins of the default vocabulary's width, and their own time is taken off.
"""

import time
from dataclasses import replace
from statistics import median

import torch

from tandem.workers.config import DEFAULT_MODEL, EngineConfig
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.frontend.preprocessor import Preprocessor
from tandem.workers.models.base import Batch
from tandem.workers.protocol import Progress
from tandem.workers.request import Request

BATCHES = (8, 16, 32, 64, 128, 256)
KINDS = {
    "greedy": {"temperature": 0, "draft_tokens": 0},
    "top-p, penalty": {"temperature": 0.7, "top_p": 0.9, "frequency_penalty": 0.5, "draft_tokens": 0},
    "the same, 2 proposals": {"temperature": 0.7, "top_p": 0.9, "frequency_penalty": 0.5, "draft_tokens": 2},
}
HISTORIES, HISTORY_BATCH = (100, 1000, 7900), 64
PLAIN = KINDS["greedy"]
READERS = {
    "no processor": PLAIN,
    "penalties, bad words": PLAIN | {"repetition_penalty": 1.1, "frequency_penalty": 0.5, "bad_words": ["red fox"]},
    "dry": PLAIN | {"processors": [{"name": "dry"}]},
}


class StandIn:
    device, block_bytes, max_context = torch.device("cpu"), 1, 8192
    recurrent_state = None
    expert_share = 1.0

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size, self.seconds = vocab_size, 0.0
        self._rows = 4 * torch.randn(64, vocab_size, generator=torch.Generator().manual_seed(0))

    def allocate(self, blocks: int) -> None:
        pass

    def forward(self, batch: Batch) -> torch.Tensor:
        start = time.perf_counter()
        logits = self._rows[torch.from_numpy(batch.positions[batch.logit_rows] % 64).long()]
        self.seconds += time.perf_counter() - start
        return logits


def step_seconds(
    preprocessor: Preprocessor, config: EngineConfig, sequences: int, fields: dict, history: int = 0
) -> float:
    model, engine, times = StandIn(preprocessor.model_info.vocab_size), SpeculativeEngine(), []
    engine.assemble(config, preprocessor, model, model)
    for index in range(sequences):
        job = preprocessor.prepare(Request.parse({"prompt_token_ids": [index] * 200, "ignore_eos": True, **fields}))
        output = torch.randint(100, 600, (history,), generator=torch.Generator().manual_seed(index)).tolist()
        engine.add(replace(job, progress=(Progress(tuple(output)),)) if history else job)
    while sum(sequence.uncomputed == 1 for sequence in engine.scheduler.running) < sequences:
        engine.step()
    for _ in range(9):
        start, model.seconds = time.perf_counter(), 0.0
        engine.step()
        times.append(time.perf_counter() - start - model.seconds)
    return median(times[2:])


def main() -> None:
    torch.set_num_threads(1)
    config = EngineConfig(model=DEFAULT_MODEL, max_context=StandIn.max_context, step_tokens=2**16)
    preprocessor = Preprocessor.load(config)
    print(f"{'microseconds a sequence, at':28}", *(f"{size:6}" for size in BATCHES))
    for kind, fields in KINDS.items():
        print(
            f"{kind:28}",
            *(f"{1e6 * step_seconds(preprocessor, config, n, fields) / n:6.0f}" for n in BATCHES),
            flush=True,
        )
    print(f"\n{'the same, after output tokens':28}", *(f"{length:5}" for length in HISTORIES))
    for kind, fields in READERS.items():
        seconds = [step_seconds(preprocessor, config, HISTORY_BATCH, fields, length) for length in HISTORIES]
        print(f"{kind:28}", *(f"{1e6 * each / HISTORY_BATCH:6.0f}" for each in seconds), flush=True)


if __name__ == "__main__":
    main()
