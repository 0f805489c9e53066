"""Paged attention for a packed batch, straight from the block tables.

One kernel takes each item of the `Layout` to a partial softmax; a second merges each row's parts. torch's own
variable-length attention does not serve: it has neither soft-capping nor sinks, and cannot run without a GPU.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.workers.models.base import BLOCK_SIZE
from tandem.workers.models.cuda.layout import ITEM_FIELDS, MOST_PARTS, TILE, Layout

LARGEST_HEAD = 512

_BLOCK, _FIELDS, _PARTS = tl.constexpr(BLOCK_SIZE), tl.constexpr(ITEM_FIELDS), tl.constexpr(MOST_PARTS)
_LOWEST = tl.constexpr(-1e30)  # the peak before any key: finite, so that no step subtracts one infinity from another


@dataclass(frozen=True, slots=True)
class Heads:
    """What one attention layer computes."""

    count: int
    kv_count: int
    size: int
    scale: float
    window: int | None = None  # tokens that a query sees, itself included
    cap: float | None = None  # scores become cap * tanh(score / cap)
    sinks: Tensor | None = None  # float32 [count]: a score that takes weight and has no value


def attend(queries: Tensor, keys: Tensor, values: Tensor, layout: Layout, heads: Heads, spare: int) -> Tensor:
    """[rows, heads * size], from contiguous rows that start with their queries, and a pool that holds their keys.

    `keys` and `values` are [slots, kv_heads, size].
    """
    rows, group = len(queries), heads.count // heads.kv_count
    width = max(16, triton.next_power_of_2(heads.size))  # tl.dot sums over at least 16
    # Wider heads take smaller blocks, to stay within the 99 KB of shared memory of the smaller cards.
    step = min(64, 8192 // width)
    lanes = min(step, triton.next_power_of_2(TILE * group))
    most_partials = rows + TILE * spare
    sums = queries.new_empty((most_partials, heads.count, heads.size), dtype=torch.float32)
    scales = queries.new_empty((most_partials, heads.count, 2), dtype=torch.float32)
    out = queries.new_empty((rows, heads.count * heads.size))
    _attend_part[len(layout.items) // ITEM_FIELDS, heads.kv_count, triton.cdiv(TILE * group, lanes)](
        queries,
        keys,
        values,
        layout.items,
        layout.positions,
        layout.tables,
        layout.partials,
        sums,
        scales,
        float(heads.scale),
        ROW=queries.shape[1],
        KV_HEADS=heads.kv_count,
        GROUP=group,
        SIZE=heads.size,
        WIDTH=width,
        WINDOW=heads.window or 0,
        CAP=float(heads.cap or 0),
        LANES=lanes,
        STEP=step,
        num_stages=2,
    )
    _merge_parts[rows, heads.count](
        sums, scales, layout.partials, heads.sinks, out, HEADS=heads.count, SIZE=heads.size, WIDTH=width
    )
    return out


@triton.jit
def _attend_part(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    items: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    partials: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    scale: tl.tensor,
    ROW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A lane is one query head of one row. All lanes share one key-value head, so its keys are read once."""
    item, kv_head = items + tl.program_id(0) * _FIELDS, tl.program_id(1)
    count = tl.load(item + 1)
    if tl.program_id(2) * LANES >= count * GROUP:
        return
    first, table, part, parts = tl.load(item), tables + tl.load(item + 2), tl.load(item + 3), tl.load(item + 4)
    lanes, dims = tl.program_id(2) * LANES + tl.arange(0, LANES), tl.arange(0, WIDTH)
    live, inside = lanes < count * GROUP, dims[None, :] < SIZE
    rows, heads = (first + lanes // GROUP).to(tl.int64), kv_head * GROUP + lanes % GROUP
    query = tl.load(queries + (rows * ROW + heads * SIZE)[:, None] + dims[None, :], live[:, None] & inside, 0.0)

    start = tl.load(positions + first)
    own = start + lanes // GROUP
    oldest = tl.maximum(start - WINDOW + 1, 0) if WINDOW else 0
    share = tl.cdiv(start + count - oldest, parts * STEP) * STEP
    low = oldest + part * share
    high = tl.minimum(low + share, start + count)

    peak, mass = tl.full([LANES], _LOWEST, tl.float32), tl.zeros([LANES], tl.float32)
    total = tl.zeros([LANES, WIDTH], tl.float32)
    for at in range(low, high, STEP):
        seen = at + tl.arange(0, STEP)
        written = seen < high  # other slots may hold anything, NaN too, so they are not even loaded
        # In 64 bits: one layer's pool can have more than 2**31 elements.
        slots = tl.load(table + seen // _BLOCK, written, 0).to(tl.int64) * _BLOCK + seen % _BLOCK
        cells = ((slots * KV_HEADS + kv_head) * SIZE)[:, None] + dims[None, :]
        scores = tl.dot(query, tl.trans(tl.load(keys + cells, written[:, None] & inside, 0.0))) * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        visible = written[None, :] & (seen[None, :] <= own[:, None])
        if WINDOW:
            visible &= seen[None, :] > own[:, None] - WINDOW
        scores = tl.where(visible, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        value = tl.load(values + cells, written[:, None] & inside, 0.0)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None])
        mass, peak = mass * decay + tl.sum(weights, 1), higher

    places = (tl.load(partials + rows, live, 0) + part).to(tl.int64) * (KV_HEADS * GROUP) + heads
    tl.store(sums + places[:, None] * SIZE + dims[None, :], total, live[:, None] & inside)
    tl.store(scales + places * 2, peak, live)
    tl.store(scales + places * 2 + 1, mass, live)


@triton.jit
def _merge_parts(
    sums: tl.tensor,
    scales: tl.tensor,
    partials: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, WIDTH)
    parts = tl.load(partials + row) + tl.arange(0, _PARTS)
    live = parts < tl.load(partials + row + 1)
    places = parts.to(tl.int64) * HEADS + head
    peaks = tl.load(scales + places * 2, live, _LOWEST)
    peak = tl.max(peaks, 0)
    weights = tl.exp(peaks - peak)
    mass = tl.sum(weights * tl.load(scales + places * 2 + 1, live, 0.0), 0)
    if sinks is not None:
        mass += tl.exp(tl.load(sinks + head) - peak)
    totals = tl.load(sums + places[:, None] * SIZE + dims[None, :], live[:, None] & (dims[None, :] < SIZE), 0.0)
    # A row's mass is at least 1, that of its peak. Padding has none, and comes out as 0.
    mixed = tl.sum(totals * weights[:, None], 0) / tl.maximum(mass, 0.5)
    tl.store(out + (row * HEADS + head) * SIZE + dims, mixed.to(out.dtype.element_ty), dims < SIZE)
