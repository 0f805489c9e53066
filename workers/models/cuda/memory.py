"""How much of the GPU is left for the KV cache, found by running the largest step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tandem.workers.errors import StartupError
from tandem.workers.models.base import BLOCK_SIZE, Batch, Model, Span

CONTEXT_BYTES = 2**30  # an allowance for what a process holds outside torch: CUDA's context, kernels and graphs


@contextmanager
def needing_memory(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise StartupError(f"too little GPU memory for {what}: {advice}") from None


def spare_bytes(device: torch.device, share: float) -> int:
    """What this worker may still take. Its share is of the whole GPU, whatever other workers have taken so far."""
    free, total = torch.cuda.mem_get_info(device)
    return max(0, min(free, int(total * share) - torch.cuda.memory_reserved(device) - CONTEXT_BYTES))


def profile_run(model: Model, rows: int, wanted: int) -> Tensor:
    """Run a pass of this size in the cache's first block. torch's cache keeps what it took, so that counts as used."""
    spans = []
    for first in range(0, rows, model.max_context):
        count = min(model.max_context, rows - first)
        spans.append(Span([0] * count, 0, [0] * -(-count // BLOCK_SIZE), max(0, min(count, wanted - first))))
    return model.forward(Batch.pack(spans))
