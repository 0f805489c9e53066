"""A mixture of experts on a GPU. Its launches depend on the number of rows alone, so a graph can hold them.

Each expert gets a list of the rows that chose it, and one launch multiplies all lists. No weight of an expert without
rows is read, and the host never learns the choice.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.workers.models.cuda.rowwise import silu_mul
from tandem.workers.models.cuda.weights.kernels import Routes
from tandem.workers.models.cuda.weights.linear import Linear, PackedLinear
from tandem.workers.models.ops import Routing

STEP = 1024  # of the kernels that scan


@dataclass(frozen=True, slots=True)
class Experts:
    router: Linear  # with an output for each expert, or several such terms that add up to its logit
    gate_up: PackedLinear
    down: PackedLinear
    count: int
    routing: Routing

    def mix(self, x: Tensor, slots: Tensor) -> Tensor:
        """A padding row, whose slot is negative, chooses no expert and gets zeros."""
        logits, shape = self.router.multiply(x, torch.float32), (len(x), self.routing.top_k)
        chosen, shares = slots.new_empty(shape), logits.new_empty(shape)
        _route[(len(x),)](
            logits,
            slots,
            chosen,
            shares,
            EXPERTS=self.count,
            TERMS=logits.shape[1] // self.count,
            WIDTH=triton.next_power_of_2(self.count),
            TOP_K=self.routing.top_k,
            RENORMALIZE=self.routing.renormalize,
        )
        routes = group(chosen, self.count)
        inner = silu_mul(self.gate_up.multiply(x, routes=routes))
        return combine(self.down.multiply(inner, routes=routes), shares, routes)


def group(chosen: Tensor, experts: int) -> Routes:
    """From each row's experts, as contiguous int32 [rows, top_k]."""
    routes = Routes(chosen, chosen.new_empty((experts, chosen.numel())), chosen.new_empty(experts))
    _group[(experts,)](*routes, chosen.numel(), STEP=STEP)
    return routes


def combine(results: Tensor, shares: Tensor, routes: Routes) -> Tensor:
    """Each row's sum of its pairs' results times their shares, in the order of their ranks. Both are contiguous."""
    (rows, top_k), size = routes.chosen.shape, results.shape[1]
    out = results.new_empty((rows, size))
    _combine[rows, triton.cdiv(size, STEP)](
        results, shares, routes.chosen, out, SIZE=size, EXPERTS=len(routes.counts), TOP_K=top_k, STEP=STEP
    )
    return out


@triton.jit
def _route(
    logits: tl.tensor,
    slots: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    """One row's experts, best first. Of equal logits the lower expert wins, and even NaNs give different experts."""
    row, experts = tl.program_id(0), tl.arange(0, WIDTH)
    values = tl.where(experts < EXPERTS, 0.0, -float("inf"))
    for term in tl.static_range(TERMS):
        values += tl.load(logits + (row * TERMS + term) * EXPERTS + experts, experts < EXPERTS, 0.0)
    keys, ranks = tl.where(values == values, values, -float("inf")), tl.full([WIDTH], TOP_K, tl.int32)
    for rank in range(TOP_K):
        free = ranks == TOP_K
        best = tl.max(tl.where(free, keys, -float("inf")), 0)
        ranks = tl.where(experts == tl.min(tl.where(free & (keys == best), experts, WIDTH), 0), rank, ranks)
    taken, weights = ranks < TOP_K, tl.exp(values - tl.max(keys, 0))
    total = tl.sum(tl.where(taken, weights, 0.0) if RENORMALIZE else weights, 0)
    tl.store(chosen + row * TOP_K + ranks, tl.where(tl.load(slots + row) < 0, -1, experts), taken)
    tl.store(shares + row * TOP_K + ranks, weights / total, taken)


@triton.jit(do_not_specialize=["total"])
def _group(chosen: tl.tensor, lists: tl.tensor, counts: tl.tensor, total: tl.tensor, STEP: tl.constexpr) -> None:
    expert, count = tl.program_id(0), 0
    for first in range(0, total, STEP):
        pairs = first + tl.arange(0, STEP)
        own = tl.load(chosen + pairs, pairs < total, -1) == expert
        tl.store(lists + expert * total + count + tl.cumsum(own.to(tl.int32), 0) - 1, pairs, own)
        count += tl.sum(own.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit
def _combine(
    results: tl.tensor,
    shares: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    total = tl.zeros([STEP], tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        expert = tl.load(chosen + pair)
        written = (expert >= 0) & (expert < EXPERTS)
        result = tl.load(results + pair * SIZE + columns, written & (columns < SIZE), 0.0)
        total += tl.load(shares + pair, written, 0.0).to(tl.float32) * result.to(tl.float32)
    tl.store(out + row * SIZE + columns, total.to(out.dtype.element_ty), columns < SIZE)
