"""FP8 (E4M3) weights, a byte each, widened exactly in registers, against float32 inputs.

An output is one chain of multiply-adds over its blocks: a block's own chain, times its float32 scale.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tandem.workers.checkpoint.quantized import Float8
from tandem.workers.models.cpu.formats.base import PADDING, PLANES, Packed, pad_rows
from tandem.workers.models.cpu.formats.lines import GROUP, LineFormat, Lines, Tile, prefetch_distance
from tandem.workers.models.cpu.jit.chip import Chip
from tandem.workers.models.cpu.jit.emit import F16, F32, I16, I32, Function, Pointer, Value, Variable
from tandem.workers.models.cpu.jit.kernel import Bytes, Floats, Int, Kernel
from tandem.workers.models.cpu.kernels.inputs import CHUNK, FloatInputs
from tandem.workers.models.cpu.kernels.vector_math import FloatType

PACK_WEIGHTS = 2**21  # read from a checkpoint at a time
BIAS = 2.0**8  # a code's fields, read as a float16's, give its value divided by this. The scales make up for it.


class _ScaledLines(Lines):
    """Its scales are one line of float32 for each block."""

    form: Float8Format

    def skip(self, groups: Value) -> Lines:
        scales = self.scales + groups * GROUP // self.form.block * (4 * groups.f.chip.panel)
        return _ScaledLines(self.form, super().skip(groups).first, self.plane, scales)


@dataclass(frozen=True)
class Float8Format(LineFormat):
    block: int  # inputs with one scale. It divides CHUNK.
    inputs, group_lines, column_bytes = FloatInputs(), GROUP // PLANES, 1

    def panel_bytes(self, chip: Chip, depth: int) -> tuple[int, int]:
        return depth // GROUP * self.group_bytes(chip), -(-depth // self.block) * 4 * chip.panel

    def blocks(self, depth: Value) -> Value:
        return (depth + (self.block - 1)) // self.block

    def panel(self, matrix: Packed, panel: Value) -> Lines:
        scales = matrix.data + matrix.plane * PLANES + panel * self.blocks(matrix.depth) * (4 * panel.f.chip.panel)
        return _ScaledLines(self, super().panel(matrix, panel).first, matrix.plane, scales)

    def scale(self, matrix: Packed, column: Value, block: Value) -> Pointer:
        width = column.f.chip.panel
        return self.panel(matrix, column // width).scales.cast(F32) + block * width + column % width

    def pack(self, run: Callable[..., None], weight: Float8, start: int, depth: int) -> None:  # type: ignore[override]
        batch = max(1, PACK_WEIGHTS // depth // PADDING) * PADDING
        for first in range(0, len(weight), batch):
            blocks = weight.read(slice(first, min(first + batch, len(weight))))
            codes, scales = pad_rows(blocks.codes, depth), pad_rows(blocks.scales * BIAS, -(-depth // self.block))
            sources = {"codes": codes.data_ptr(), "scales": scales.data_ptr()}
            run(pack_float8, self, units=-(-len(codes) // PADDING), count=len(codes), start=start + first, **sources)

    def store(
        self, f: Function, matrix: Packed, column: Value, depth: Value, values: Pointer, source: FloatType | None = None
    ) -> None:
        lines = self.column(matrix, column).skip(depth // GROUP)
        for at in range(GROUP):
            lines.line(at // PLANES, at % PLANES).store((values + at).load())

    def load(self, f: Function, matrix: Packed, column: Value, out: Pointer) -> None:
        lines = self.column(matrix, column)
        with f.loop(0, matrix.depth) as depth:
            code = lines.line(depth // PLANES, depth % PLANES).load()
            out[depth] = _widen(code) * self.scale(matrix, column, depth // self.block).load()

    def wide_rows(self, chip: Chip) -> int:
        return (chip.registers - 6) // 4

    def multiply_tile(self, f: Function, tile: Tile, rows: int, first: Value, vectors: int) -> None:
        lanes, block_lines, end = f.chip.lanes, self.block // PLANES, tile.groups * self.group_lines
        with f.loop(0, end, block_lines) as start:
            scales = tile.weights.scales.cast(F32) + start // block_lines * f.chip.panel + first * lanes
            for v in range(vectors):
                (scales + (v * lanes + prefetch_distance(f.chip))).prefetch()
            sums = [[Variable(f.floats(0, lanes)) for _ in range(vectors)] for _ in range(rows)]
            with f.loop(start, (start + block_lines).min(end)) as index:
                tile.prefetch(vectors * lanes)
                for plane in range(PLANES):
                    line = tile.weights.line(index, plane) + first * lanes
                    pairs = [_widen((line + v * lanes).load(2 * lanes)) for v in range(0, vectors, 2)]
                    columns = [pair.shuffle(range(at, at + lanes)) for pair in pairs for at in (0, lanes)]
                    for row in range(rows):
                        value = tile.x.cast(F32)[index * PLANES + (row * CHUNK + plane)].splat(lanes)
                        for total, column in zip(sums[row], columns, strict=True):
                            total.set(f.fma(value, column, total.get()))
            for row in range(rows):
                for v, total in enumerate(sums[row]):
                    out = tile.sums + first * lanes + (row * f.chip.panel + v * lanes)
                    out.store(f.fma(total.get(), (scales + v * lanes).load(lanes), out.load(lanes)))


def _widen(codes: Value) -> Value:
    """Codes as float32, divided by BIAS. Going through float16 keeps the subnormal ones off the chip's slow path."""
    chip = codes.f.chip
    if chip.has("f16c") or not chip.is_x86:
        return ((codes.to(I16) << 7) & ~0x4000).bits_as(F16).to(F32)
    return ((codes.to(I32) << 20) & ~0x78000000).bits_as(F32) * (2.0**120 / BIAS)


@Kernel
def pack_float8(
    f: Function,
    form: Float8Format,
    *,
    unit: Value,
    codes: Bytes,
    scales: Floats,
    count: Int,
    weights: Bytes,
    plane: Int,
    depth: Int,
    start: Int,
) -> None:
    """Store PADDING of the `count` rows of `codes` and `scales` as columns, from column `start` on."""
    matrix, blocks = Packed(weights, plane, depth), form.blocks(depth)
    first, last = unit * PADDING, (unit * PADDING + PADDING).min(count)
    with f.loop(0, depth, GROUP) as at, f.loop(first, last) as row:
        form.store(f, matrix, start + row, at, codes + row * depth + at)
    with f.loop(first, last) as row, f.loop(0, blocks) as block:
        form.scale(matrix, start + row, block).store(scales[row * blocks + block])
