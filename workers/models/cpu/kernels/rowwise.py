"""Kernels whose unit is one row: they normalise or gate it, and lay it out as the input of a product."""

from __future__ import annotations

import math
from collections.abc import Callable

from tandem.workers.models.cpu.jit.emit import F32, I16, I32, Function, Pointer, Value, Variable
from tandem.workers.models.cpu.jit.kernel import Bytes, Float, Floats, Int, Ints, Kernel
from tandem.workers.models.cpu.kernels.layout import CHUNK, GROUP, Format

SPAN = 16  # numbers handled at once, whatever the chip, so that sums have one order everywhere
ROUNDER = 1.5 * 2**23  # adding it leaves a float32's nearest integer in its low bits
LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact


@Kernel
def arrange(f: Function, form: Format, *, unit: Value, source: Floats, width: Int, x: Bytes, rows: Int) -> None:
    _lay_out(f, form, lambda depth: (source + unit * width + depth).load(SPAN), width, x, rows, unit)


@Kernel
def normalize(
    f: Function,
    form: Format,
    *,
    unit: Value,
    source: Floats,
    width: Int,
    size: Float,
    gain: Floats,
    epsilon: Float,
    x: Bytes,
    rows: Int,
) -> None:
    """RMS norm. `size` is the width without its padding."""
    row, squares = source + unit * width, Variable(f.floats(0, SPAN))
    with f.loop(0, width, SPAN) as depth:
        values = (row + depth).load(SPAN)
        squares.set(f.fma(values, values, squares.get()))
    scale = 1 / (squares.get().fold(Value.__add__) / size + epsilon).apply("sqrt")
    _lay_out(f, form, lambda at: (row + at).load(SPAN) * scale * (gain + at).load(SPAN), width, x, rows, unit)


@Kernel
def gate(f: Function, form: Format, *, unit: Value, source: Floats, width: Int, x: Bytes, rows: Int) -> None:
    """silu(g) * u, for a row of `width` g and then `width` u."""
    row = source + unit * width * 2

    def gated(depth: Value) -> Value:
        g = (row + depth).load(SPAN)
        return g / (exp(0 - g) + 1) * (row + width + depth).load(SPAN)

    _lay_out(f, form, gated, width, x, rows, unit)


@Kernel
def gather(f: Function, *, unit: Value, source: Floats, picks: Ints, width: Int, out: Floats) -> None:
    with f.loop(0, width, SPAN) as depth:
        (out + unit * width + depth).store((source + picks[unit] * width + depth).load(SPAN))


def exp(x: Value) -> Value:
    """Within two units in the last place from -80 to 80, and level outside. Every lane takes the same steps."""
    f = x.f
    x = f.floats(80, x.lanes).min(f.floats(-80, x.lanes).max(x))
    shifted = f.fma(x, math.log2(math.e), ROUNDER)
    twos = shifted - ROUNDER
    rest = f.fma(twos, LN2_HIGH - math.log(2), f.fma(twos, -LN2_HIGH, x))
    series = f.floats(1 / math.factorial(7), x.lanes)
    for power in reversed(range(7)):
        series = f.fma(series, rest, 1 / math.factorial(power))
    return series * ((shifted.bits_as(I32) + 127) << 23).bits_as(F32)


def nearest(x: Value) -> Value:
    """The nearest 16-bit integer."""
    return (x + ROUNDER).bits_as(I32).to(I16)


def largest_size(parts: list[Value]) -> Value:
    """The largest absolute value, or NaN if there is one: as integers, floats without a sign keep their order."""
    largest = parts[0].bits_as(I32) & 0x7FFFFFFF
    for part in parts[1:]:
        largest = largest.max(part.bits_as(I32) & 0x7FFFFFFF)
    return largest.fold(Value.max).bits_as(F32)


def _lay_out(
    f: Function, form: Format, values: Callable[[Value], Value], width: Value, x: Pointer, rows: Value, row: Value
) -> None:
    with f.loop(0, width, GROUP if form is Format.INT8 else SPAN) as depth:
        place, within = x + (depth // CHUNK * rows + row) * form.input_bytes, depth % CHUNK
        if form is not Format.INT8:
            (place.cast(F32) + within).store(values(depth))
            return
        parts = [values(depth + offset) for offset in range(0, GROUP, SPAN)]
        scale = largest_size(parts) / 32767 + 1e-30
        inverse = 1 / scale
        (place + 2 * CHUNK).cast(F32)[within // GROUP] = scale
        for index, part in enumerate(parts):
            (place.cast(I16) + within + index * SPAN).store(nearest(part * inverse))
