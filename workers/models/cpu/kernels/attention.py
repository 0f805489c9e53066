"""Attention over the paged KV cache.

A page is one block of one key-value head of one layer: keys as [depth, token], so that a vector holds the scores of
a block's tokens, then values as [token, depth]. A query's scores, their sum and its output are each added up in order
of position, so its bits do not depend on the queries that share its tile.
"""

import math
from dataclasses import dataclass

from tandem.workers.models.base import BLOCK_SIZE
from tandem.workers.models.cpu.jit.emit import F32, I32, Function, Pointer, Value, Variable, vector
from tandem.workers.models.cpu.jit.kernel import Bytes, Float, Floats, Int, Ints, Kernel
from tandem.workers.models.cpu.jit.memory import CACHE_LINE, round_up
from tandem.workers.models.cpu.kernels.vector_math import VECTOR, FloatType, exp

TILE_QUERIES = 6  # queries that share one pass over the keys and values
SCORES_PER_BLOCK = TILE_QUERIES * BLOCK_SIZE
STREAMS = 4  # blocks that are being fetched at any time, a part of each
MIN_SCORE = -60.0  # a score this far below the best gets weight 0; its products could be slow subnormals


def page_size(head_size: int) -> int:
    return 2 * BLOCK_SIZE * round_up(head_size, VECTOR)


@Kernel
def rotate(
    f: Function,
    head_size: int,
    *,
    unit: Value,
    qkv: Floats,
    width: Int,
    heads: Int,
    kv_heads: Int,
    positions: Ints,
    cos_sin_cache: Floats,
    norm_weight: Floats,
    epsilon: Float,
) -> None:
    """Rotate one row's queries and keys by their position, after an RMS norm per head if there is a `norm_weight`."""
    half = head_size // 2
    cos, sin = ((cos_sin_cache + positions[unit] * head_size + offset).load(half) for offset in (0, half))
    with f.loop(0, heads + kv_heads) as head:
        place = qkv + unit * width + head * head_size
        with f.when(norm_weight.is_set()):
            values, squares = place.load(head_size), Variable(f.value(0, F32))
            with f.loop(0, head_size) as depth:
                squares.set(f.fma(place[depth], place[depth], squares.get()))
            weight = (norm_weight + (head < heads).where(f.value(0), head_size)).load(head_size)
            place.store(values * (1 / (squares.get() / head_size + epsilon).apply("sqrt")) * weight)
        low, high = place.load(half), (place + half).load(half)
        place.store(low * cos - high * sin)
        (place + half).store(high * cos + low * sin)


