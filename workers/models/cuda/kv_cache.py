"""The paged KV cache on a GPU, and attention over it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.workers.models.base import BLOCK_SIZE, Batch
from tandem.workers.models.cuda.attention import LARGEST_HEAD, attend
from tandem.workers.models.cuda.layout import Layout, PaddedShape
from tandem.workers.models.ops import AttentionLayer

INTERPRETED_EXTRA_ITEMS = 3


class KVCache:
    def __init__(self, layers: Sequence[AttentionLayer], device: torch.device, dtype: torch.dtype) -> None:
        if (size := max(layer.head_size for layer in layers)) > LARGEST_HEAD:
            raise ValueError(f"its heads have size {size}, and the GPU's attention takes at most {LARGEST_HEAD}")
        self.layers, self.device, self.dtype = layers, device, dtype
        self.block_bytes = sum(2 * BLOCK_SIZE * layer.kv_heads * layer.head_size * dtype.itemsize for layer in layers)
        self.blocks = 0
        self.keys: list[Tensor] = []  # per layer: [slots, kv_heads, size]
        self.values: list[Tensor] = []
        self.extra_items = INTERPRETED_EXTRA_ITEMS
        if device.type == "cuda":  # enough items that a lone sequence gives each multiprocessor two programs
            processors = torch.cuda.get_device_properties(device).multi_processor_count
            self.extra_items = max(16, 2 * processors // max(4, layers[0].kv_heads))

    def allocate(self, blocks: int) -> None:
        """The cache is not cleared: attention loads no slot that its sequence has not written."""
        self.keys, self.values, self.blocks = [], [], 0
        torch.cuda.empty_cache()  # else it would be cut from torch's cached segments, and pin the rest of them
        for layer in self.layers:
            shape = (blocks * BLOCK_SIZE, layer.kv_heads, layer.head_size)
            self.keys.append(torch.empty(shape, dtype=self.dtype, device=self.device))
            self.values.append(torch.empty(shape, dtype=self.dtype, device=self.device))
        self.blocks = blocks

    def layout_of(self, batch: Batch) -> Layout:
        """The batch on the device, without padding."""
        padded = PaddedShape.of(batch, self.extra_items)
        return padded.view(torch.from_numpy(padded.fill(batch)).to(self.device, non_blocking=True))

    def attend(self, layer: int, queries: Tensor, layout: Layout) -> Tensor:
        return attend(queries, self.keys[layer], self.values[layer], layout, self.layers[layer], self.extra_items)
