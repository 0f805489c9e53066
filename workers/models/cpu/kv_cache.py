"""The float32 keys and values of one model, and the steps that write and read them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tandem.workers.models.base import Batch
from tandem.workers.models.cpu.jit.memory import zeros
from tandem.workers.models.cpu.jit.program import Argument, Program
from tandem.workers.models.cpu.kernels.attention import SCORES_PER_BLOCK, TILE_QUERIES, attend, page_floats, remember

NO_WINDOW = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Attention:
    """What one layer's attention computes. A row of its input is all queries, then all keys, then all values."""

    scale: float
    window: int | None = None  # tokens that a query sees, itself included
    cap: float | None = None  # scores become cap * tanh(score / cap)
    sinks: NDArray[np.float32] | None = None  # [heads]: a score that takes weight and has no value


class Pool:
    """[block, layer, key-value head, page]. A block is one run of memory, which costs nothing until it is written."""

    def __init__(self, layers: int, heads: int, kv_heads: int, head_size: int, threads: int) -> None:
        self.heads, self.kv_heads, self.head_size, self._threads = heads, kv_heads, head_size, threads
        # An odd count of pages keeps one head's blocks from falling on the same sets of the cache.
        self._block_floats = (layers * kv_heads | 1) * page_floats(head_size)
        self.block_bytes = 4 * self._block_floats
        self._scratch: NDArray[np.float32] = np.empty(0, np.float32)
        self.allocate(0)

    def allocate(self, blocks: int) -> None:
        self.blocks = blocks
        self.data = zeros(blocks * self._block_floats, np.float32)
        self._address = self.data.ctypes.data

    def add_attention(
        self, program: Program, layer: int, attention: Attention, *, qkv: str, width: int, out: str, out_width: int
    ) -> None:
        shared: dict[str, Argument] = {name: name for name in ("positions", "starts", "tables", "table_width", "pool")}
        shared |= {"qkv": qkv, "width": width, "heads": self.heads, "kv_heads": self.kv_heads}
        shared |= {"block_floats": self._block_floats, "first_page": layer * self.kv_heads}
        program.add(remember, self.head_size, units="span_heads", **shared)
        program.add(
            attend,
            self.head_size,
            units="span_head_splits",
            splits="splits",
            scratch="scratch",
            scale=float(attention.scale),
            window=min(attention.window or NO_WINDOW, NO_WINDOW),
            cap=float(attention.cap or 0),
            sinks=attention.sinks,
            out=out,
            out_width=out_width,
            **shared,
        )

    def blanks(self, batch: Batch) -> dict[str, int]:
        """What the attention steps need to know of a batch that `check_batch` has passed."""
        spans, table_width = batch.block_tables.shape
        if len(self._scratch) < (needed := self._threads * table_width * SCORES_PER_BLOCK):
            self._scratch = zeros(2 * needed, np.float32)
            self._scratch_address = self._scratch.ctypes.data
        span_heads = spans * self.kv_heads
        most_tiles = -(-(len(batch.positions) - spans + 1) * (self.heads // self.kv_heads) // TILE_QUERIES)
        splits = min(most_tiles, -(-8 * self._threads // self.kv_heads))
        return {
            "positions": batch.positions.ctypes.data,
            "starts": batch.starts.ctypes.data,
            "tables": batch.block_tables.ctypes.data,
            "table_width": table_width,
            "pool": self._address,
            "scratch": self._scratch_address,
            "span_heads": span_heads,
            "splits": splits,
            "span_head_splits": span_heads * splits,
        }
