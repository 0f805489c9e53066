"""A forward pass as CUDA graphs, one for each padded number of rows.

A graph replays fixed launches on fixed addresses. So every graph reads its batch from one static array, and the pass
must not depend on any Python value of the batch. Any mix of spans fits the graph of its number of rows: a draft's
step, a verification and a short prompt alike.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.workers.models.base import BLOCK_SIZE, Batch
from tandem.workers.models.cuda.kv_cache import KVCache
from tandem.workers.models.cuda.layout import NO_SLOT, Layout, PaddedShape
from tandem.workers.models.support import with_pending
from tandem.workers.transfer import pinned

# The last holds 256 sequences with three draft tokens each. Beyond it, launches keep ahead of the arithmetic.
SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, *range(320, 1025, 64))

# It may ask for the hidden states that it was given, by their size, and change them.
Pass = Callable[[Layout, Callable[[int], Tensor]], list[Tensor]]


class Recorded(NamedTuple):
    graph: torch.cuda.CUDAGraph
    results: list[Tensor]


class Graphs:
    """They hold the KV cache's addresses, so a new cache needs new graphs. Off a GPU, the same padding runs eagerly."""

    def __init__(self, run: Pass, kv_cache: KVCache, max_context: int) -> None:
        self._run, self._kv_cache = run, kv_cache
        self._shapes = [PaddedShape(rows, rows, kv_cache.partition) for rows in SIZES]
        self._sizes, tables = SIZES, SIZES[-1] * -(-max_context // BLOCK_SIZE)
        self._array = torch.zeros(self._shapes[-1].bounds[-1] + tables, dtype=torch.int32, device=kv_cache.device)
        self._hidden: Tensor | None = None  # the static input of a pass that takes hidden states
        self.layouts = [shape.view(self._array) for shape in self._shapes]
        self.recorded = self._record() if kv_cache.device.type == "cuda" else []

    def __call__(self, batch: Batch, hidden: Tensor | None = None) -> tuple[list[Tensor], Layout]:
        """The pass's results, padding included. They and the layout hold only until the next call.

        Every copy is queued behind the passes before it, so the static inputs may be filled while those still run.
        """
        rows, cache = len(batch.token_ids), self._kv_cache
        if (index := bisect_left(self._sizes, rows)) == len(self._sizes):
            layout = cache.layout_of(batch)
        else:
            array, layout = torch.from_numpy(self._shapes[index].fill(batch)), self.layouts[index]
            self._array[: len(array)].copy_(pinned(array, cache.device), non_blocking=True)
        if batch.pending is not None:
            layout.token_ids.copy_(with_pending(layout.token_ids, batch.pending))

        def given(size: int) -> Tensor:
            if hidden is None or hidden.shape != (rows, size):
                raise ValueError(f"this part of a model needs hidden states of shape {(rows, size)}")
            is_static = index < len(self.recorded)
            place = self._static_hidden(size) if is_static else self._new_hidden(len(layout.token_ids), size)
            place[:rows].copy_(pinned(hidden, cache.device) if hidden.is_cpu else hidden, non_blocking=True)
            return place

        if index >= len(self.recorded):
            return self._run(layout, given), layout
        if self._hidden is not None:
            given(self._hidden.shape[1])
        self.recorded[index].graph.replay()
        return self.recorded[index].results, layout

    def _new_hidden(self, rows: int, size: int) -> Tensor:
        return torch.zeros((rows, size), dtype=self._kv_cache.dtype, device=self._kv_cache.device)

    def _static_hidden(self, size: int) -> Tensor:
        if self._hidden is None:
            self._hidden = self._new_hidden(self._sizes[-1], size)
        return self._hidden

    def _run_static(self, layout: Layout) -> list[Tensor]:
        return self._run(layout, lambda size: self._static_hidden(size)[: len(layout.token_ids)].clone())

    def _record(self) -> list[Recorded]:
        """Largest first, so that the others find room in its memory. They share it, since one runs at a time."""
        gc.collect()  # freeing an old graph during a capture would invalidate the capture
        device, recorded = self._kv_cache.device, []
        stream, memory = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream(device))
        for layout in reversed(self.layouts):
            with torch.cuda.stream(stream):
                self._array.zero_()
                layout.slots.fill_(NO_SLOT)
                # Compiling, loading a kernel and making cuBLAS's workspace for this stream must precede the capture.
                self._run_static(layout)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=memory, stream=stream, capture_error_mode="thread_local"):
                results = self._run_static(layout)
            recorded.append(Recorded(graph, results))
        torch.cuda.synchronize(device)
        return recorded[::-1]
