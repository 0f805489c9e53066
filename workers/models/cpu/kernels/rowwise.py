"""Kernels whose unit is one row. Most write it to `x` as the input of a matrix product."""

from collections.abc import Callable

from tandem.workers.models.cpu.jit.emit import F32, Function, Pointer, Value, Variable
from tandem.workers.models.cpu.jit.kernel import Bytes, Float, Floats, Int, Ints, Kernel
from tandem.workers.models.cpu.kernels.inputs import CHUNK, InputFormat
from tandem.workers.models.cpu.kernels.vector_math import VECTOR, gelu, silu


@Kernel
def copy(f: Function, inputs: InputFormat, *, unit: Value, source: Floats, width: Int, x: Bytes, rows: Int) -> None:
    inputs.write(f, lambda depth: (source + unit * width + depth).load(VECTOR), width, x, rows, unit)


@Kernel
def reorder(
    f: Function, inputs: InputFormat, *, unit: Value, source: Floats, order: Ints, width: Int, x: Bytes, rows: Int
) -> None:
    """Depth i of the result is depth order[i] of `source`, which is laid out as `FloatInputs`."""
    values = f.stack(F32, VECTOR)

    def gathered(depth: Value) -> Value:
        with f.loop(0, VECTOR) as lane:
            index = order[depth + lane]
            values[lane] = source[(index // CHUNK * rows + unit) * CHUNK + index % CHUNK]
        return values.load(VECTOR)

    inputs.write(f, gathered, width, x, rows, unit)


@Kernel
def rms_norm(
    f: Function,
    inputs: InputFormat,
    *,
    unit: Value,
    source: Floats,
    width: Int,
    size: Float,
    weight: Floats,
    epsilon: Float,
    x: Bytes,
    rows: Int,
) -> None:
    inputs.write(f, _normed(f, source + unit * width, width, size, weight, epsilon), width, x, rows, unit)


@Kernel
def add_normed(
    f: Function, *, unit: Value, source: Floats, width: Int, size: Float, weight: Floats, epsilon: Float, out: Floats
) -> None:
    normed = _normed(f, source + unit * width, width, size, weight, epsilon)
    with f.loop(0, width, VECTOR) as depth:
        place = out + unit * width + depth
        place.store(place.load(VECTOR) + normed(depth))


@Kernel
def place_normed(
    f: Function,
    *,
    unit: Value,
    source: Floats,
    width: Int,
    size: Float,
    weight: Floats,
    epsilon: Float,
    out: Floats,
    out_width: Int,
    first: Int,
    count: Int,
) -> None:
    """The norm's `count` numbers become the columns of `out` from `first` on. No other column is written."""
    normed, last = _normed(f, source + unit * width, width, size, weight, epsilon), f.stack(F32, VECTOR)
    place, whole = out + unit * out_width + first, count // VECTOR * VECTOR
    with f.loop(0, whole, VECTOR) as depth:
        (place + depth).store(normed(depth))
    with f.when(whole < count):
        last.store(normed(whole))
        with f.loop(whole, count) as depth:
            place[depth] = last[depth - whole]


@Kernel
def silu_mul(f: Function, inputs: InputFormat, *, unit: Value, source: Floats, width: Int, x: Bytes, rows: Int) -> None:
    inputs.write(f, _gated(silu, source + unit * width * 2, width), width, x, rows, unit)


@Kernel
def gelu_mul(f: Function, inputs: InputFormat, *, unit: Value, source: Floats, width: Int, x: Bytes, rows: Int) -> None:
    inputs.write(f, _gated(gelu, source + unit * width * 2, width), width, x, rows, unit)


@Kernel
def scale(f: Function, *, unit: Value, source: Floats, width: Int, factor: Float, out: Floats) -> None:
    with f.loop(0, width, VECTOR) as depth:
        (out + unit * width + depth).store((source + unit * width + depth).load(VECTOR) * factor)


@Kernel
def gather(f: Function, *, unit: Value, source: Floats, indices: Ints, width: Int, out: Floats) -> None:
    with f.loop(0, width, VECTOR) as depth:
        (out + unit * width + depth).store((source + indices[unit] * width + depth).load(VECTOR))


@Kernel
def scatter(f: Function, *, unit: Value, source: Floats, indices: Ints, width: Int, out: Floats) -> None:
    with f.loop(0, width, VECTOR) as depth:
        (out + indices[unit] * width + depth).store((source + unit * width + depth).load(VECTOR))


def _normed(
    f: Function, row: Pointer, width: Value, size: Value, weight: Pointer, epsilon: Value
) -> Callable[[Value], Value]:
    """A row's RMS norm, by depth. `size` is the width without its padding."""
    squares = Variable(f.floats(0, VECTOR))
    with f.loop(0, width, VECTOR) as depth:
        values = (row + depth).load(VECTOR)
        squares.set(f.fma(values, values, squares.get()))
    inverse = 1 / (squares.get().fold(Value.__add__) / size + epsilon).apply("sqrt")
    return lambda at: (row + at).load(VECTOR) * inverse * (weight + at).load(VECTOR)


def _gated(activation: Callable[[Value], Value], row: Pointer, width: Value) -> Callable[[Value], Value]:
    """activation(gate) * up by depth, for a row of `width` gates and then `width` ups."""
    return lambda at: activation((row + at).load(VECTOR)) * (row + width + at).load(VECTOR)
