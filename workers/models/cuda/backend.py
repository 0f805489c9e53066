"""The GPU's part in running a model through its own class in transformers.

There are no graphs here: such code may read a tensor on the host at any point, which a capture forbids.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tandem.workers.models.base import Batch
from tandem.workers.models.cuda.kv_cache import KVCache
from tandem.workers.models.cuda.packed_module import PackedWeights
from tandem.workers.models.cuda.recurrence import scan
from tandem.workers.models.cuda.weights.loader import CudaLoader
from tandem.workers.models.ops import AttentionLayer
from tandem.workers.models.recurrent.state import RecurrentLayer, Scan
from tandem.workers.models.transformers_attention import Attend


class CudaBackend:
    tolerance = 0.3  # rounding to 16 bits moves logits by hundredths of their deviation, and a lost context by about 1

    def __init__(self, module: torch.nn.Module, loader: CudaLoader) -> None:
        """This moves the module to the loader's device."""
        self.device, self._dtype = loader.device, loader.dtype
        self._packed = PackedWeights(module, loader)

    def make_kv_cache(self, layers: Sequence[AttentionLayer]) -> KVCache:
        self._kv_cache = KVCache(layers, self.device, self._dtype)
        return self._kv_cache

    def torch_mode(self) -> AbstractContextManager[Any]:
        return self._packed if self._packed.layers else nullcontext()

    def attention(self, batch: Batch) -> Attend:
        cache, layout = self._kv_cache, self._kv_cache.layout_of(batch)
        slots = layout.slots.long()

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            cache.keys[layer].index_copy_(0, slots, key.to(cache.dtype))
            cache.values[layer].index_copy_(0, slots, value.to(cache.dtype))
            out = cache.attend(layer, query.to(cache.dtype).flatten(1).contiguous(), layout)
            return out.view(query.shape).to(query.dtype)

        return attend

    def scan(self, layer: RecurrentLayer) -> Scan:
        return partial(scan, layer)
