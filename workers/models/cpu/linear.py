"""The matrix product, y = x @ W.T, for one row or hundreds.

With float weights each output is one chain of multiply-adds in order of depth. With int8 weights it is one such chain
over the groups' exact integer sums. Tiles, chunks and threads decide when a link is added, never in what order.
"""

from __future__ import annotations

from dataclasses import dataclass

from tandem.workers.models.cpu.emit import F32, I8, I16, I32, Function, Pointer, Value, Variable, vector
from tandem.workers.models.cpu.formats import CHUNK, GROUP, Format, load_pair
from tandem.workers.models.cpu.jit import Bytes, Floats, Int, Kernel

TILE_ROWS = 6  # rows whose sums fit in registers
BAND_ROWS = 48 * TILE_ROWS  # rows whose sums wait on the stack between chunks
UNROLL = 4  # lines per turn of the innermost loop
CACHE_LINE = 64
LOOKAHEAD = 2048  # bytes between the line in use and the line being fetched, at the least


@dataclass(frozen=True)
class Tile:
    """A few rows against one chunk of one panel."""

    x: Pointer  # bytes
    weights: Pointer  # bytes
    sums: Pointer  # [rows, panel]
    groups: Value
    ahead: Pointer  # the weights that this tile fetches for later ones
    pace: Value  # bytes that `ahead` moves for each cache line's worth of weights used


