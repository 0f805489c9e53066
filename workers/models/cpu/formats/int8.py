"""Weights rounded to 8 bits, with a bfloat16 scale for each group, against inputs rounded to 16 bits.

An output is one chain of multiply-adds over the groups' exact integer sums.
"""

from tandem.workers.models.cpu.formats.base import PLANES, Packed
from tandem.workers.models.cpu.formats.lines import GROUP, LineFormat, Tile, load_pair, prefetch_distance
from tandem.workers.models.cpu.jit.chip import Chip
from tandem.workers.models.cpu.jit.emit import F32, I8, I16, I32, Function, Pointer, Value, Variable
from tandem.workers.models.cpu.kernels.dot import add_pairs
from tandem.workers.models.cpu.kernels.inputs import CHUNK, Int16Inputs
from tandem.workers.models.cpu.kernels.vector_math import VECTOR, FloatType, max_abs, round_to_int16


class Int8Format(LineFormat):
    inputs, group_lines, column_bytes = Int16Inputs(), GROUP // 2 // PLANES, 2

    def panel_bytes(self, chip: Chip, depth: int) -> tuple[int, int]:
        return depth // GROUP * self.group_bytes(chip), depth // GROUP * 2 * chip.panel

    def store(
        self, f: Function, matrix: Packed, column: Value, depth: Value, values: Pointer, source: FloatType
    ) -> None:
        parts = [source.load(values + at * source.size, VECTOR) for at in range(0, GROUP, VECTOR)]
        # The scale is rounded up to bfloat16 first, so that storing it loses nothing and no weight exceeds 127.
        scale = ((max_abs(parts) / 127 + 1e-30).bits_as(I32) + 0xFFFF) >> 16
        inverse = 1 / (scale << 16).bits_as(F32)
        lines = self.column(matrix, column).skip(depth // GROUP)
        lines.scales.store(scale.to(I16))
        rounded = [round_to_int16(part * inverse).to(I8).bits_as(I16, VECTOR // 2) for part in parts]
        for index, pair in enumerate(pairs.lane(lane) for pairs in rounded for lane in range(VECTOR // 2)):
            lines.line(index // PLANES, index % PLANES).store(pair)

    def load(self, f: Function, matrix: Packed, column: Value, out: Pointer) -> None:
        lines = self.column(matrix, column)
        with f.loop(0, matrix.depth) as depth:
            pair, scale = lines.line(depth // 2 // PLANES, depth // 2 % PLANES), lines.skip(depth // GROUP).scales
            out[depth] = pair[depth % 2].to(F32) * FloatType.BFLOAT16.load(scale)

    def wide_rows(self, chip: Chip) -> int:
        return (chip.registers - 6) // 4

    def multiply_tile(self, f: Function, tile: Tile, rows: int, first: Value, vectors: int) -> None:
        lanes, vector_bytes, row_bytes = f.chip.lanes, f.chip.lanes * self.column_bytes, self.inputs.chunk_bytes
        with f.loop(0, tile.groups) as group:
            line = tile.weights.skip(group).scales + first * vector_bytes
            (line + prefetch_distance(f.chip)).prefetch()
            sums = [[Variable(f.value(0, I32).splat(lanes)) for _ in range(vectors)] for _ in range(rows)]
            # A group's 64 products of 8 and 16 bits cannot overflow 32.
            with f.loop(group * self.group_lines, (group + 1) * self.group_lines) as index:
                tile.prefetch(vectors * vector_bytes)
                for plane in range(PLANES):
                    pairs = tile.weights.line(index, plane) + first * vector_bytes
                    columns = [(pairs + v * vector_bytes).load(2 * lanes).to(I16) for v in range(vectors)]
                    for row in range(rows):
                        pair = (tile.x.cast(I32) + index * PLANES + (row * row_bytes // 4 + plane)).load()
                        for total, column in zip(sums[row], columns, strict=True):
                            total.set(add_pairs(f, total.get(), pair.splat(lanes).bits_as(I16, 2 * lanes), column))
            scales = [s for v in range(0, vectors, 2) for s in load_pair(FloatType.BFLOAT16, line + v * vector_bytes)]
            for row in range(rows):
                row_scale = (tile.x + (row * row_bytes + 2 * CHUNK)).cast(F32)[group]
                for v, (total, scale) in enumerate(zip(sums[row], scales, strict=True)):
                    out = tile.sums + first * lanes + (row * f.chip.panel + v * lanes)
                    out.store(f.fma(total.get().to(F32) * scale, row_scale, out.load(lanes)))
