"""An architecture on a GPU, replayed from CUDA graphs."""

from collections.abc import Callable

import torch
from torch import Tensor

from tandem.workers.models.base import Batch, ModelOutput
from tandem.workers.models.cuda.graphs import Graphs
from tandem.workers.models.cuda.kv_cache import KVCache
from tandem.workers.models.cuda.layout import Layout
from tandem.workers.models.cuda.ops import CudaOps
from tandem.workers.models.cuda.weights.kernels import TILES
from tandem.workers.models.cuda.weights.linear import WIDENED_ROWS
from tandem.workers.models.ops import Architecture
from tandem.workers.models.support import check_batch


class CudaModel:
    recurrent_state = None

    def __init__(
        self,
        architecture: Architecture,
        max_context: int,
        device: torch.device,
        dtype: torch.dtype,
        *,
        deterministic: bool = False,
    ) -> None:
        """For equal bits, the architecture's loader must have been `deterministic` too."""
        self.architecture, self.part = architecture, architecture.part
        self.vocab_size, self.max_context, self.device = architecture.vocab_size, max_context, device
        self.kv_cache = KVCache(architecture.attention_layers, device, dtype, deterministic=deterministic)
        self.block_bytes, self.expert_share = self.kv_cache.block_bytes, architecture.expert_share
        self._graphs: Graphs | None = None

    def allocate(self, blocks: int) -> None:
        self._graphs, architecture, cache = None, self.architecture, self.kv_cache
        cache.allocate(blocks)

        def run(layout: Layout, given: Callable[[int], Tensor]) -> list[Tensor]:
            """The last hidden states if there is a head, and then those that were kept."""
            last = architecture.forward(ops := CudaOps(cache, layout, given))
            return [last, *ops.kept] if architecture.has_head else ops.kept

        self._graphs = Graphs(run, cache, self.max_context)
        if architecture.has_head and self._graphs.recorded:
            self._compile_head(self._graphs.recorded[-1].results[0], self._graphs.layouts[-1])

    def release(self) -> None:
        """Free the KV cache and the graphs."""
        self._graphs = None
        self.kv_cache.allocate(0)

    def forward(self, batch: Batch) -> Tensor:
        return self.run(batch).logits

    def run(self, batch: Batch, hidden: Tensor | None = None) -> ModelOutput:
        """It queues the pass, and does not wait. Hidden states have the model's type, so a stage rounds nothing."""
        check_batch(batch, self.vocab_size, self.max_context, self.kv_cache.blocks)
        assert self._graphs
        kept, layout = self._graphs(batch, hidden)
        if self.architecture.has_head:
            # The head stays outside the graphs: it takes only the wanted rows, and the caller keeps its result.
            last, *kept = kept
            logits = self._logits(last.index_select(0, layout.logit_rows[: len(batch.logit_rows)]), layout)
        else:
            logits = torch.empty((0, self.vocab_size), device=self.device)
        return ModelOutput(logits, torch.stack([each[: len(batch.token_ids)] for each in kept], 1) if kept else None)

    def _compile_head(self, hidden: Tensor, layout: Layout) -> None:
        """No graph holds the head, so no capture has compiled its kernels."""
        for rows in (*(tile.rows for tile in TILES), WIDENED_ROWS):
            self._logits(hidden[:rows], layout)

    def _logits(self, hidden: Tensor, layout: Layout) -> Tensor:
        return self.architecture.compute_logits(CudaOps(self.kv_cache, layout, lambda _: hidden, torch.float32), hidden)
