"""Kernels whose unit is one row. Most write it to `x` as the input of a matrix product."""

from tandem.workers.models.cpu.jit.emit import F32, Function, Value, Variable
from tandem.workers.models.cpu.jit.kernel import Bytes, Float, Floats, Int, Ints, Kernel
from tandem.workers.models.cpu.kernels.inputs import CHUNK, InputFormat
from tandem.workers.models.cpu.kernels.vector_math import VECTOR, exp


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
    """`size` is the width without its padding."""
    row, squares = source + unit * width, Variable(f.floats(0, VECTOR))
    with f.loop(0, width, VECTOR) as depth:
        values = (row + depth).load(VECTOR)
        squares.set(f.fma(values, values, squares.get()))
    scale = 1 / (squares.get().fold(Value.__add__) / size + epsilon).apply("sqrt")
    inputs.write(f, lambda at: (row + at).load(VECTOR) * scale * (weight + at).load(VECTOR), width, x, rows, unit)


@Kernel
def silu_mul(f: Function, inputs: InputFormat, *, unit: Value, source: Floats, width: Int, x: Bytes, rows: Int) -> None:
    """silu(gate) * up, for a row of `width` gates and then `width` ups."""
    row = source + unit * width * 2

    def gated(depth: Value) -> Value:
        gate = (row + depth).load(VECTOR)
        return gate / (exp(0 - gate) + 1) * (row + width + depth).load(VECTOR)

    inputs.write(f, gated, width, x, rows, unit)


@Kernel
def gather(f: Function, *, unit: Value, source: Floats, indices: Ints, width: Int, out: Floats) -> None:
    with f.loop(0, width, VECTOR) as depth:
        (out + unit * width + depth).store((source + indices[unit] * width + depth).load(VECTOR))
