"""The keys and values of every layer, and attention over them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.workers.models.base import BLOCK_SIZE, Batch
from tandem.workers.models.cuda.attention import LARGEST_HEAD, Heads, attend
from tandem.workers.models.cuda.layout import Frame, Layout

INTERPRETED_SPARE = 3


class Pool:
    def __init__(self, layers: Sequence[Heads], device: torch.device, dtype: torch.dtype) -> None:
        if (size := max(heads.size for heads in layers)) > LARGEST_HEAD:
            raise ValueError(f"its heads have size {size}, and the GPU's attention takes at most {LARGEST_HEAD}")
        self.layers, self.device, self.dtype = layers, device, dtype
        self.block_bytes = sum(2 * BLOCK_SIZE * heads.kv_count * heads.size * dtype.itemsize for heads in layers)
        self.blocks = 0
        self.keys: list[Tensor] = []  # per layer: [slots, kv_heads, size]
        self.values: list[Tensor] = []
        self.spare = INTERPRETED_SPARE
        if device.type == "cuda":  # enough items that a lone sequence gives each multiprocessor two programs
            processors = torch.cuda.get_device_properties(device).multi_processor_count
            self.spare = max(16, 2 * processors // max(4, layers[0].kv_count))

    def allocate(self, blocks: int) -> None:
        """The pool is not cleared: attention loads no slot that its sequence has not written."""
        self.keys, self.values, self.blocks = [], [], 0
        torch.cuda.empty_cache()  # else the pool would be cut from cached pieces, and pin what is left of them
        for heads in self.layers:
            shape = (blocks * BLOCK_SIZE, heads.kv_count, heads.size)
            self.keys.append(torch.empty(shape, dtype=self.dtype, device=self.device))
            self.values.append(torch.empty(shape, dtype=self.dtype, device=self.device))
        self.blocks = blocks

    def lay_out(self, batch: Batch) -> Layout:
        """The batch on the device, without padding."""
        frame = Frame.around(batch, self.spare)
        return frame.view(torch.from_numpy(frame.fill(batch)).to(self.device, non_blocking=True))

    def attend(self, layer: int, queries: Tensor, layout: Layout) -> Tensor:
        return attend(queries, self.keys[layer], self.values[layer], layout, self.layers[layer], self.spare)
