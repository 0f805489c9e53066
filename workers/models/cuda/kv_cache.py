"""The paged KV cache on a GPU, and attention over it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.workers.models.base import BLOCK_SIZE, Batch
from tandem.workers.models.cuda.attention import FEWEST_LANES, LARGEST_HEAD, attend
from tandem.workers.models.cuda.layout import Layout, PaddedShape, Partition
from tandem.workers.models.ops import AttentionLayer
from tandem.workers.transfer import upload

INTERPRETED_EXTRA_ITEMS = 3
FIXED_PARTS, FIXED_RUN = 8, 256  # for equal bits: more parts would speed up a lone stream, and slow down prompts


class KVCache:
    def __init__(
        self, layers: Sequence[AttentionLayer], device: torch.device, dtype: torch.dtype, *, deterministic: bool = False
    ) -> None:
        if (size := max(layer.head_size for layer in layers)) > LARGEST_HEAD:
            raise ValueError(f"its heads have size {size}, and the GPU's attention takes at most {LARGEST_HEAD}")
        self.layers, self.device, self.dtype = layers, device, dtype
        self.block_bytes = sum(2 * BLOCK_SIZE * layer.kv_heads * layer.head_size * dtype.itemsize for layer in layers)
        self.blocks = 0
        self.keys: list[Tensor] = []  # per layer: [slots, kv_heads, size]
        self.values: list[Tensor] = []
        self.partition = _partition(layers, device, deterministic=deterministic)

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
        padded = PaddedShape.of(batch, self.partition)
        return padded.view(upload(padded.fill(batch), self.device))

    def attend(self, layer: int, queries: Tensor, layout: Layout) -> Tensor:
        return attend(queries, self.keys[layer], self.values[layer], layout, self.layers[layer], self.partition)


def _partition(layers: Sequence[AttentionLayer], device: torch.device, *, deterministic: bool) -> Partition:
    if deterministic:  # one program takes a whole tile
        group = max(layer.heads // layer.kv_heads for layer in layers)
        return Partition(fixed_parts=FIXED_PARTS, tile=max(1, FEWEST_LANES // group), run=FIXED_RUN)
    if device.type != "cuda":
        return Partition(INTERPRETED_EXTRA_ITEMS)
    # Enough items that a lone sequence gives each multiprocessor two programs.
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    return Partition(max(16, 2 * processors // max(4, layers[0].kv_heads)))