@Kernel
def store_kv(
    f: Function,
    head_size: int,
    kind: FloatType,
    *,
    unit: Value,
    qkv: Floats,
    width: Int,
    heads: Int,
    kv_heads: Int,
    positions: Ints,
    starts: Ints,
    tables: Ints,
    table_width: Int,
    cache: Bytes,
    block_size: Int,
    layer_offset: Int,
) -> None:
    """Store the keys and values of one head of one span."""
    span, head, padded = unit // kv_heads, unit % kv_heads, round_up(head_size, VECTOR)
    keys = kind.typed(f.stack(F32, padded))
    with f.loop(starts[span], starts[span + 1]) as row:
        block, slot = tables[span * table_width + positions[row] // BLOCK_SIZE], positions[row] % BLOCK_SIZE
        page = kind.typed(cache) + block * block_size + layer_offset + head * page_size(head_size)
        key = qkv + row * width + (heads + head) * head_size
        keys.store(kind.narrow(key.load(head_size)))
        with f.loop(0, head_size) as depth:
            page[depth * BLOCK_SIZE + slot] = keys[depth]
        (page + (slot + BLOCK_SIZE) * padded).store(kind.narrow((key + kv_heads * head_size).load(head_size)))


@dataclass(frozen=True)
class Context:
    """The tokens that any query of a tile sees: positions `first` to `last`, both included."""

    kind: FloatType
    pages: Pointer
    half: int  # numbers in a page's keys, and of its values
    block_size: Value
    table: Pointer
    first: Value
    last: Value
    scores: Pointer  # [block, query, token]

    def page(self, block: Value) -> Pointer:
        return self.pages + self.table[block.min(self.last // BLOCK_SIZE)] * self.block_size

    def prefetches(self, block: Value, *, values: bool) -> list[Pointer]:
        """The parts of the next few blocks to fetch during this one. The first values come after the last keys."""
        (first, end), parts = self.blocks, []
        for distance in range(1, STREAMS + 1):
            later = block + distance
            if values:
                start = self.page(later) + self.half
            else:
                wraps = later >= end
                start = self.page(wraps.where(later - end + first, later)) + wraps.where(end.f.value(self.half), 0)
            parts.append(start + (STREAMS - distance) * self.half // STREAMS)
        return parts

    @property
    def blocks(self) -> tuple[Value, Value]:
        return self.first // BLOCK_SIZE, self.last // BLOCK_SIZE + 1


@Kernel
def attend(
    f: Function,
    head_size: int,
    kind: FloatType,
    *,
    unit: Value,
    thread: Value,
    qkv: Floats,
    width: Int,
    heads: Int,
    kv_heads: Int,
    positions: Ints,
    starts: Ints,
    tables: Ints,
    table_width: Int,
    cache: Bytes,
    block_size: Int,
    layer_offset: Int,
    splits: Int,
    scratch: Floats,
    scale: Float,
    window: Int,
    first_position: Int,
    soft_cap: Float,
    sinks: Floats,
    out: Floats,
    out_width: Int,
) -> None:
    """Every `splits`-th tile of the queries of one span for one key-value head."""
    span, kv_head, group = unit // splits // kv_heads, unit // splits % kv_heads, heads // kv_heads
    padded, total = round_up(head_size, VECTOR), (starts[span + 1] - starts[span]) * group
    queries, outputs = (f.stack(F32, TILE_QUERIES * padded) for _ in range(2))
    totals = f.stack(F32, TILE_QUERIES)

    def locate(query: Value) -> tuple[Value, Value]:
        return starts[span] + query // group, kv_head * group + query % group

    with f.loop(unit % splits * TILE_QUERIES, total, splits * TILE_QUERIES) as start:
        count = (total - start).min(TILE_QUERIES)
        context = Context(
            kind=kind,
            pages=kind.typed(cache) + layer_offset + kv_head * page_size(head_size),
            half=BLOCK_SIZE * padded,
            block_size=block_size,
            table=tables + span * table_width,
            first=(positions[locate(start)[0]] - window + 1).max(first_position),
            last=positions[locate(start + count - 1)[0]],
            scores=scratch + thread * table_width * SCORES_PER_BLOCK,
        )
        with f.loop(0, count) as query:
            row, head = locate(start + query)
            (queries + query * padded).store((qkv + row * width + head * head_size).load(head_size))
            (outputs + query * padded).store(f.floats(0, padded))
        for size in f.each_case(count, range(1, TILE_QUERIES + 1)):
            _score(f, context, head_size, queries, size)
        with f.loop(0, count) as query:
            row, head = locate(start + query)
            sink = Variable(f.value(-math.inf, F32))
            with f.when(sinks.is_set()):
                sink.set(sinks[head])
            visible = window.min(positions[row] + 1 - first_position)
            totals[query] = _softmax(f, context, query, positions[row], visible, scale, soft_cap, sink.get())
        for size in f.each_case(count, range(1, TILE_QUERIES + 1)):
            _add_values(f, context, padded, outputs, size)
        with f.loop(0, count) as query:
            row, head = locate(start + query)
            (out + row * out_width + head * head_size).store((outputs + query * padded).load(head_size) / totals[query])


def _score(f: Function, context: Context, head_size: int, queries: Pointer, count: int) -> None:
    padded, unroll = round_up(head_size, VECTOR), math.gcd(head_size, STREAMS * 4 // context.kind.size)
    with f.loop(*context.blocks) as block:
        keys, prefetches = context.page(block), context.prefetches(block, values=False)
        sums = [Variable(f.floats(0, BLOCK_SIZE)) for _ in range(count)]
        with f.loop(0, head_size, unroll) as start:
            for part in prefetches:
                (part + start * (BLOCK_SIZE // STREAMS)).prefetch()
            for step in range(unroll):
                column = context.kind.load(keys + start * BLOCK_SIZE + step * BLOCK_SIZE, BLOCK_SIZE)
                for query, total in enumerate(sums):
                    total.set(f.fma(column, (queries + start)[query * padded + step], total.get()))
        for query, total in enumerate(sums):
            (context.scores + block * SCORES_PER_BLOCK + query * BLOCK_SIZE).store(total.get())


def _softmax(
    f: Function,
    context: Context,
    query: Value,
    position: Value,
    window: Value,
    scale: Value,
    soft_cap: Value,
    sink: Value,
) -> Value:
    """Turn one query's scores into weights, and return their sum. A masked slot's contents have no effect."""
    scores = context.scores + query * BLOCK_SIZE
    slots = Value(f, vector(I32, BLOCK_SIZE)(list(range(BLOCK_SIZE))))
    best = Variable(sink.splat(BLOCK_SIZE))
    with f.loop(*context.blocks) as block:
        place = scores + block * SCORES_PER_BLOCK
        score = Variable(place.load(BLOCK_SIZE) * scale)
        with f.when(soft_cap > 0):
            score.set((1 - 2 / (exp(score.get() * (2 / soft_cap)) + 1)) * soft_cap)  # tanh
        age = (position - block * BLOCK_SIZE).to(I32) - slots
        visible = ((age >= 0) & (age < window.to(I32))).where(score.get(), -math.inf)
        place.store(visible)
        best.set(best.get().max(visible))
    top, total = best.get().fold(Value.max), Variable(f.floats(0, BLOCK_SIZE))

    def weight(score: Value) -> Value:
        return (score - top < MIN_SCORE).where(f.floats(0, score.lanes), exp(score - top))

    with f.loop(*context.blocks) as block:
        place = scores + block * SCORES_PER_BLOCK
        weights = weight(place.load(BLOCK_SIZE))
        place.store(weights)
        total.set(total.get() + weights)
    return total.get().fold(Value.__add__) + weight(sink)


def _add_values(f: Function, context: Context, padded: int, outputs: Pointer, count: int) -> None:
    """Add up the weighted values. It reads only slots that were written: zero times a stale NaN would be NaN."""
    capacity = (f.chip.registers - 4) * f.chip.lanes // count
    step = max(
        size for size in (VECTOR, 2 * VECTOR, 4 * VECTOR) if size == VECTOR or (size <= capacity and padded % size == 0)
    )

    def add(sums: list[Variable], values: Pointer, weights: Pointer, slot: Value) -> None:
        value = context.kind.load(values + slot * padded, step)
        for query, total in enumerate(sums):
            total.set(f.fma(value, (weights + slot)[query * BLOCK_SIZE], total.get()))

    with f.loop(*context.blocks) as block:
        values, prefetches = context.page(block) + context.half, context.prefetches(block, values=True)
        weights = context.scores + block * SCORES_PER_BLOCK
        first = (context.first - block * BLOCK_SIZE).max(0)
        end = (context.last + 1 - block * BLOCK_SIZE).min(BLOCK_SIZE)
        with f.loop(0, padded, step) as depth:
            places = [outputs + depth + query * padded for query in range(count)]
            sums = [Variable(place.load(step)) for place in places]
            run = min(
                BLOCK_SIZE, max(1, STREAMS * CACHE_LINE // (step * context.kind.size))
            )  # slots to a line of each part
            whole = (end - first).equals(BLOCK_SIZE)
            with f.when(whole), f.loop(0, BLOCK_SIZE, run) as start:
                for part in prefetches:
                    (part + (depth * BLOCK_SIZE + start * step) // STREAMS).prefetch()
                for offset in range(run):
                    add(sums, values + depth, weights, start + offset)
            with f.loop(whole.where(end, first), end) as slot:
                add(sums, values + depth, weights, slot)
            for place, total in zip(places, sums, strict=True):
                place.store(total.get())
