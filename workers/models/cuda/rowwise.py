"""All that a Llama layer does between its matrix products and attention, in three kernels. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.workers.models.cuda.attention import Heads
from tandem.workers.models.cuda.layout import Layout

GATE_STEP = 1024


def normalize(hidden: Tensor, update: Tensor | None, gain: Tensor, epsilon: float) -> Tensor:
    """Add `update` to `hidden` in place, and return the sum's RMS norm. All are [rows, width]."""
    out, (rows, size) = torch.empty_like(hidden), hidden.shape
    width = triton.next_power_of_2(size)
    _normalize[(rows,)](hidden, update, gain, out, epsilon, SIZE=size, WIDTH=width, num_warps=8 if width > 2048 else 4)
    return out


def rotate_and_store(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    layout: Layout,
    heads: Heads,
    turns: Tensor,
    gains: Tensor | None,
    epsilon: float,
) -> None:
    """Rotate the queries in place, and put the rotated keys and the values in the pool.

    A row of `qkv` is its query heads, its key heads, then its value heads. With `gains`, [2, size], queries and keys
    first pass an RMS norm per head.
    """
    _rotate_and_store[len(qkv), heads.kv_count](
        qkv,
        keys,
        values,
        layout.positions,
        layout.slots,
        turns,
        gains,
        epsilon,
        KV_HEADS=heads.kv_count,
        GROUP=heads.count // heads.kv_count,
        LANES=triton.next_power_of_2(heads.count // heads.kv_count + 2),
        HALF=heads.size // 2,
        WIDTH=triton.next_power_of_2(heads.size // 2),
    )


def gate(both: Tensor) -> Tensor:
    """silu(first half of each row) * second half."""
    rows, size = len(both), both.shape[1] // 2
    out = both.new_empty((rows, size))
    _gate[rows, triton.cdiv(size, GATE_STEP)](both, out, SIZE=size, STEP=GATE_STEP)
    return out


@triton.jit
def _normalize(
    hidden: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    cells, inside = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    x = tl.load(hidden + cells, inside, 0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + cells, inside, 0.0).to(tl.float32)).to(x.dtype)
    wide = x.to(tl.float32)
    normal = wide * tl.rsqrt(tl.sum(wide * wide, 0) / SIZE + epsilon)
    tl.store(out + cells, (normal * tl.load(gain + columns, inside, 0.0).to(tl.float32)).to(x.dtype), inside)
    if update is not None:
        tl.debug_barrier()  # several threads may hold one cell: all have read it before one writes
        tl.store(hidden + cells, x, inside)


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    turns: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The lanes are one key-value head's queries, then its key, then its value."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row).to(tl.int64)
    if slot < 0:
        return
    lanes, dims = tl.arange(0, LANES)[:, None], tl.arange(0, WIDTH)[None, :]
    inside = dims < HALF
    heads = tl.where(lanes < GROUP, kv_head * GROUP + lanes, lanes * KV_HEADS + kv_head)
    source = qkv + (row * (GROUP + 2) * KV_HEADS + heads) * (2 * HALF) + dims
    live = inside & (lanes < GROUP + 2)
    left, right = tl.load(source, live, 0.0), tl.load(source + HALF, live, 0.0)
    x, y = left.to(tl.float32), right.to(tl.float32)
    if gains is not None:
        shrink = tl.rsqrt(tl.sum(x * x + y * y, 1) / (2 * HALF) + epsilon)[:, None]
        gain = gains + tl.where(lanes < GROUP, 0, 2 * HALF) + dims
        x *= shrink * tl.load(gain, live, 0.0).to(tl.float32)
        y *= shrink * tl.load(gain + HALF, live, 0.0).to(tl.float32)
    turn = turns + tl.load(positions + row).to(tl.int64) * (2 * HALF) + dims
    cos, sin = tl.load(turn, inside, 0.0), tl.load(turn + HALF, inside, 0.0)
    new_left, new_right = (x * cos - y * sin).to(left.dtype), (y * cos + x * sin).to(left.dtype)

    tl.debug_barrier()  # several threads may hold one cell: all have read it before one writes
    tl.store(source, new_left, inside & (lanes < GROUP))
    tl.store(source + HALF, new_right, inside & (lanes < GROUP))
    cells = tl.broadcast_to((slot * KV_HEADS + kv_head) * (2 * HALF) + dims, (LANES, WIDTH))
    tl.store(keys + cells, new_left, inside & (lanes == GROUP))
    tl.store(keys + cells + HALF, new_right, inside & (lanes == GROUP))
    tl.store(values + cells, left, inside & (lanes == GROUP + 1))
    tl.store(values + cells + HALF, right, inside & (lanes == GROUP + 1))


@triton.jit
def _gate(both: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    inside = columns < SIZE
    x = tl.load(both + row * (2 * SIZE) + columns, inside, 0.0).to(tl.float32)
    y = tl.load(both + row * (2 * SIZE) + SIZE + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + columns, (x * tl.sigmoid(x) * y).to(out.dtype.element_ty), inside)
