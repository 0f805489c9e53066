"""The GPU's weight loader: it chooses each weight's format, and copies it from its file to its final place."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from tandem.workers.checkpoint.quantized import BlockQuantized, Weight
from tandem.workers.models.cuda.weights.linear import DenseLinear, Linear, PackedLinear
from tandem.workers.models.cuda.weights.matrix import Format, Matrix, pack_planes
from tandem.workers.models.cuda.weights.moe import Experts
from tandem.workers.models.cuda.weights.rounding import PRECISIONS, rounded
from tandem.workers.models.ops import ExpertWeights, Routing, Tensors, WeightLoader

ROUTER_TERMS = 3  # floats of 16 bits whose sum is a float32

Stack = Sequence[Sequence[Weight]]  # for each expert, or just one: weights with their outputs side by side


class CudaLoader(WeightLoader):
    def __init__(
        self,
        tensors: Tensors,
        device: torch.device,
        dtype: torch.dtype,
        *,
        quantize: str | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(tensors)
        self.device, self.dtype, self.deterministic = device, dtype, deterministic
        self.precision = PRECISIONS[quantize] if quantize else None

    def constant(self, values: Tensor) -> Tensor:
        return values.float().to(self.device)

    def pack(
        self, weights: Sequence[Weight], biases: Sequence[Tensor | None], *, gated: bool = False, table: bool = False
    ) -> Linear:
        bias = None
        if any(each is not None for each in biases):
            filled = [torch.zeros(len(own)) if b is None else b for own, b in zip(weights, biases, strict=True)]
            bias = torch.cat([each.to(self.device, self.dtype) for each in filled])
        return self._linear([self._rounded(weight, table=table) for weight in weights], bias)

    def pack_experts(self, router: Weight, experts: Iterable[ExpertWeights], routing: Routing) -> Experts:
        each, terms = list(experts), self._terms(router if isinstance(router, Tensor) else router.dequantize())
        gate_up, down = [(expert.gate, expert.up) for expert in each], [(expert.down,) for expert in each]
        return Experts(self._linear(terms, None), self.pack_stack(gate_up), self.pack_stack(down), len(each), routing)

    def pack_stack(self, stack: Stack, bias: Tensor | None = None) -> PackedLinear:
        """The same layer of all experts. `bias` is [experts, outputs]."""
        kept = [[self._rounded(weight, table=False) for weight in weights] for weights in stack]
        return self._packed(kept, None if bias is None else bias.to(self.device, self.dtype).contiguous())

    def _rounded(self, weight: Weight, *, table: bool) -> Weight:
        if not self.precision:
            return weight
        return rounded(weight, self.precision.tables if table else self.precision.layers, self.device)

    def _terms(self, weight: Tensor) -> list[Tensor]:
        """Weights in the model's type that add up to this one."""
        if weight.dtype == self.dtype:
            return [weight]
        left, terms = weight.float(), []
        for _ in range(ROUTER_TERMS):
            terms.append(left.to(self.dtype))
            left = left - terms[-1]
        return terms

    def _linear(self, weights: Sequence[Weight], bias: Tensor | None) -> Linear:
        if self.deterministic or not all(isinstance(weight, Tensor) for weight in weights):
            return self._packed([weights], None if bias is None else bias[None])
        return DenseLinear(pack_planes([weights], self.device, self.dtype).codes[0], bias)

    def _packed(self, stack: Stack, bias: Tensor | None) -> PackedLinear:
        """Neighbours that are alike in every expert become one matrix, which experts that are alike share."""
        matrices, first = [], 0
        for _, run in groupby(zip(*stack, strict=True), lambda same: [(_kind(each), _order(each)) for each in same]):
            parts = list(zip(*run, strict=True))
            for kind in dict.fromkeys(kinds := [_kind(weights[0]) for weights in parts]):
                matrices.append(self._matrix(parts, [index for index, own in enumerate(kinds) if own == kind], first))
            first += matrices[-1].outputs
        return PackedLinear(matrices, bias, self.dtype, self.deterministic)

    def _matrix(self, stack: Stack, experts: list[int], first: int) -> Matrix:
        weights, members, order = stack[experts[0]], None, None
        if len(experts) < len(stack):
            places = [experts.index(index) if index in experts else -1 for index in range(len(stack))]
            members = torch.tensor(places, dtype=torch.int32, device=self.device)
        if any(_order(stack[index][0]) for index in experts):
            orders = [_order(each[0]) or range(weights[0].shape[1]) for each in stack]
            order = torch.tensor(orders, device=self.device)
        planes = pack_planes([stack[index] for index in experts], self.device, self.dtype)
        return Matrix(Format.of(weights[0]), planes, sum(map(len, weights)), weights[0].shape[1], first, members, order)


def _kind(weight: Weight) -> Hashable:
    return weight.scheme if isinstance(weight, BlockQuantized) else Format.of(weight)


def _order(weight: Weight) -> list[int]:
    order = weight.input_order if isinstance(weight, BlockQuantized) else None
    return [] if order is None else order.tolist()
