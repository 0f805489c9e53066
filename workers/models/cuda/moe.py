"""A mixture of experts on a GPU. Its launches depend on the number of rows alone, so a graph can hold them.

A pair is a row with one of its experts, numbered row * top_k + rank. Each expert gets a list of its pairs, and the
programs that would multiply past the end of a list return at once, without reading any weights.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.workers.models.cuda.rowwise import silu_mul
from tandem.workers.models.ops import Routing

TILE = 64  # pairs, outputs and inputs of one step of a product
STEP = 1024  # of the kernels that scan


@dataclass(frozen=True, slots=True)
class DenseExperts:
    router: Tensor  # float32 [experts, hidden]
    gate_up: Tensor  # [experts, 2 * inner, hidden]
    down: Tensor  # [experts, hidden, inner]
    routing: Routing

    def mix(self, x: Tensor, slots: Tensor) -> Tensor:
        """A padding row, whose slot is negative, chooses no expert and gets zeros."""
        (rows, hidden), experts, top_k = x.shape, len(self.router), self.routing.top_k
        chosen, shares = slots.new_empty((rows, top_k)), self.router.new_empty((rows, top_k))
        _route[(rows,)](
            torch.nn.functional.linear(x.float(), self.router),
            slots,
            chosen,
            shares,
            EXPERTS=experts,
            WIDTH=triton.next_power_of_2(experts),
            TOP_K=top_k,
            RENORMALIZE=self.routing.renormalize,
        )
        lists, counts = slots.new_empty((experts, rows)), slots.new_empty(experts)
        _group[(experts,)](chosen, lists, counts, rows, TOP_K=top_k, STEP=STEP)

        def multiply(inputs: Tensor, weights: Tensor, pairs_per_input: int) -> Tensor:
            _, outputs, depth = weights.shape
            out = x.new_empty((rows * top_k, outputs))
            _multiply_experts[triton.cdiv(rows, TILE), triton.cdiv(outputs, TILE), experts](
                inputs,
                weights,
                lists,
                counts,
                out,
                rows,
                OUTPUTS=outputs,
                DEPTH=depth,
                SHARED=pairs_per_input,
                TILE=TILE,
            )
            return out

        results, out = multiply(silu_mul(multiply(x, self.gate_up, top_k)), self.down, 1), torch.empty_like(x)
        _combine[rows, triton.cdiv(hidden, STEP)](results, shares, slots, out, SIZE=hidden, TOP_K=top_k, STEP=STEP)
        return out


@triton.jit
def _route(
    logits: tl.tensor,
    slots: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    """One row's experts, best first. Of equal logits the lower expert wins, and even NaNs give different experts."""
    row, experts = tl.program_id(0), tl.arange(0, WIDTH)
    values = tl.load(logits + row * EXPERTS + experts, experts < EXPERTS, -float("inf"))
    keys, ranks = tl.where(values == values, values, -float("inf")), tl.full([WIDTH], TOP_K, tl.int32)
    for rank in range(TOP_K):
        free = ranks == TOP_K
        best = tl.max(tl.where(free, keys, -float("inf")), 0)
        ranks = tl.where(experts == tl.min(tl.where(free & (keys == best), experts, WIDTH), 0), rank, ranks)
    taken, weights = ranks < TOP_K, tl.exp(values - tl.max(keys, 0))
    total = tl.sum(tl.where(taken, weights, 0.0) if RENORMALIZE else weights, 0)
    tl.store(chosen + row * TOP_K + ranks, tl.where(tl.load(slots + row) < 0, -1, experts), taken)
    tl.store(shares + row * TOP_K + ranks, weights / total, taken)


@triton.jit(do_not_specialize=["rows"])
def _group(
    chosen: tl.tensor, lists: tl.tensor, counts: tl.tensor, rows: tl.tensor, TOP_K: tl.constexpr, STEP: tl.constexpr
) -> None:
    expert, count = tl.program_id(0), 0
    for first in range(0, rows * TOP_K, STEP):
        pairs = first + tl.arange(0, STEP)
        own = tl.load(chosen + pairs, pairs < rows * TOP_K, -1) == expert
        tl.store(lists + expert * rows + count + tl.cumsum(own.to(tl.int32), 0) - 1, pairs, own)
        count += tl.sum(own.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["rows"])
def _multiply_experts(
    inputs: tl.tensor,
    weights: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SHARED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """out[pair] = inputs[pair // SHARED] @ weights[expert].T, for a tile of one expert's pairs and outputs."""
    expert, steps = tl.program_id(2), tl.arange(0, TILE)
    count = tl.load(counts + expert)
    if tl.program_id(0) * TILE >= count:
        return
    places, columns = tl.program_id(0) * TILE + steps, tl.program_id(1) * TILE + steps
    live, inside = (places < count)[:, None], (columns < OUTPUTS)[None, :]
    pairs = tl.load(lists + expert * rows + places, places < count, 0).to(tl.int64)
    left = inputs + (pairs // SHARED * DEPTH)[:, None] + steps[None, :]
    right = weights + ((expert.to(tl.int64) * OUTPUTS + columns) * DEPTH)[None, :] + steps[:, None]
    total = tl.zeros([TILE, TILE], tl.float32)
    for at in range(0, DEPTH, TILE):
        within = at + steps < DEPTH
        x = tl.load(left + at, live & within[None, :], 0.0)
        total = tl.dot(x, tl.load(right + at, inside & within[:, None], 0.0), total)
    tl.store(out + pairs[:, None] * OUTPUTS + columns[None, :], total.to(out.dtype.element_ty), live & inside)


@triton.jit
def _combine(
    results: tl.tensor,
    shares: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    written, total = columns < tl.where(tl.load(slots + row) < 0, 0, SIZE), tl.zeros([STEP], tl.float32)
    for rank in range(TOP_K):
        pair = row * TOP_K + rank
        total += tl.load(shares + pair) * tl.load(results + pair * SIZE + columns, written, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + columns, total.to(out.dtype.element_ty), columns < SIZE)
