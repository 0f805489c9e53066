"""Paged attention for a packed batch, straight from the block tables.

One kernel takes each item of the `Layout` to a partial softmax; a second merges each row's parts. torch's own
variable-length attention does not serve: it has neither soft-capping nor sinks, and cannot run without a GPU.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.workers.models.base import BLOCK_SIZE
from tandem.workers.models.cuda.layout import ITEM_FIELDS, MOST_PARTS, TILE, Layout, Partition
from tandem.workers.models.ops import AttentionLayer

LARGEST_HEAD = 512
FEWEST_LANES = 16  # a lane is one query head of one row, and tl.dot takes no fewer
WIDE_STEP = 32  # most keys at once with more lanes and heads of over 64: more would not fit in registers

_BLOCK, _FIELDS, _PARTS = tl.constexpr(BLOCK_SIZE), tl.constexpr(ITEM_FIELDS), tl.constexpr(MOST_PARTS)
_MIN_SCORE = tl.constexpr(-1e30)  # finite, so that no step subtracts one infinity from another


class _Launch(NamedTuple):
    lanes: int  # of a program
    rows: range  # it takes the items that have so many
    items: int  # which are all among so many first ones


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, layout: Layout, layer: AttentionLayer, partition: Partition
) -> Tensor:
    """[rows, heads * size], from contiguous rows that start with their queries, and a cache that holds their keys.

    `keys` and `values` are [slots, kv_heads, size].
    """
    rows, group = len(queries), layer.heads // layer.kv_heads
    width = max(16, triton.next_power_of_2(layer.head_size))  # tl.dot sums over at least 16
    # Wider heads take smaller blocks, to stay within the 99 KB of shared memory of the smaller GPUs.
    block = min(64, 8192 // width)
    sums = queries.new_empty((partition.most_partials(rows), layer.heads, layer.head_size), dtype=torch.float32)
    scales = queries.new_empty((len(sums), layer.heads, 2), dtype=torch.float32)
    out = queries.new_empty((rows, layer.heads * layer.head_size))
    for launch in _launches(rows, len(layout.items) // ITEM_FIELDS, group, block, partition):
        step = min(block, WIDE_STEP) if launch.lanes > FEWEST_LANES and width > 64 else block
        _attend_part[launch.items, layer.kv_heads, triton.cdiv(launch.rows[-1] * group, launch.lanes)](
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
            FIRST=layer.first_position,
            WINDOW=layer.window or 0,
            SOFT_CAP=float(layer.soft_cap or 0),
            FEWEST_ROWS=launch.rows[0],
            MOST_ROWS=launch.rows[-1],
            LANES=launch.lanes,
            STEP=step,
            RUN=partition.run // step,
            num_stages=3,  # the loads of two steps are in flight while a third is computed
        )
    _merge_parts[rows, layer.heads](
        sums, scales, layout.partials, layer.sinks, out, HEADS=layer.heads, SIZE=layer.head_size, WIDTH=width
    )
    return out


def _launches(rows: int, items: int, group: int, most_lanes: int, partition: Partition) -> list[_Launch]:
    """Decoding fills few lanes and a prompt many, so each has a kernel of its own size. Equal bits need one for all."""
    lanes, few = min(most_lanes, triton.next_power_of_2(TILE * group)), FEWEST_LANES // group
    if partition.fixed_parts or lanes <= FEWEST_LANES:
        return [_Launch(FEWEST_LANES, range(1, partition.tile + 1), items)]
    narrow = _Launch(FEWEST_LANES, range(1, few + 1), items)
    wide = _Launch(lanes, range(few + 1, partition.tile + 1), min(items, partition.most_items(rows // (few + 1))))
    return [launch for launch in (wide, narrow) if launch.rows and launch.rows[0] <= rows]


@triton.jit
def _own_steps(steps: tl.tensor, part: tl.tensor, parts: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """How many of a sequence's first `steps` steps belong to this part."""
    return steps // (parts * RUN) * RUN + tl.minimum(tl.maximum(steps % (parts * RUN) - part * RUN, 0), RUN)


@triton.jit
def _step_keys(index: tl.tensor, part: tl.tensor, parts: tl.tensor, STEP: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """The positions of this part's step of that index."""
    return ((index // RUN * parts + part) * RUN + index % RUN) * STEP + tl.arange(0, STEP)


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
    FIRST: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    FEWEST_ROWS: tl.constexpr,
    MOST_ROWS: tl.constexpr,
    LANES: tl.constexpr,
    STEP: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Takes LANES query heads of the item's rows. They share one key-value head, so its keys are read once.

    Steps start at multiples of STEP, and one whose keys a row cannot see leaves that row's sums as they are. So a
    row's arithmetic does not depend on the other rows of its tile.
    """
    item, kv_head = items + tl.program_id(0) * _FIELDS, tl.program_id(1)
    count = tl.load(item + 1)
    if (count < FEWEST_ROWS) | (count > MOST_ROWS) | (tl.program_id(2) * LANES >= count * GROUP):
        return
    first, table, part, parts = tl.load(item), tables + tl.load(item + 2), tl.load(item + 3), tl.load(item + 4)
    indices, dims = tl.program_id(2) * LANES + tl.arange(0, LANES), tl.arange(0, WIDTH)
    live, inside = indices < count * GROUP, dims[None, :] < SIZE
    rows, heads = (first + indices // GROUP).to(tl.int64), kv_head * GROUP + indices % GROUP
    query = tl.load(queries + (rows * ROW + heads * SIZE)[:, None] + dims[None, :], live[:, None] & inside, 0.0)

    start = tl.load(positions + first)
    own, end = start + indices // GROUP, start + count
    low = _own_steps(tl.maximum(start - WINDOW + 1, 0) // STEP, part, parts, RUN) if WINDOW else 0
    high = _own_steps((end + STEP - 1) // STEP, part, parts, RUN)

    maximum, denominator = tl.full([LANES], _MIN_SCORE, tl.float32), tl.zeros([LANES], tl.float32)
    total = tl.zeros([LANES, WIDTH], tl.float32)
    # Blocks are looked up a step ahead. Triton would otherwise spend the stages on the look-up, and wait for the keys.
    ahead = _step_keys(low, part, parts, STEP, RUN)
    blocks = tl.load(table + ahead // _BLOCK, ahead < end, 0)
    for index in range(low, high):
        tokens, ahead = _step_keys(index, part, parts, STEP, RUN), _step_keys(index + 1, part, parts, STEP, RUN)
        written = tokens < end  # other slots may hold anything, NaN too, so they are not even loaded
        if FIRST:
            written &= tokens >= FIRST
        # In 64 bits: one layer's cache can have more than 2**31 elements.
        slots = blocks.to(tl.int64) * _BLOCK + tokens % _BLOCK
        blocks = tl.load(table + ahead // _BLOCK, ahead < end, 0)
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
