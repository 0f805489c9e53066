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
    """Each trial rounds the block and fits a scale to its codes by least squares. The smallest error wins."""
    zero = 2 ** (bits - 1)

    def total(parts: list[Value]) -> Value:
        return reduce(Value.__add__, parts).fold(Value.__add__)

    def levels(parts: list[Value], inverse: Value) -> list[Value]:
        return [(f.fma(part, inverse, ROUNDER) - ROUNDER).max(-zero).min(zero - 1) for part in parts]

    with f.loop(unit * UNIT_BLOCKS, (unit * UNIT_BLOCKS + UNIT_BLOCKS).min(count)) as block:
        parts = [source.load(values + (block * BLOCK + at) * source.size, VECTOR) for at in range(0, BLOCK, VECTOR)]
        size = max_abs(parts) + 1e-30
        # There is one more negative level than positive ones, so the scale's sign gives it to the largest weight.
        per_level = (reduce(Value.max, parts).fold(Value.max) < size - 1e-30).where(1 / size, -1 / size)
        best, scale = f.value(0, F32), size * 0  # a NaN among the weights stays in the scale
        for shift in TRIALS:
            trial = levels(parts, per_level * (zero + shift))
            along, squares = total([a * b for a, b in zip(parts, trial, strict=True)]), total([a * a for a in trial])
            fitted = along / squares.max(1)
            better = fitted * along > best
            best, scale = better.where(fitted * along, best), better.where(fitted, scale)
        stored = scales + 2 * block
        stored.cast(I16).store(to_float16(scale.splat(1)))
        for index, part in enumerate(levels(parts, 1 / (FloatType.FLOAT16.load(stored) + 1e-30))):
            (codes + block * BLOCK + index * VECTOR).store((part.to(I32) + zero).to(I8))
