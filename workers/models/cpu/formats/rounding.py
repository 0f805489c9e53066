"""Rounds float weights to a few bits, with a float16 scale for each 32."""

from __future__ import annotations

from functools import reduce

import torch
from torch import Tensor

from tandem.workers.checkpoint.quantized import BlockQuantized, Blocks, Scheme, Weight
from tandem.workers.models.cpu.jit.chip import Chip
from tandem.workers.models.cpu.jit.emit import F32, I8, I16, I32, Function, Value
from tandem.workers.models.cpu.jit.kernel import Bytes, Int, Kernel
from tandem.workers.models.cpu.jit.program import Program
from tandem.workers.models.cpu.jit.thread_pool import ThreadPool
from tandem.workers.models.cpu.kernels.vector_math import FLOAT_TYPES, ROUNDER, VECTOR, FloatType, max_abs, to_float16

BLOCK = 32
UNIT_BLOCKS = 256
# The codes that a block's largest weight is tried at, relative to the lowest code. Past it, that weight is clipped.
TRIALS = (0.0, -0.6, 0.6, 1.2)


def rounded(weight: Weight, bits: int, chip: Chip, threads: ThreadPool) -> BlockQuantized:
    """Its rows are rounded as they are read."""

    def read(rows: slice) -> Blocks:
        values = weight.detach()[rows] if isinstance(weight, Tensor) else weight.dequantize(rows)
        values = values if values.dtype in FLOAT_TYPES else values.float()
        if missing := -values.shape[1] % BLOCK:
            values = torch.nn.functional.pad(values, (0, missing))
        values, count = values.contiguous(), values.numel() // BLOCK
        codes, scales = torch.empty(values.shape, dtype=torch.uint8), torch.empty(count, dtype=torch.float16)
        program, arrays = Program(chip, threads), {"values": values, "codes": codes, "scales": scales}
        addresses = {name: array.data_ptr() for name, array in arrays.items()}
        program.add(
            round_blocks, FLOAT_TYPES[values.dtype], bits, units=-(-count // UNIT_BLOCKS), count=count, **addresses
        )
        program.run({}, work=8 * values.numel())
        return Blocks(codes[:, : weight.shape[1]], scales.view(len(values), -1))

    return BlockQuantized(Scheme(bits, zero=2 ** (bits - 1)), (weight.shape[0], weight.shape[1]), read)  # type: ignore[arg-type]


@Kernel
def round_blocks(
    f: Function, source: FloatType, bits: int, *, unit: Value, values: Bytes, count: Int, codes: Bytes, scales: Bytes
) -> None:
    """Each trial rounds a block and fits a scale to its codes by least squares. The smallest error wins.

    The stages are separate loops, so that the processor can overlap the blocks of each.
    """
    zero, first = 2 ** (bits - 1), unit * UNIT_BLOCKS
    blocks = (count - first).min(UNIT_BLOCKS)
    inverses, products, squares = (f.stack(F32, UNIT_BLOCKS * size) for size in (1, len(TRIALS), len(TRIALS)))
    rounded_scales = f.stack(I16, UNIT_BLOCKS)

    def weights(block: Value) -> list[Value]:
        start = values + (first + block) * BLOCK * source.size
        return [source.load(start + at * source.size, VECTOR) for at in range(0, BLOCK, VECTOR)]

    def levels(parts: list[Value], inverse: Value) -> list[Value]:
        return [(f.fma(part, inverse, ROUNDER) - ROUNDER).max(-zero).min(zero - 1) for part in parts]

    def dot(a: list[Value], b: list[Value]) -> Value:
        return f.fma(a[1], b[1], a[0] * b[0]).fold(Value.__add__)

    with f.loop(0, blocks) as block:
        size = max_abs(parts := weights(block))
        # There is one more negative level than positive ones, so the scale's sign gives it to the largest weight.
        is_negative = reduce(Value.max, parts).fold(Value.max) < size
        inverses[block] = is_negative.where(f.value(1, F32), -1) / (size + 1e-30)
    for trial, shift in enumerate(TRIALS):
        with f.loop(0, blocks) as block:
            tried = levels(parts := weights(block), inverses[block] * (zero + shift))
            products[trial * UNIT_BLOCKS + block] = dot(parts, tried)
            squares[trial * UNIT_BLOCKS + block] = dot(tried, tried)
    with f.loop(0, blocks, VECTOR) as block:
        best, scale = f.floats(0, VECTOR), (inverses + block).load(VECTOR) * 0  # a NaN among the weights stays
        for trial in range(len(TRIALS)):
            product, square = ((sums + trial * UNIT_BLOCKS + block).load(VECTOR) for sums in (products, squares))
            fitted = product / square.max(1)
            better = fitted * product > best
            best, scale = better.where(fitted * product, best), better.where(fitted, scale)
        (rounded_scales + block).store(to_float16(scale))
        (inverses + block).store(1 / (FloatType.FLOAT16.load(rounded_scales + block, VECTOR) + 1e-30))
    with f.loop(0, blocks) as block:
        scales.cast(I16)[first + block] = rounded_scales[block]
        for index, part in enumerate(levels(weights(block), inverses[block])):
            (codes + (first + block) * BLOCK + index * VECTOR).store((part.to(I32) + zero).to(I8))
