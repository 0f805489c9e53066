"""The ops on a GPU: matrix products and our Triton kernels, launched on one batch's layout."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.workers.models.cuda import rowwise
from tandem.workers.models.cuda.kv_cache import KVCache
from tandem.workers.models.cuda.layout import Layout
from tandem.workers.models.cuda.weights.linear import Linear
from tandem.workers.models.cuda.weights.moe import Experts
from tandem.workers.models.ops import RMSNorm


@dataclass(slots=True)
class Residual:
    """A sum that has yet to be added. The next `rms_norm` adds it into `hidden`, in the same kernel."""

    hidden: Tensor
    update: Tensor | None = None

    def total(self) -> Tensor:
        """Rounded as `rms_norm` rounds it, so that asking for it changes no later bit."""
        if self.update is not None:
            self.hidden, self.update = self.hidden + self.update, None
        return self.hidden


class CudaOps:
    def __init__(
        self, kv_cache: KVCache, layout: Layout, given: Callable[[int], Tensor], dtype: torch.dtype | None = None
    ) -> None:
        """`given` has the pass's hidden states, of that size. `dtype` is that of products, if not the model's."""
        self._kv_cache, self._layout, self._given, self._dtype = kv_cache, layout, given, dtype
        self.kept: list[Tensor] = []

    def embed(self, table: Linear, scale: float) -> Residual:
        hidden = table.look_up(self._layout.token_ids)
        return Residual(hidden if scale == 1 else hidden * scale)

    def input_hidden(self, size: int) -> Residual:
        return Residual(self._given(size))

    def keep_hidden(self, x: Residual, size: int, scale: float = 1.0) -> None:
        self.kept.append(x.total() * scale)  # a copy, since the stream changes in place

    def rms_norm(self, x: Residual, norm: RMSNorm) -> Tensor:
        update, x.update = x.update, None
        return rowwise.add_rms_norm(x.hidden, update, norm)

    def normed(self, x: Residual, norm: RMSNorm) -> Residual:
        return Residual(self.rms_norm(x, norm))

    def concat_normed(self, *parts: tuple[Residual, RMSNorm]) -> Tensor:
        return torch.cat([self.rms_norm(x, norm) for x, norm in parts], 1)

    def add_normed(self, x: Tensor, norm: RMSNorm, residual: Residual) -> Residual:
        return Residual(residual.total(), rowwise.add_rms_norm(x, None, norm))

    def linear(self, x: Tensor, weight: Linear, residual: Residual | None = None) -> Tensor | Residual:
        product = weight.multiply(x, self._dtype)
        return product if residual is None else Residual(residual.total(), product)

    def attention(self, qkv: Tensor, layer: int, cos_sin_cache: Tensor | None, qk_norm: RMSNorm | None) -> Tensor:
        cache = self._kv_cache
        keys, values = cache.keys[layer], cache.values[layer]
        rowwise.rotate_and_store(qkv, keys, values, self._layout, cache.layers[layer], cos_sin_cache, qk_norm)
        return cache.attend(layer, qkv, self._layout)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return rowwise.silu_mul(gate_up)

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        return rowwise.gelu_mul(gate_up)

    def moe(self, x: Tensor, experts: Experts, residual: Residual) -> Residual:
        return Residual(residual.total(), experts.mix(x, self._layout.slots))

    def logit_rows(self, x: Tensor | Residual) -> Tensor | Residual:
        return x  # a graph has a fixed number of rows, so they are selected after it
