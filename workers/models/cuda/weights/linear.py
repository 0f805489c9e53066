"""A linear layer on a GPU: floats for cuBLAS, or any format for our own product."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.workers.models.cuda.weights import kernels
from tandem.workers.models.cuda.weights.kernels import Routes
from tandem.workers.models.cuda.weights.matrix import Matrix

# From so many rows, a layer is widened once for cuBLAS, and not by each tile of rows anew. That takes memory for the
# time of the product, so it is not done for the largest.
WIDENED_ROWS, MOST_WIDENED_WEIGHTS = 384, 2**28


@dataclass(frozen=True, slots=True)
class DenseLinear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    def multiply(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """With float32 as `dtype`, the sums are not rounded to the type of `x`."""
        if dtype in (None, x.dtype):
            return torch.nn.functional.linear(x, self.weight, self.bias)
        # torch has `out_dtype` only on a GPU. A CPU comes here under Triton's interpreter.
        out = x.to(dtype) @ self.weight.T.to(dtype) if x.is_cpu else torch.mm(x, self.weight.T, out_dtype=dtype)
        return out if self.bias is None else out.add_(self.bias)

    def look_up(self, ids: Tensor) -> Tensor:
        return torch.nn.functional.embedding(ids, self.weight)


@dataclass(frozen=True, slots=True)
class PackedLinear:
    """One layer, or the same layer of all experts. Parts that differ in format are matrices of their own."""

    matrices: Sequence[Matrix]
    bias: Tensor | None  # [experts or 1, outputs]
    dtype: torch.dtype
    deterministic: bool

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def multiply(self, x: Tensor, dtype: torch.dtype | None = None, routes: Routes | None = None) -> Tensor:
        """With `routes` the result has a row for each pair, and `x` one for each row or for each pair."""
        last, rows = self.matrices[-1], routes.chosen.numel() if routes else len(x)
        if x.shape[1] != last.inputs:
            raise ValueError(f"a weight of {last.inputs} inputs met a row of {x.shape[1]}")
        if rows >= WIDENED_ROWS and not routes and self._may_widen():
            dense = DenseLinear(kernels.widen(last, self.dtype), None if self.bias is None else self.bias[0])
            return dense.multiply(_in_stored_order(x, last, None), dtype)
        out = x.new_empty((rows, last.first + last.outputs), dtype=dtype)
        for matrix in self.matrices if rows else ():
            inputs = _in_stored_order(x, matrix, routes).contiguous()
            kernels.multiply(inputs, matrix, self.bias, out, routes, may_split=not self.deterministic)
        return out

    def look_up(self, ids: Tensor) -> Tensor:
        [matrix] = self.matrices
        if not matrix.format.bits:
            return torch.nn.functional.embedding(ids, matrix.planes.codes[0])
        rows = kernels.widen(matrix, self.dtype, ids)
        order = matrix.input_order
        return rows if order is None else torch.empty_like(rows).index_copy_(1, order[0], rows)

    def _may_widen(self) -> bool:
        matrix, *others = self.matrices
        return not (self.deterministic or others) and matrix.outputs * matrix.inputs <= MOST_WIDENED_WEIGHTS


def _in_stored_order(x: Tensor, matrix: Matrix, routes: Routes | None) -> Tensor:
    if (order := matrix.input_order) is None:
        return x
    if routes is None:
        return x.index_select(1, order[0])
    orders = order.index_select(0, routes.chosen.flatten().clamp(0, len(order) - 1))
    return x.gather(1, orders.view(len(x), -1)).view(orders.shape)


Linear = DenseLinear | PackedLinear
