"""The ops on a GPU: torch's matrix products and our Triton kernels, launched on one batch's layout."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.workers.checkpoint.quantized import Weight
from tandem.workers.models.cuda import rowwise
from tandem.workers.models.cuda.kv_cache import KVCache
from tandem.workers.models.cuda.layout import Layout
from tandem.workers.models.cuda.moe import DenseExperts
from tandem.workers.models.ops import ExpertWeights, RMSNorm, Routing, Tensors, WeightLoader


@dataclass(frozen=True, slots=True)
class DenseLinear:
    """The weight format of 16-bit floats."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None

    def multiply(self, x: Tensor) -> Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)

    def look_up(self, ids: Tensor) -> Tensor:
        return torch.nn.functional.embedding(ids, self.weight)


class Residual(NamedTuple):
    """A sum that has yet to be added. The next `rms_norm` adds it into `hidden`, in the same kernel."""

    hidden: Tensor
    update: Tensor | None = None


class CudaOps:
    def __init__(self, kv_cache: KVCache, layout: Layout) -> None:
        self._kv_cache, self._layout = kv_cache, layout

    def embed(self, table: DenseLinear, scale: float) -> Residual:
        hidden = table.look_up(self._layout.token_ids)
        return Residual(hidden if scale == 1 else hidden * scale)

    def rms_norm(self, x: Residual, norm: RMSNorm) -> Tensor:
        return rowwise.add_rms_norm(x.hidden, x.update, norm)

    def add_normed(self, x: Tensor, norm: RMSNorm, residual: Residual) -> Residual:
        return Residual(residual.hidden, rowwise.add_rms_norm(x, None, norm))

    def linear(self, x: Tensor, weight: DenseLinear, residual: Residual | None = None) -> Tensor | Residual:
        return weight.multiply(x) if residual is None else Residual(residual.hidden, weight.multiply(x))

    def attention(self, qkv: Tensor, layer: int, cos_sin_cache: Tensor | None, qk_norm: RMSNorm | None) -> Tensor:
        cache = self._kv_cache
        keys, values = cache.keys[layer], cache.values[layer]
        rowwise.rotate_and_store(qkv, keys, values, self._layout, cache.layers[layer], cos_sin_cache, qk_norm)
        return cache.attend(layer, qkv, self._layout)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return rowwise.silu_mul(gate_up)

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        return rowwise.gelu_mul(gate_up)

    def moe(self, x: Tensor, experts: DenseExperts, residual: Residual) -> Residual:
        return Residual(residual.hidden, experts.mix(x, self._layout.slots))

    def logit_rows(self, x: Tensor | Residual) -> Tensor | Residual:
        return x  # a graph has a fixed number of rows, so they are selected after it


class CudaLoader(WeightLoader):
    """Copies each tensor from its file to its final place on the device."""

    def __init__(self, tensors: Tensors, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(tensors)
        self.device, self.dtype = device, dtype

    def constant(self, values: Tensor) -> Tensor:
        return values.float().to(self.device)

    def pack(
        self, weights: Sequence[Weight], biases: Sequence[Tensor | None], *, gated: bool, table: bool
    ) -> DenseLinear:
        if all(bias is None for bias in biases):
            return DenseLinear(self._join(weights), None)
        filled = [torch.zeros(len(own)) if bias is None else bias for own, bias in zip(weights, biases, strict=True)]
        return DenseLinear(self._join(weights), self._join(filled))

    def pack_experts(self, router: Weight, experts: Iterable[ExpertWeights], routing: Routing) -> DenseExperts:
        (count, hidden), each = router.shape, list(experts)
        return DenseExperts(
            self.constant(router if isinstance(router, Tensor) else router.dequantize()),
            self._join([part for expert in each for part in (expert.gate, expert.up)]).view(count, -1, hidden),
            self._join([expert.down for expert in each]).view(count, hidden, -1),
            routing,
        )

    def _join(self, parts: Sequence[Weight]) -> Tensor:
        lengths = [len(part) for part in parts]
        joined = torch.empty((sum(lengths), *parts[0].shape[1:]), dtype=self.dtype, device=self.device)
        for part, place in zip(parts, joined.split(lengths), strict=True):
            place.copy_(part if isinstance(part, Tensor) else part.dequantize())
        return joined
