"""Weights of 4, 5, 6 or 8 bits in any `Scheme`, against inputs rounded to 8 bits for each row and group.

A panel is four vectors of columns, and each has a plane of its own. A step is 32 depths, or eight quads, and takes
`bits` vectors of bytes. Of those, the first four hold the low four bits of two quads each, and the rest hold the higher
bits; with 8 bits each holds one quad. The scales, offsets and factors of each block follow the planes.

An output is one chain of multiply-adds over its groups' exact integer sums.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate
from operator import or_

import torch

from tandem.workers.checkpoint.quantized import BlockQuantized, Scheme
from tandem.workers.models.cpu.formats.base import PLANES, Packed, WeightFormat, pad_rows
from tandem.workers.models.cpu.jit.chip import Chip
from tandem.workers.models.cpu.jit.emit import F32, I8, I16, I32, Function, Pointer, Value
from tandem.workers.models.cpu.jit.kernel import Bytes, Int, Kernel
from tandem.workers.models.cpu.jit.memory import CACHE_LINE, round_up
from tandem.workers.models.cpu.kernels.dot import Quads, bit_field, dot_products, look_up_bytes
from tandem.workers.models.cpu.kernels.inputs import CHUNK, Int8Inputs
from tandem.workers.models.cpu.kernels.vector_math import FloatType

STEP, QUADS = 32, 8
CHUNK_STEPS = CHUNK // STEP
FIELDS = ("scales", "offsets", "sub_scales", "sub_offsets")  # of a block's header, in their order
PACK_WEIGHTS = 2**21  # read from a checkpoint at a time


@dataclass(frozen=True)
class Columns:
    """One step of one vector of columns."""

    quads: Quads
    scale_and_offset: Callable[[int], tuple[Value, Value | None]]  # of a group, by its index in the step


@dataclass(frozen=True)
class LowBitFormat(WeightFormat):
    scheme: Scheme

    @cached_property
    def inputs(self) -> Int8Inputs:  # type: ignore[override]
        scheme = self.scheme
        return Int8Inputs(scheme.group, sum_factor=1 if scheme.offsets or scheme.bits == 8 else -scheme.zero)

    def panel_bytes(self, chip: Chip, depth: int) -> tuple[int, int]:
        return depth // STEP * self.step_bytes(chip), -(-depth // self.scheme.block) * self.header_bytes(chip)

    def step_bytes(self, chip: Chip) -> int:
        return self.scheme.bits * 4 * chip.lanes

    def field_bytes(self) -> list[int]:
        """What each of FIELDS takes for one column of one block."""
        scheme = self.scheme
        size, groups = FloatType(scheme.scale_type).size, scheme.block // scheme.group
        return [size, size * scheme.offsets, groups * scheme.sub_scales, groups * scheme.sub_offsets]

    def header_bytes(self, chip: Chip) -> int:
        return chip.panel * sum(self.field_bytes())

    def codes(self, matrix: Packed, panel: Value, vector: Value | int, step: Value) -> Pointer:
        steps = panel * (matrix.depth // STEP) + step
        return matrix.data + matrix.plane * vector + steps * self.step_bytes(step.f.chip)

    def header(self, matrix: Packed, panel: Value, block: Value) -> list[Pointer]:
        """Where each of FIELDS starts. Each is [group, column], or just [column]."""
        chip, size = block.f.chip, self.scheme.block
        blocks = panel * ((matrix.depth + (size - 1)) // size) + block
        start = matrix.data + matrix.plane * PLANES + blocks * self.header_bytes(chip)
        return [start + chip.panel * before for before in accumulate(self.field_bytes()[:-1], initial=0)]

    def columns(self, matrix: Packed, panel: Value, vector: Value, step: Value) -> Columns:
        scheme, chip, kind = self.scheme, step.f.chip, FloatType(self.scheme.scale_type)
        codes, size, first = self.codes(matrix, panel, vector, step), 4 * chip.lanes, vector * chip.lanes
        scales, offsets, sub_scales, sub_offsets = self.header(matrix, panel, step // (scheme.block // STEP))

        def quad(index: int) -> Value:
            if scheme.bits == 8:
                return (codes + index * size).load(size)
            low, extra = bit_field((codes + index // 2 * size).load(size), index % 2 * 4, 4), scheme.bits - 4
            if extra:
                return low | bit_field(
                    (codes + (4 + index * extra // 8) * size).load(size), index * extra % 8, extra, 4
                )
            return look_up_bytes(low, scheme.table) if scheme.table else low

        def scale_and_offset(index: int) -> tuple[Value, Value | None]:
            group = step % (scheme.block // STEP) * (STEP // scheme.group) + index

            def read(values: Pointer, factors: Pointer, has_factors: bool) -> Value:
                value = kind.load(values + first * kind.size, chip.lanes)
                return value * (factors + group * chip.panel + first).load(chip.lanes).to(F32) if has_factors else value

            offset = read(offsets, sub_offsets, scheme.sub_offsets) if scheme.offsets else None
            return read(scales, sub_scales, scheme.sub_scales), offset

        return Columns(quad, scale_and_offset)

    def pack(self, run: Callable[..., None], weight: BlockQuantized, start: int, depth: int) -> None:
        scheme, batch = self.scheme, max(1, PACK_WEIGHTS // depth)
        padded = round_up(depth, scheme.block)
        types = [torch.uint8, *[getattr(torch, scheme.scale_type)] * 2, torch.int8, torch.int8]
        lengths = [padded, *[padded // scheme.block] * 2, *[padded // scheme.group] * 2]
        for first in range(0, len(weight), batch):
            blocks, arrays = weight.read(slice(first, min(first + batch, len(weight)))), {}
            for name, dtype, length in zip(("codes", *FIELDS), types, lengths, strict=True):
                if name == "codes" or self.field_bytes()[FIELDS.index(name)]:
                    arrays[name] = pad_rows(getattr(blocks, name), length)
                    assert (arrays[name].dtype, len(arrays[name])) == (dtype, len(blocks.codes)), name
            count, addresses = len(blocks.codes), {name: array.data_ptr() for name, array in arrays.items()}
            sources = dict.fromkeys(FIELDS) | addresses
            run(pack_blocks, self, units=-(-count // STEP), count=count, start=start + first, **sources)

    def load(self, f: Function, matrix: Packed, column: Value, out: Pointer) -> None:
        scheme, lanes = self.scheme, f.chip.lanes
        lane = column % lanes
        with f.loop(0, matrix.depth // STEP) as step:
            columns = self.columns(matrix, column // f.chip.panel, column // lanes % PLANES, step)
            for index in range(QUADS):
                scale, offset = columns.scale_and_offset(4 * index // scheme.group)
                codes = columns.quads(index).bits_as(I32, lanes).lane(lane).bits_as(I8, 4).to(I32) & 255
                values = (codes - scheme.zero).to(F32) * scale.lane(lane)
                (out + step * STEP + 4 * index).store(values if offset is None else values + offset.lane(lane))

    def multiply(
        self, f: Function, matrix: Packed, panel: Value, x: Pointer, rows: Value, height: Value, sums: Pointer
    ) -> None:
        """Rows that fit one tile unpack the weights in registers. More rows share one unpacking, through the cache."""
        most, steps = _tile_rows(f.chip), matrix.depth // STEP
        for count in f.each_case(height, range(1, most + 1)):
            with f.loop(0, steps) as step, f.loop(0, PLANES, 2) as first:
                self._prefetch(matrix, panel, first, step, _prefetch_bytes(f.chip) // self.step_bytes(f.chip))
                weights = [self.columns(matrix, panel, first + v, step) for v in (0, 1)]
                inputs = x + step // CHUNK_STEPS * rows * self.inputs.chunk_bytes
                self._multiply_step(f, weights, inputs, step % CHUNK_STEPS, count, sums + first * f.chip.lanes)
        with f.when(height > most), f.loop(0, steps, CHUNK_STEPS) as start:
            length, unpacked = (steps - start).min(CHUNK_STEPS), _Unpacked(f, self.scheme)
            with f.loop(0, length) as step, f.loop(0, PLANES) as vector:
                unpacked.store(step, vector, self.columns(matrix, panel, vector, start + step))
            tiles = (height + (most - 1)) // most
            short, taller = height // tiles, height % tiles
            with f.loop(0, tiles) as tile:
                row = tile * short + tile.min(taller)
                inputs = x + (start // CHUNK_STEPS * rows + row) * self.inputs.chunk_bytes
                for size in f.each_case((tile < taller).where(short + 1, short), range((most + 1) // 2, most + 1)):
                    with f.loop(0, length) as step, f.loop(0, PLANES, 2) as first:
                        with f.when(first.equals(2 * tile)):  # the first two tiles fetch the next chunk
                            self._prefetch(matrix, panel, first, start + step, CHUNK_STEPS)
                        weights = [unpacked.columns(step, first + v) for v in (0, 1)]
                        out = sums + row * f.chip.panel + first * f.chip.lanes
                        self._multiply_step(f, weights, inputs, step, size, out)

    def _prefetch(self, matrix: Packed, panel: Value, first: Value, step: Value, ahead: int) -> None:
        """The share of two planes in a later step. Past a panel's end lies the next panel."""
        chip, block_steps = step.f.chip, self.scheme.block // STEP
        for v in (0, 1):
            for offset in range(0, self.step_bytes(chip), CACHE_LINE):
                (self.codes(matrix, panel, first + v, step + ahead) + offset).prefetch()
        share = self.header_bytes(chip) // block_steps
        header = self.header(matrix, panel, step.f.value(0))[0] + (step + ahead + block_steps) * share
        for offset in range(0, share // 2, CACHE_LINE):
            (header + first * share // PLANES + offset).prefetch()

    def _multiply_step(
        self, f: Function, weights: list[Columns], x: Pointer, step: Value, rows: int, sums: Pointer
    ) -> None:
        """Add one step of the chunk at `x` to the sums of `rows` rows and two vectors of columns."""
        scheme, layout, lanes = self.scheme, self.inputs, f.chip.lanes
        chunks, per_step = [x + row * layout.chunk_bytes for row in range(rows)], STEP // scheme.group
        inputs = [layout.quads(chunk, step * STEP) for chunk in chunks]
        largest = max(scheme.table, default=2**scheme.bits - 1)
        for index in range(per_step):
            group, quads = step * per_step + index, range(index * QUADS // per_step, (index + 1) * QUADS // per_step)
            bias = [layout.bias(chunk, group) for chunk in chunks] if scheme.bits == 8 else []
            products = dot_products(f, [each.quads for each in weights], inputs, quads, largest, bias)
            factors = [each.scale_and_offset(index) for each in weights]
            for row, chunk in enumerate(chunks):
                x_scale, x_sum = layout.scale(chunk, group), layout.sum(chunk, group)
                for v, (scale, offset) in enumerate(factors):
                    product, out = products[row][v].to(F32), sums + (row * f.chip.panel + v * lanes)
                    scaled = f.fma(product, x_scale, x_sum) if layout.sum_factor < 0 else product * x_scale
                    total = f.fma(scaled, scale, out.load(lanes))
                    out.store(total if offset is None else f.fma(offset, x_sum, total))


class _Unpacked:
    """One chunk of one panel on the stack: a byte for each weight, and float32 scales and offsets."""

    def __init__(self, f: Function, scheme: Scheme) -> None:
        self._scheme, self._size, self._groups = scheme, 4 * f.chip.lanes, STEP // scheme.group
        self._vectors = QUADS + 2 * self._groups  # of one step of one vector of columns
        self._data = f.stack(I8, CHUNK_STEPS * PLANES * self._vectors * self._size)

    def store(self, step: Value, vector: Value, columns: Columns) -> None:
        factors = [factor for group in range(self._groups) for factor in columns.scale_and_offset(group)]
        for index, value in enumerate([*map(columns.quads, range(QUADS)), *factors]):
            if value is not None:
                self._at(step, vector, index).store(value)

    def columns(self, step: Value, vector: Value) -> Columns:
        def scale_and_offset(group: int) -> tuple[Value, Value | None]:
            scale, offset = (self._at(step, vector, QUADS + 2 * group + i).cast(F32) for i in (0, 1))
            return scale.load(self._size // 4), offset.load(self._size // 4) if self._scheme.offsets else None

        return Columns(lambda index: self._at(step, vector, index).load(self._size), scale_and_offset)

    def _at(self, step: Value, vector: Value, index: int) -> Pointer:
        return self._data + (step * PLANES + vector) * (self._vectors * self._size) + index * self._size


def _prefetch_bytes(chip: Chip) -> int:
    """How far ahead of its use each plane is fetched."""
    return 3072 if chip.prefetches_to_l2 else 1024


def _tile_rows(chip: Chip) -> int:
    """The most rows whose sums for two vectors of columns fit in registers."""
    return 8 if chip.registers == 32 else 6


@Kernel
def pack_blocks(
    f: Function,
    form: LowBitFormat,
    *,
    unit: Value,
    codes: Bytes,
    scales: Bytes,
    offsets: Bytes,
    sub_scales: Bytes,
    sub_offsets: Bytes,
    count: Int,
    weights: Bytes,
    plane: Int,
    depth: Int,
    start: Int,
) -> None:
    """Store STEP of the `count` rows of `Blocks` as columns, from column `start` on. Rows are whole blocks long."""
    scheme, chip, matrix = form.scheme, f.chip, Packed(weights, plane, depth)
    blocks, size = (depth + (scheme.block - 1)) // scheme.block, FloatType(scheme.scale_type).size
    with f.loop(unit * STEP, (unit * STEP + STEP).min(count)) as row:
        panel, column = (start + row) // chip.panel, (start + row) % chip.panel
        with f.loop(0, depth // STEP) as step:
            source = (codes + row * blocks * scheme.block + step * STEP).cast(I32)
            out = form.codes(matrix, panel, column // chip.lanes, step).cast(I32) + column % chip.lanes
            for index, word in enumerate(_pack_words([(source + quad).load() for quad in range(QUADS)], scheme.bits)):
                (out + index * chip.lanes).store(word)
        with f.loop(0, blocks) as block:
            sources, places = (scales, offsets, sub_scales, sub_offsets), form.header(matrix, panel, block)
            for field, source, place, length in zip(FIELDS, sources, places, form.field_bytes(), strict=True):
                element, width = (I8, 1) if field.startswith("sub") else (I32 if size == 4 else I16, size)
                for index in range(length // width):
                    value = ((source + (row * blocks + block) * length).cast(element) + index).load()
                    (place.cast(element) + column + index * chip.panel).store(value)


def _pack_words(quads: list[Value], bits: int) -> list[Value]:
    """A step of one column, from a word for each quad to a word for each vector of the layout."""
    if bits == 8:
        return quads

    def gathered(first: int, count: int) -> list[Value]:
        mask, each = ((1 << count) - 1) * 0x01010101, 8 // count
        fields = [(quad.shift_right(first) & mask) << index % each * count for index, quad in enumerate(quads)]
        return [reduce(or_, fields[at : at + each]) for at in range(0, QUADS, each)]

    return gathered(0, 4) + (gathered(4, bits - 4) if bits > 4 else [])
