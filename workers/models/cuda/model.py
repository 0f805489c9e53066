"""An architecture on a GPU, replayed from CUDA graphs."""

import torch
from torch import Tensor

from tandem.workers.models.base import Batch
from tandem.workers.models.cuda.graphs import Graphs
from tandem.workers.models.cuda.kv_cache import KVCache
from tandem.workers.models.cuda.ops import CudaOps
from tandem.workers.models.ops import Architecture
from tandem.workers.models.support import check_batch


class CudaModel:
    recurrent_state = None

    def __init__(self, architecture: Architecture, max_context: int, device: torch.device, dtype: torch.dtype) -> None:
        self.architecture = architecture
        self.vocab_size, self.max_context, self.device = architecture.vocab_size, max_context, device
        self.kv_cache = KVCache(architecture.attention_layers, device, dtype)
        self.block_bytes, self.expert_share = self.kv_cache.block_bytes, architecture.expert_share
        self._graphs: Graphs | None = None

    def allocate(self, blocks: int) -> None:
        self._graphs, architecture, cache = None, self.architecture, self.kv_cache
        cache.allocate(blocks)
        self._graphs = Graphs(lambda layout: architecture.forward(CudaOps(cache, layout)), cache, self.max_context)

    def forward(self, batch: Batch) -> Tensor:
        check_batch(batch, self.vocab_size, self.max_context, self.kv_cache.blocks)
        assert self._graphs
        hidden, layout = self._graphs(batch)
        # The head stays outside the graphs: it takes only the wanted rows, and the caller keeps its result.
        wanted = hidden.index_select(0, layout.logit_rows[: len(batch.logit_rows)])
        return self.architecture.compute_logits(CudaOps(self.kv_cache, layout), wanted).float()
