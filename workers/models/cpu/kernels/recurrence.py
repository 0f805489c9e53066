"""A `RecurrentLayer`: its convolution, and its recurrence.

The recurrence goes row by row, with the same steps for a prompt as for one token, so a row's bits do not depend on
where its sequence was cut. A head's columns are independent: a unit takes a tile of them, which stays in the L1 cache
for all of a span's rows. A slot's matrices are [head, tile, key_size, columns].
"""

import math
from typing import NamedTuple

from tandem.workers.models.cpu.jit.emit import F32, Function, Pointer, Value, Variable
from tandem.workers.models.cpu.jit.kernel import Floats, Int, Ints, Kernel
from tandem.workers.models.cpu.kernels.vector_math import VECTOR, exp
from tandem.workers.models.recurrent.state import NORM_EPSILON

TILE_COLUMNS = 32


class Shape(NamedTuple):
    """What the kernels are compiled for."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int
    delta_rule: bool

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.heads * self.value_size

    @property
    def width(self) -> int:
        return self.channels + 2 * self.heads

    @property
    def columns(self) -> int:
        return math.gcd(self.value_size, TILE_COLUMNS)

    @property
    def tiles(self) -> int:
        """Of all heads."""
        return self.heads * self.value_size // self.columns


@Kernel
def convolve(
    f: Function, shape: Shape, *, unit: Value, table: Floats, windows: Ints, weight: Floats, bias: Floats, qkv: Floats
) -> None:
    """One scan row's queries, keys and values."""
    taps = [table + windows[unit * shape.taps + tap] * shape.width for tap in range(shape.taps)]
    row, lanes = qkv + unit * shape.channels, math.gcd(shape.channels, VECTOR)
    with f.loop(0, shape.channels, lanes) as channel:
        total = (bias + channel).load(lanes)
        for tap, inputs in enumerate(taps):
            total = f.fma((inputs + channel).load(lanes), (weight + tap * shape.channels + channel).load(lanes), total)
        (row + channel).store(total / (exp(0 - total) + 1))
    if shape.delta_rule:
        for first, length in ((0, shape.key_size**-0.5), (shape.keys, 1.0)):
            with f.loop(first, first + shape.keys, shape.key_size) as head:
                _normalize(f, row + head, shape.key_size, length)


def _normalize(f: Function, values: Pointer, size: int, length: float) -> None:
    lanes = math.gcd(size, VECTOR)
    squares = Variable(f.floats(0, lanes))
    with f.loop(0, size, lanes) as depth:
        part = (values + depth).load(lanes)
        squares.set(f.fma(part, part, squares.get()))
    scale = length / (squares.get().fold(Value.__add__) + NORM_EPSILON).apply("sqrt")
    with f.loop(0, size, lanes) as depth:
        (values + depth).store((values + depth).load(lanes) * scale)


@Kernel
def scan(
    f: Function,
    shape: Shape,
    *,
    unit: Value,
    table: Floats,
    windows: Ints,
    qkv: Floats,
    skip: Floats,
    sources: Ints,
    segments: Ints,
    bounds: Ints,
    saves: Ints,
    matrices: Floats,
    slot_size: Int,
    out: Floats,
) -> None:
    """One tile of one span."""
    columns, size = shape.columns, shape.key_size * shape.columns
    span, tile = unit // shape.tiles, unit % shape.tiles
    head = tile * columns // shape.value_size
    state, tiles = f.stack(F32, size), matrices + tile * size
    with f.when(sources[span] < 0), f.loop(0, size, columns) as at:
        (state + at).store(f.floats(0, columns))
    with f.when(sources[span] >= 0):
        _copy(f, tiles + sources[span] * slot_size, state, size, columns)
    with f.loop(segments[span], segments[span + 1]) as segment:
        with f.loop(bounds[segment], bounds[segment + 1]) as row:
            query = qkv + row * shape.channels + head // (shape.heads // shape.key_heads) * shape.key_size
            value = (qkv + row * shape.channels + 2 * shape.keys + tile * columns).load(columns)
            gates = table + windows[(row + 1) * shape.taps - 1] * shape.width + shape.channels + head
            result = _take_row(f, shape, state, query, value, exp(gates[0].splat(columns)), gates[shape.heads])
            (out + (row * shape.tiles + tile) * columns).store(f.fma(value, skip[head], result))
        with f.when(saves[segment] >= 0):
            _copy(f, state, tiles + saves[segment] * slot_size, size, columns)


def _take_row(
    f: Function, shape: Shape, state: Pointer, query: Pointer, value: Value, decay: Value, beta: Value
) -> Value:
    """Update the tile, and return query @ S."""
    columns, key = shape.columns, query + shape.keys
    if shape.delta_rule:
        recalled = Variable(f.floats(0, columns))
        with f.loop(0, shape.key_size) as depth:
            recalled.set(f.fma((state + depth * columns).load(columns), key[depth], recalled.get()))
        value = value - recalled.get() * decay
    update, result = value * beta, Variable(f.floats(0, columns))
    with f.loop(0, shape.key_size) as depth:
        place = state + depth * columns
        updated = f.fma(place.load(columns), decay, update * key[depth])
        place.store(updated)
        result.set(f.fma(updated, query[depth], result.get()))
    return result.get()


def _copy(f: Function, source: Pointer, target: Pointer, size: int, lanes: int) -> None:
    with f.loop(0, size, lanes) as at:
        (target + at).store((source + at).load(lanes))
