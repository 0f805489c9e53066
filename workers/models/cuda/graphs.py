"""A forward pass as CUDA graphs, one for each padded number of rows.

A graph replays fixed launches on fixed addresses. So every graph reads its batch from one static array, and the pass
must not depend on any Python value of the batch. Any mix of spans fits the graph of its number of rows: a draft's
step, a verification and a short prompt alike.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from tandem.workers.models.base import BLOCK_SIZE, Batch
from tandem.workers.models.cuda.kv_cache import KVCache
from tandem.workers.models.cuda.layout import NO_SLOT, Layout, PaddedShape

# Beyond the last, a pass is bound by arithmetic, and launches keep ahead of it.
SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)

Pass = Callable[[Layout], Tensor]


class Graphs:
    """They hold the KV cache's addresses, so a new cache needs new graphs. Off a GPU, the same padding runs eagerly."""

    def __init__(self, run: Pass, kv_cache: KVCache, max_context: int) -> None:
        self._run, self._kv_cache = run, kv_cache
        self._shapes = [PaddedShape(rows, rows, kv_cache.extra_items) for rows in SIZES]
        tables = SIZES[-1] * -(-max_context // BLOCK_SIZE)
        self._array = torch.zeros(self._shapes[-1].bounds[-1] + tables, dtype=torch.int32, device=kv_cache.device)
        self._layouts = [shape.view(self._array) for shape in self._shapes]
        self._recorded = self._record() if kv_cache.device.type == "cuda" else []

    def __call__(self, batch: Batch) -> tuple[Tensor, Layout]:
        """The pass's result, padding included. Both values hold only until the next call."""
        index = bisect_left(SIZES, len(batch.token_ids))
        if index == len(SIZES):
            layout = self._kv_cache.layout_of(batch)
            return self._run(layout), layout
        # The source is pageable, so CUDA has taken its bytes by the time that the copy returns.
        array, layout = torch.from_numpy(self._shapes[index].fill(batch)), self._layouts[index]
        self._array[: len(array)].copy_(array, non_blocking=True)
        if not self._recorded:
            return self._run(layout), layout
        graph, result = self._recorded[index]
        graph.replay()
        return result, layout

    def _record(self) -> list[tuple[torch.cuda.CUDAGraph, Tensor]]:
        """Largest first, so that the others find room in its memory. They share it, since one runs at a time."""
        gc.collect()  # freeing an old graph during a capture would invalidate the capture
        device, recorded = self._kv_cache.device, []
        stream, memory = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream(device))
        for layout in reversed(self._layouts):
            with torch.cuda.stream(stream):
                self._array.zero_()
                layout.slots.fill_(NO_SLOT)
                # Compiling, loading a kernel and making cuBLAS's workspace for this stream must precede the capture.
                self._run(layout)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"):
                result = self._run(layout)
            recorded.append((graph, result))
        torch.cuda.synchronize(device)
        return recorded[::-1]