@Kernel
def multiply(
    f: Function,
    form: Format,
    *,
    unit: Value,
    x: Bytes,
    rows: Int,
    weights: Bytes,
    groups: Int,
    bias: Floats,
    residual: Floats,
    out: Floats,
    width: Int,
) -> None:
    """One panel of out = x @ W.T + bias + residual. `residual` may be `out`; it and `bias` may be null."""
    panel, group_bytes = f.chip.panel, form.group_bytes(f.chip)
    sums = f.stack(F32, BAND_ROWS * panel)
    with f.loop(0, rows, BAND_ROWS) as band:
        height = (rows - band).min(BAND_ROWS)
        with f.loop(0, height) as row:
            (sums + row * panel).store(f.floats(0, panel))
        tiles = (height + (TILE_ROWS - 1)) // TILE_ROWS
        short, taller = height // tiles, height % tiles  # 7 rows are 4 and 3: a tile of 1 would idle the multipliers
        pace = (tiles + (CACHE_LINE - 1)) // tiles
        with f.loop(0, groups, CHUNK // GROUP) as group:
            count = (groups - group).min(CHUNK // GROUP)
            chunk = weights + (unit * groups + group) * group_bytes
            inputs = x + (group // (CHUNK // GROUP) * rows + band) * form.input_bytes
            # Each tile fetches its share of the next chunk, so that memory is busy for as long as the multipliers.
            share = count * group_bytes // tiles
            ahead = chunk + (count * group_bytes + LOOKAHEAD)
            with f.loop(0, tiles) as index:
                row = index * short + index.min(taller)
                tile = Tile(
                    inputs + row * form.input_bytes, chunk, sums + row * panel, count, ahead + index * share, pace
                )
                for tile_rows in f.each_case((index < taller).where(short + 1, short), range(1, TILE_ROWS + 1)):
                    _tile(f, form, tile, tile_rows)
        with f.loop(0, height) as row:
            place = (band + row) * width + unit * panel
            total = Variable((sums + row * panel).load(panel))
            for term, offset in ((bias, unit * panel), (residual, place)):
                with f.when(term.is_set()):
                    total.set(total.get() + (term + offset).load(panel))
            (out + place).store(total.get())


def _tile(f: Function, form: Format, tile: Tile, rows: int) -> None:
    """Cross the panel in one pass if the registers hold its sums, else in two."""
    vectors = 4 if 4 * rows + 6 <= f.chip.registers else 2
    fetched = Variable(f.value(0))
    with f.loop(0, 4, vectors) as first:
        part = Tile(
            tile.x,
            tile.weights + first * (f.chip.lanes * form.column_bytes),
            tile.sums + first * f.chip.lanes,
            tile.groups,
            tile.ahead,
            tile.pace,
        )
        (_integer_pass if form is Format.INT8 else _float_pass)(f, form, part, rows, vectors, fetched)


def _float_pass(f: Function, form: Format, tile: Tile, rows: int, vectors: int, fetched: Variable) -> None:
    lanes, line_bytes = f.chip.lanes, form.line_bytes(f.chip)
    places = [[tile.sums + (row * f.chip.panel + v * lanes) for v in range(vectors)] for row in range(rows)]
    sums = [[Variable(place.load(lanes)) for place in row] for row in places]
    with f.loop(0, tile.groups * GROUP, UNROLL) as depth:
        _fetch(tile, fetched, UNROLL * line_bytes * vectors // 4)
        lines, inputs = tile.weights + depth * line_bytes, tile.x.cast(F32) + depth
        for step in range(UNROLL):
            halves = [lines + (step * line_bytes + half * line_bytes // 2) for half in range(vectors // 2)]
            columns = [column for half in halves for column in load_pair(form, half)]
            for row in range(rows):
                value = inputs[row * CHUNK + step].splat(lanes)
                for total, column in zip(sums[row], columns, strict=True):
                    total.set(f.fma(value, column, total.get()))
    for row in range(rows):
        for place, total in zip(places[row], sums[row], strict=True):
            place.store(total.get())


def _integer_pass(f: Function, form: Format, tile: Tile, rows: int, vectors: int, fetched: Variable) -> None:
    lanes, line_bytes = f.chip.lanes, form.line_bytes(f.chip)
    with f.loop(0, tile.groups) as group:
        weights = tile.weights + group * form.group_bytes(f.chip)
        sums = [[Variable(f.value(0, I32).splat(lanes)) for _ in range(vectors)] for _ in range(rows)]
        with f.loop(0, GROUP // 2, UNROLL) as pair:  # 64 products of 8 and 16 bits cannot overflow 32
            _fetch(tile, fetched, UNROLL * line_bytes * vectors // 4)
            lines, inputs = weights + pair * line_bytes, tile.x.cast(I32) + group * (GROUP // 2) + pair
            for step in range(UNROLL):
                line = lines.cast(I8) + step * line_bytes
                columns = [(line + v * 2 * lanes).load(2 * lanes).to(I16) for v in range(vectors)]
                for row in range(rows):
                    values = (inputs + (row * form.input_bytes // 4 + step)).load().splat(lanes).bits_as(I16, 2 * lanes)
                    for total, column in zip(sums[row], columns, strict=True):
                        total.set(total.get() + _dot_pairs(f, values, column))
        _fetch(tile, fetched, line_bytes * vectors // 4)
        line = weights + GROUP // 2 * line_bytes
        scales = [s for half in range(vectors // 2) for s in load_pair(Format.BFLOAT16, line + half * line_bytes // 2)]
        for row in range(rows):
            row_scale = (tile.x + (row * form.input_bytes + 2 * CHUNK)).cast(F32)[group]
            for v, (total, scale) in enumerate(zip(sums[row], scales, strict=True)):
                place = tile.sums + (row * f.chip.panel + v * lanes)
                place.store(f.fma(total.get().to(F32) * scale, row_scale, place.load(lanes)))


def _fetch(tile: Tile, fetched: Variable, used: int) -> None:
    """Fetch this tile's share for `used` bytes of weights."""
    for line in range(-(-used // CACHE_LINE)):
        (tile.ahead + fetched.get() + line * CACHE_LINE).prefetch()
    fetched.set(fetched.get() + tile.pace * used // CACHE_LINE)


def _dot_pairs(f: Function, a: Value, b: Value) -> Value:
    """a[2i] * b[2i] + a[2i + 1] * b[2i + 1]. LLVM joins it with the next addition where the chip has VNNI."""
    lanes = a.lanes // 2
    feature, instruction = {
        4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
        8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
        16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
    }[lanes]
    if f.chip.has(feature):
        return f.call(instruction, vector(I32, lanes), a, b)
    products = a.to(I32) * b.to(I32)
    return products.pick(range(0, a.lanes, 2)) + products.pick(range(1, a.lanes, 2))
