"""The layout and the tiling that float and int8 weights share.

A line is one depth of one panel (for int8, two depths). The lines, panel after panel, go to the planes in rotation.
Tiles and threads decide when a term is added, never in what order.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tandem.workers.models.cpu.formats.base import PADDING, PLANES, Packed, WeightFormat, pad_rows
from tandem.workers.models.cpu.jit.chip import Chip
from tandem.workers.models.cpu.jit.emit import F32, I32, Function, Pointer, Value, Variable
from tandem.workers.models.cpu.jit.kernel import Bytes, Int, Kernel
from tandem.workers.models.cpu.jit.memory import CACHE_LINE
from tandem.workers.models.cpu.kernels.inputs import CHUNK
from tandem.workers.models.cpu.kernels.vector_math import FLOAT_TYPES, FloatType

GROUP = PADDING  # depths
TILE_ROWS = 6  # rows whose sums fit in registers


@dataclass(frozen=True)
class Lines:
    """A packed matrix from some group of some panel on."""

    form: "LineFormat"
    first: Pointer  # bytes, in the first plane
    plane: Value  # bytes from one plane to the next
    scales: Pointer  # bytes: after the planes, one line of bfloat16 for each group, if the format has scales

    def skip(self, groups: Value) -> "Lines":
        chip, form = self.first.f.chip, self.form
        return Lines(
            form, self.first + groups * form.group_bytes(chip), self.plane, self.scales + groups * 2 * chip.panel
        )

    def line(self, index: Value | int, plane: Value | int) -> Pointer:
        return self.first + self.plane * plane + index * (self.first.f.chip.panel * self.form.column_bytes)


@dataclass(frozen=True)
class Tile:
    """A few rows against one chunk of one panel."""

    x: Pointer  # bytes
    weights: Lines
    sums: Pointer  # [rows, panel]
    groups: Value
    prefetched: Variable  # how far into each plane, from this chunk's start
    pace: Value  # bytes that `prefetched` advances for each cache line of weights used

    def prefetch(self, used: int) -> None:
        """Fetch this tile's share of later weights, as it uses `used` bytes of each plane."""
        for plane in range(PLANES):
            for offset in range(0, used, CACHE_LINE):
                (self.weights.line(0, plane) + self.prefetched.get() + offset).prefetch()
        self.prefetched.set(self.prefetched.get() + (self.pace * used + (CACHE_LINE - 1)) // CACHE_LINE)


class LineFormat(WeightFormat):
    group_lines: int  # that one group has in each plane
    column_bytes: int  # of one column in one line

    @abstractmethod
    def wide_rows(self, chip: Chip) -> int:
        """The most rows whose sums for all four vectors of a panel fit in registers. More take two passes of two."""

    @abstractmethod
    def multiply_tile(self, f: Function, tile: Tile, rows: int, first: Value, vectors: int) -> None:
        """Add to the tile's sums for `vectors` of the panel's four, from `first` on."""

    @abstractmethod
    def store(
        self, f: Function, matrix: Packed, column: Value, depth: Value, values: Pointer, source: FloatType
    ) -> None:
        """Pack a group of `values` into a column, from `depth` on."""

    def pack(self, run: Callable[..., None], weight: Tensor, start: int, depth: int) -> None:
        values, units = pad_rows(weight.detach(), depth), -(-len(weight) // PADDING)
        run(
            pack, self, FLOAT_TYPES[weight.dtype], units=units, values=values.data_ptr(), count=len(weight), start=start
        )

    def group_bytes(self, chip: Chip) -> int:
        """Of one group of one panel, in one plane."""
        return self.group_lines * chip.panel * self.column_bytes

    def multiply(
        self, f: Function, matrix: Packed, panel: Value, x: Pointer, rows: Value, height: Value, sums: Pointer
    ) -> None:
        groups, group_bytes, row_bytes = matrix.depth // GROUP, self.group_bytes(f.chip), self.inputs.chunk_bytes
        wide_rows, tiles = min(self.wide_rows(f.chip), TILE_ROWS), (height + (TILE_ROWS - 1)) // TILE_ROWS
        short, taller = height // tiles, height % tiles  # 7 rows are 4 and 3: a tile of 1 would idle the multipliers
        pace = (tiles + (CACHE_LINE - 1)) // tiles
        with f.loop(0, groups, CHUNK // GROUP) as group:
            count = (groups - group).min(CHUNK // GROUP)
            chunk, inputs = self.panel(matrix, panel).skip(group), x + group // (CHUNK // GROUP) * rows * row_bytes
            # A chunk that takes several passes is fetched during the one before, a little in each pass. So memory
            # is busy for as long as the multipliers are.
            lead = (height > wide_rows).where(count * group_bytes, 0).max(prefetch_distance(f.chip))
            share = count * group_bytes // tiles
            with f.loop(0, tiles) as index:
                row, prefetched = index * short + index.min(taller), Variable(lead + index * share)
                tile = Tile(inputs + row * row_bytes, chunk, sums + row * f.chip.panel, count, prefetched, pace)
                for tile_rows in f.each_case((index < taller).where(short + 1, short), range(1, TILE_ROWS + 1)):
                    vectors = 4 if tile_rows <= wide_rows else 2
                    with f.loop(0, 4, vectors) as first:
                        self.multiply_tile(f, tile, tile_rows, first, vectors)

    def panel(self, matrix: Packed, panel: Value) -> "Lines":
        whole = Lines(self, matrix.data, matrix.plane, matrix.data + matrix.plane * PLANES)
        return whole.skip(panel * (matrix.depth // GROUP))

    def column(self, matrix: Packed, column: Value, *, interleaved: bool = False) -> "Lines":
        """The lines of a column's panel, moved along to that column."""
        chip = column.f.chip
        lines, within = self.panel(matrix, column // chip.panel), column % chip.panel
        paired = within // (2 * chip.lanes) * (2 * chip.lanes) + within % chip.lanes * 2 + within // chip.lanes % 2
        first = lines.first + (paired if interleaved else within) * self.column_bytes
        return Lines(self, first, lines.plane, lines.scales + paired * 2)


def prefetch_distance(chip: Chip) -> int:
    """The fewest bytes of a plane between the line in use and the line being fetched. Each value was measured."""
    return 2048 if chip.prefetches_to_l2 else 1024 if chip.lanes == 16 else 256


def load_pair(kind: FloatType, line: Pointer) -> list[Value]:
    """Two vectors of columns as float32. Those of bfloat16 are interleaved, so a shift or a mask widens them."""
    lanes = line.f.chip.lanes
    if kind is FloatType.BFLOAT16:
        words = line.cast(I32).load(lanes)
        return [(words << 16).bits_as(F32), (words & -65536).bits_as(F32)]
    return [kind.load(line + half * lanes * kind.size, lanes) for half in (0, 1)]


@Kernel
def pack(
    f: Function,
    form: LineFormat,
    source: FloatType,
    *,
    unit: Value,
    values: Bytes,
    count: Int,
    weights: Bytes,
    plane: Int,
    depth: Int,
    start: Int,
) -> None:
    """Store PADDING of the `count` rows of `values` as columns, from column `start` on."""
    with f.loop(0, depth, PADDING) as at, f.loop(unit * PADDING, (unit * PADDING + PADDING).min(count)) as row:
        group = values + (row * depth + at) * source.size
        (group + 2 * PADDING * source.size).prefetch()
        form.store(f, Packed(weights, plane, depth), start + row, at, group, source)
