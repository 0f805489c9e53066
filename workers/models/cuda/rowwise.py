"""The kernels between a layer's matrix products and its attention. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.workers.models.cuda.layout import Layout
from tandem.workers.models.ops import AttentionLayer, RMSNorm

GATE_STEP = 1024


def add_rms_norm(hidden: Tensor, update: Tensor | None, norm: RMSNorm) -> Tensor:
    """Add `update` to `hidden` in place, and return the sum's RMS norm. All are [rows, width]."""
    out, (rows, size) = torch.empty_like(hidden), hidden.shape
    width = triton.next_power_of_2(size)
    _add_rms_norm[(rows,)](
        hidden, update, norm.weight, out, norm.epsilon, SIZE=size, WIDTH=width, num_warps=8 if width > 2048 else 4
    )
    return out


def rotate_and_store(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    layout: Layout,
    layer: AttentionLayer,
    cos_sin_cache: Tensor | None,
    qk_norm: RMSNorm | None,
) -> None:
    """Rotate the queries in place, and put the rotated keys and the values in the cache.

    A row of `qkv` is its query heads, its key heads, then its value heads. With `qk_norm`, queries and keys
    first pass an RMS norm per head. Without `cos_sin_cache`, nothing is rotated.
    """
    _rotate_and_store[len(qkv), layer.kv_heads](
        qkv,
        keys,
        values,
        layout.positions,
        layout.slots,
        cos_sin_cache,
        qk_norm and qk_norm.weight,
        qk_norm.epsilon if qk_norm else 0.0,
        KV_HEADS=layer.kv_heads,
        GROUP=layer.heads // layer.kv_heads,
        HEADS=triton.next_power_of_2(layer.heads // layer.kv_heads + 2),
        HALF=layer.head_size // 2,
        WIDTH=triton.next_power_of_2(layer.head_size // 2),
    )


def silu_mul(gate_up: Tensor) -> Tensor:
    """silu(first half of each row) * second half."""
    return _gated(gate_up, gelu=False)


def gelu_mul(gate_up: Tensor) -> Tensor:
    """The same with GELU's tanh approximation."""
    return _gated(gate_up, gelu=True)


def _gated(gate_up: Tensor, *, gelu: bool) -> Tensor:
    rows, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty((rows, size))
    _act_and_mul[rows, triton.cdiv(size, GATE_STEP)](gate_up, out, SIZE=size, STEP=GATE_STEP, GELU=gelu)
    return out


@triton.jit
def _add_rms_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    offsets, inside = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    x = tl.load(hidden + offsets, inside, 0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + offsets, inside, 0.0).to(tl.float32)).to(x.dtype)
    wide = x.to(tl.float32)
    normal = wide * tl.rsqrt(tl.sum(wide * wide, 0) / SIZE + epsilon)
    tl.store(out + offsets, (normal * tl.load(weight + columns, inside, 0.0).to(tl.float32)).to(x.dtype), inside)
    if update is not None:
        tl.debug_barrier()  # several threads may hold one element: all have read it before one writes
        tl.store(hidden + offsets, x, inside)


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cos_sin_cache: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes one key-value head of one row: its queries, then its key, then its value."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row).to(tl.int64)
    if slot < 0:
        return
    members, dims = tl.arange(0, HEADS)[:, None], tl.arange(0, WIDTH)[None, :]
    inside = dims < HALF
    heads = tl.where(members < GROUP, kv_head * GROUP + members, members * KV_HEADS + kv_head)
    source = qkv + (row * (GROUP + 2) * KV_HEADS + heads) * (2 * HALF) + dims
    live = inside & (members < GROUP + 2)
    left, right = tl.load(source, live, 0.0), tl.load(source + HALF, live, 0.0)
    x, y = left.to(tl.float32), right.to(tl.float32)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1) / (2 * HALF) + epsilon)[:, None]
        weight = norm_weight + tl.where(members < GROUP, 0, 2 * HALF) + dims
        x *= scale * tl.load(weight, live, 0.0).to(tl.float32)
        y *= scale * tl.load(weight + HALF, live, 0.0).to(tl.float32)
    if cos_sin_cache is not None:
        angles = cos_sin_cache + tl.load(positions + row).to(tl.int64) * (2 * HALF) + dims
        cos, sin = tl.load(angles, inside, 0.0), tl.load(angles + HALF, inside, 0.0)
        x, y = x * cos - y * sin, y * cos + x * sin
    new_left, new_right = x.to(left.dtype), y.to(left.dtype)

    tl.debug_barrier()  # several threads may hold one element: all have read it before one writes
    tl.store(source, new_left, inside & (members < GROUP))
    tl.store(source + HALF, new_right, inside & (members < GROUP))
    offsets = tl.broadcast_to((slot * KV_HEADS + kv_head) * (2 * HALF) + dims, (HEADS, WIDTH))
    tl.store(keys + offsets, new_left, inside & (members == GROUP))
    tl.store(keys + offsets + HALF, new_right, inside & (members == GROUP))
    tl.store(values + offsets, left, inside & (members == GROUP + 1))
    tl.store(values + offsets + HALF, right, inside & (members == GROUP + 1))


@triton.jit
def _act_and_mul(
    gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr, GELU: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    inside = columns < SIZE
    x = tl.load(gate_up + row * (2 * SIZE) + columns, inside, 0.0).to(tl.float32)
    y = tl.load(gate_up + row * (2 * SIZE) + SIZE + columns, inside, 0.0).to(tl.float32)
    # (1 + tanh(z)) / 2 = sigmoid(2z), and the first constant is sqrt(8 / pi).
    share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x) if GELU else x)
    tl.store(out + row * SIZE + columns, (x * share * y).to(out.dtype.element_ty), inside)
