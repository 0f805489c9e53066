"""The GPU's part in running a model through its own class in transformers.

There are no graphs here: such code may read a tensor on the host at any point, which a capture forbids.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from tandem.workers.models.base import Batch
from tandem.workers.models.cuda.attention import Heads
from tandem.workers.models.cuda.kv_cache import Pool
from tandem.workers.models.transformers_model import Attend, Layer


class GpuBackend:
    tolerance = 0.3  # rounding to 16 bits moves logits by hundredths of their spread, and a lost past by about 1

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self._dtype = device, dtype
        self.block_bytes = 0

    def plan(self, layers: Sequence[Layer]) -> None:
        self._pool = Pool([_heads(layer) for layer in layers], self.device, self._dtype)
        self.block_bytes = self._pool.block_bytes

    def allocate(self, blocks: int) -> None:
        self._pool.allocate(blocks)

    def arithmetic(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def attention(self, batch: Batch) -> Attend:
        pool, layout = self._pool, self._pool.lay_out(batch)
        slots = layout.slots.long()

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            pool.keys[layer].index_copy_(0, slots, key.to(pool.dtype))
            pool.values[layer].index_copy_(0, slots, value.to(pool.dtype))
            mixed = pool.attend(layer, query.to(pool.dtype).flatten(1).contiguous(), layout)
            return mixed.view(query.shape).to(query.dtype)

        return attend


def _heads(layer: Layer) -> Heads:
    sinks = None if layer.sinks is None else layer.sinks.float().contiguous()
    return Heads(layer.heads, layer.kv_heads, layer.head_size, layer.scale, layer.window, layer.cap, sinks)
