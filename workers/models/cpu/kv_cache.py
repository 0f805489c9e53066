"""The paged KV cache on a CPU, and the kernel calls that write and read it."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tandem.workers.models.base import Batch
from tandem.workers.models.cpu.jit.memory import zeros
from tandem.workers.models.cpu.jit.program import Argument, Program
from tandem.workers.models.cpu.kernels.attention import SCORES_PER_BLOCK, TILE_QUERIES, attend, page_size, store_kv
from tandem.workers.models.cpu.kernels.vector_math import FloatType
from tandem.workers.models.ops import AttentionLayer

NO_WINDOW = 2**31 - 1


class KVCache:
    """[block, layer, key-value head, page]. A block is contiguous, and takes no memory until it is written."""

    def __init__(self, layers: Sequence[AttentionLayer], threads: int, kind: FloatType) -> None:
        self.layers, self._threads, self.kind = layers, threads, kind
        self._shapes = {(layer.heads, layer.kv_heads) for layer in layers}
        *self._offsets, size = accumulate((layer.kv_heads * page_size(layer.head_size) for layer in layers), initial=0)
        # An odd count of pages keeps one head's blocks from falling on the same sets of the CPU's cache.
        self._block_size = size + page_size(layers[0].head_size) * (1 - sum(layer.kv_heads for layer in layers) % 2)
        self.block_bytes = kind.size * self._block_size
        self._scratch: NDArray[np.float32] = np.empty(0, np.float32)
        self.allocate(0)

    def allocate(self, blocks: int) -> None:
        self.blocks = blocks
        self.data = zeros(blocks * self._block_size, self.kind.value)
        self._address = self.data.ctypes.data

    def share(self, other: "KVCache") -> None:
        """Read and write the blocks of a cache of the same layers, in place of its own."""
        assert (other.block_bytes, other.kind) == (self.block_bytes, self.kind)
        self.blocks, self.data, self._address = other.blocks, other.data, other._address

    def add_attention(self, program: Program, index: int, *, qkv: str, width: int, out: str, out_width: int) -> None:
        """A row of `qkv` is all queries, then all keys, then all values."""
        layer = self.layers[index]
        shape = f"{layer.heads}/{layer.kv_heads}"
        shared: dict[str, Argument] = {name: name for name in ("positions", "starts", "tables", "table_width", "cache")}
        shared |= {"qkv": qkv, "width": width, "heads": layer.heads, "kv_heads": layer.kv_heads}
        shared |= {"block_size": self._block_size, "layer_offset": self._offsets[index]}
        program.add(store_kv, layer.head_size, self.kind, units=f"span heads {shape}", **shared)
        program.add(
            attend,
            layer.head_size,
            self.kind,
            units=f"span head splits {shape}",
            splits=f"splits {shape}",
            scratch="scratch",
            scale=float(layer.scale),
            window=min(layer.window or NO_WINDOW, NO_WINDOW),
            first_position=layer.first_position,
            soft_cap=float(layer.soft_cap or 0),
            sinks=None if layer.sinks is None else layer.sinks.numpy(),
            out=out,
            out_width=out_width,
            **shared,
        )

    def parameters(self, batch: Batch) -> dict[str, int]:
        """What those calls need to know of a batch that `check_batch` has passed."""
        spans, table_width = batch.block_tables.shape
        if len(self._scratch) < (needed := self._threads * table_width * SCORES_PER_BLOCK):
            self._scratch = zeros(2 * needed, np.float32)
            self._scratch_address = self._scratch.ctypes.data
        parameters = {
            "positions": batch.positions.ctypes.data,
            "starts": batch.starts.ctypes.data,
            "tables": batch.block_tables.ctypes.data,
            "table_width": table_width,
            "cache": self._address,
            "scratch": self._scratch_address,
        }
        for heads, kv_heads in self._shapes:
            most_tiles = -(-(len(batch.positions) - spans + 1) * (heads // kv_heads) // TILE_QUERIES)
            parameters[f"splits {heads}/{kv_heads}"] = splits = min(most_tiles, -(-8 * self._threads // kv_heads))
            parameters[f"span heads {heads}/{kv_heads}"] = spans * kv_heads
            parameters[f"span head splits {heads}/{kv_heads}"] = spans * kv_heads * splits
        return parameters
