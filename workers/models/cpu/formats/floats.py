"""Weights as they are stored: float32, float16 or bfloat16.

An output is the sum, in order, of one chain of multiply-adds for each chunk of depth.
"""

from dataclasses import dataclass

from tandem.workers.models.cpu.formats.base import PLANES, Packed
from tandem.workers.models.cpu.formats.lines import GROUP, LineFormat, Tile, load_pair
from tandem.workers.models.cpu.jit.chip import Chip
from tandem.workers.models.cpu.jit.emit import F32, I16, I32, Function, Pointer, Value, Variable
from tandem.workers.models.cpu.kernels.inputs import CHUNK, FloatInputs
from tandem.workers.models.cpu.kernels.vector_math import FloatType


@dataclass(frozen=True)
class FloatFormat(LineFormat):
    kind: FloatType
    inputs, group_lines = FloatInputs(), GROUP // PLANES

    @property
    def column_bytes(self) -> int:  # type: ignore[override]
        return self.kind.size

    def panel_bytes(self, chip: Chip, depth: int) -> tuple[int, int]:
        return depth // GROUP * self.group_bytes(chip), 0

    def store(
        self, f: Function, matrix: Packed, column: Value, depth: Value, values: Pointer, source: FloatType
    ) -> None:
        lines = self.column(matrix, column, interleaved=self.kind is FloatType.BFLOAT16).skip(depth // GROUP)
        for at in range(GROUP):
            lines.line(at // PLANES, at % PLANES).store((values.cast(I32 if source.size == 4 else I16) + at).load())

    def load(self, f: Function, matrix: Packed, column: Value, out: Pointer) -> None:
        lines = self.column(matrix, column, interleaved=self.kind is FloatType.BFLOAT16)
        with f.loop(0, matrix.depth) as depth:
            out[depth] = self.kind.load(lines.line(depth // PLANES, depth % PLANES))

    def wide_rows(self, chip: Chip) -> int:
        # Each row takes four sums and its input, and one register is left for the weights. That is worth the last
        # register: three rows by two vectors are too few chains for two multipliers with a latency of four cycles.
        return (chip.registers - 1) // 5

    def multiply_tile(self, f: Function, tile: Tile, rows: int, first: Value, vectors: int) -> None:
        lanes, vector_bytes = f.chip.lanes, f.chip.lanes * self.kind.size
        sums = [[Variable(f.floats(0, lanes)) for _ in range(vectors)] for _ in range(rows)]
        few_registers, zero = vectors == 4 and (rows + 1) * vectors + 2 > f.chip.registers, f.value(0).opaque()
        with f.loop(0, tile.groups * self.group_lines) as index:
            tile.prefetch(vectors * vector_bytes)
            for plane in range(PLANES):
                line = tile.weights.line(index, plane) + first * vector_bytes
                pairs = [line + v * vector_bytes for v in range(0, vectors, 2)]
                inputs = tile.x.cast(F32) + index * PLANES + plane
                if few_registers:
                    # One column at a time. Otherwise LLVM would read a pair once and keep it in a second register.
                    values = [inputs[row * CHUNK].splat(lanes) for row in range(rows)]
                    for v in range(vectors):
                        column = load_pair(self.kind, pairs[v // 2] + zero * (v % 2))[v % 2]
                        for own, value in zip(sums, values, strict=True):
                            own[v].set(f.fma(value, column, own[v].get()))
                else:
                    columns = [column for pair in pairs for column in load_pair(self.kind, pair)]
                    for row in range(rows):
                        value = inputs[row * CHUNK].splat(lanes)
                        for total, column in zip(sums[row], columns, strict=True):
                            total.set(f.fma(value, column, total.get()))
        for row in range(rows):
            for v, total in enumerate(sums[row]):
                out = tile.sums + first * lanes + (row * f.chip.panel + v * lanes)
                out.store(out.load(lanes) + total.get())
