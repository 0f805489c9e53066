"""Paged attention for a packed batch, straight from the block tables.

One kernel takes each item of the `Layout` to a partial softmax; a second merges each row's parts. torch's own
variable-length attention does not serve: it has neither soft-capping nor sinks, and cannot run without a GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.workers.models.base import BLOCK_SIZE
from tandem.workers.models.cuda.layout import ITEM_FIELDS, MOST_PARTS, TILE, Layout
from tandem.workers.models.ops import AttentionLayer

LARGEST_HEAD = 512

_BLOCK, _FIELDS, _PARTS = tl.constexpr(BLOCK_SIZE), tl.constexpr(ITEM_FIELDS), tl.constexpr(MOST_PARTS)
_MIN_SCORE = tl.constexpr(-1e30)  # finite, so that no step subtracts one infinity from another


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, layout: Layout, layer: AttentionLayer, extra_items: int
) -> Tensor:
    """[rows, heads * size], from contiguous rows that start with their queries, and a cache that holds their keys.

    `keys` and `values` are [slots, kv_heads, size].
    """
    rows, group = len(queries), layer.heads // layer.kv_heads
    width = max(16, triton.next_power_of_2(layer.head_size))  # tl.dot sums over at least 16
    # Wider heads take smaller blocks, to stay within the 99 KB of shared memory of the smaller GPUs.
    step = min(64, 8192 // width)
    per_program = min(step, triton.next_power_of_2(TILE * group))
    most_partials = rows + TILE * extra_items
    sums = queries.new_empty((most_partials, layer.heads, layer.head_size), dtype=torch.float32)
    scales = queries.new_empty((most_partials, layer.heads, 2), dtype=torch.float32)
    out = queries.new_empty((rows, layer.heads * layer.head_size))
    _attend_part[len(layout.items) // ITEM_FIELDS, layer.kv_heads, triton.cdiv(TILE * group, per_program)](
        queries,
        keys,
        values,
        layout.items,
        layout.positions,
        layout.tables,
        layout.partials,
        sums,
        scales,
        float(layer.scale),
        ROW=queries.shape[1],
        KV_HEADS=layer.kv_heads,
        GROUP=group,
        SIZE=layer.head_size,
        WIDTH=width,
        WINDOW=layer.window or 0,
        SOFT_CAP=float(layer.soft_cap or 0),
        QUERIES=per_program,
        STEP=step,
        num_stages=2,
    )
    _merge_parts[rows, layer.heads](
        sums, scales, layout.partials, layer.sinks, out, HEADS=layer.heads, SIZE=layer.head_size, WIDTH=width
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
    SOFT_CAP: tl.constexpr,
    QUERIES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Takes QUERIES query heads of the item's rows. They share one key-value head, so its keys are read once."""
    item, kv_head = items + tl.program_id(0) * _FIELDS, tl.program_id(1)
    count = tl.load(item + 1)
    if tl.program_id(2) * QUERIES >= count * GROUP:
        return
    first, table, part, parts = tl.load(item), tables + tl.load(item + 2), tl.load(item + 3), tl.load(item + 4)
    indices, dims = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES), tl.arange(0, WIDTH)
    live, inside = indices < count * GROUP, dims[None, :] < SIZE
    rows, heads = (first + indices // GROUP).to(tl.int64), kv_head * GROUP + indices % GROUP
    query = tl.load(queries + (rows * ROW + heads * SIZE)[:, None] + dims[None, :], live[:, None] & inside, 0.0)

    start = tl.load(positions + first)
    own = start + indices // GROUP
    oldest = tl.maximum(start - WINDOW + 1, 0) if WINDOW else 0
    share = tl.cdiv(start + count - oldest, parts * STEP) * STEP
    low = oldest + part * share
    high = tl.minimum(low + share, start + count)

    maximum, denominator = tl.full([QUERIES], _MIN_SCORE, tl.float32), tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, WIDTH], tl.float32)
    for at in range(low, high, STEP):
        tokens = at + tl.arange(0, STEP)
        written = tokens < high  # other slots may hold anything, NaN too, so they are not even loaded
        # In 64 bits: one layer's cache can have more than 2**31 elements.
        slots = tl.load(table + tokens // _BLOCK, written, 0).to(tl.int64) * _BLOCK + tokens % _BLOCK
        offsets = ((slots * KV_HEADS + kv_head) * SIZE)[:, None] + dims[None, :]
        scores = tl.dot(query, tl.trans(tl.load(keys + offsets, written[:, None] & inside, 0.0))) * scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)
        visible = written[None, :] & (tokens[None, :] <= own[:, None])
        if WINDOW:
            visible &= tokens[None, :] > own[:, None] - WINDOW
        scores = tl.where(visible, scores, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        value = tl.load(values + offsets, written[:, None] & inside, 0.0)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None])
        denominator, maximum = denominator * decay + tl.sum(weights, 1), new_maximum

    partial = (tl.load(partials + rows, live, 0) + part).to(tl.int64) * (KV_HEADS * GROUP) + heads
    tl.store(sums + partial[:, None] * SIZE + dims[None, :], total, live[:, None] & inside)
    tl.store(scales + partial * 2, maximum, live)
    tl.store(scales + partial * 2 + 1, denominator, live)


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
    partial = parts.to(tl.int64) * HEADS + head
    maxima = tl.load(scales + partial * 2, live, _MIN_SCORE)
    maximum = tl.max(maxima, 0)
    weights = tl.exp(maxima - maximum)
    denominator = tl.sum(weights * tl.load(scales + partial * 2 + 1, live, 0.0), 0)
    if sinks is not None:
        denominator += tl.exp(tl.load(sinks + head) - maximum)
    totals = tl.load(sums + partial[:, None] * SIZE + dims[None, :], live[:, None] & (dims[None, :] < SIZE), 0.0)
    # A row's denominator is at least 1, its maximum's term. Padding's is 0, and so is its output.
    result = tl.sum(totals * weights[:, None], 0) / tl.maximum(denominator, 0.5)
    tl.store(out + (row * HEADS + head) * SIZE + dims, result.to(out.dtype.element_ty), dims < SIZE)
