"""The matrix product, y = x @ W.T, for one row or hundreds.

With float weights an output is the sum, in order, of one chain of multiply-adds per chunk of depth. With int8 weights
it is one chain over the groups' exact integer sums. Tiles and threads decide when a term is added, never in what order.
"""

from __future__ import annotations

from dataclasses import dataclass

from tandem.workers.models.cpu.jit.emit import F32, I16, I32, Function, Pointer, Value, Variable, vector
from tandem.workers.models.cpu.jit.kernel import Bytes, Floats, Int, Kernel
from tandem.workers.models.cpu.kernels.layout import CHUNK, GROUP, PLANES, Format, Lines, load_pair

TILE_ROWS = 6  # rows whose sums fit in registers
BAND_ROWS = 48 * TILE_ROWS  # rows whose sums wait on the stack between chunks
CACHE_LINE = 64


@dataclass(frozen=True)
class Tile:
    """A few rows against one chunk of one panel."""

    x: Pointer  # bytes
    weights: Lines
    sums: Pointer  # [rows, panel]
    groups: Value
    ahead: Variable  # how far into each plane, from this chunk's start, the weights have been asked for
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
    plane: Int,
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
            chunk = Lines.of(form, weights, plane).skip(unit * groups + group)
            inputs = x + (group // (CHUNK // GROUP) * rows + band) * form.input_bytes
            # A chunk that takes several passes is fetched during the one before, a little in each pass. So memory
            # is busy for as long as the multipliers are.
            lead = (height > _wide_rows(f, form)).where(count * group_bytes, 0).max(_lookahead(f))
            share = count * group_bytes // tiles
            with f.loop(0, tiles) as index:
                row, ahead = index * short + index.min(taller), Variable(lead + index * share)
                tile = Tile(inputs + row * form.input_bytes, chunk, sums + row * panel, count, ahead, pace)
                for tile_rows in f.each_case((index < taller).where(short + 1, short), range(1, TILE_ROWS + 1)):
                    vectors = 4 if tile_rows <= _wide_rows(f, form) else 2
                    with f.loop(0, 4, vectors) as first:
                        (_integer_pass if form is Format.INT8 else _float_pass)(f, tile, tile_rows, first, vectors)
        with f.loop(0, height) as row:
            place = (band + row) * width + unit * panel
            total = Variable((sums + row * panel).load(panel))
            for term, offset in ((bias, unit * panel), (residual, place)):
                with f.when(term.is_set()):
                    total.set(total.get() + (term + offset).load(panel))
            (out + place).store(total.get())


def _wide_rows(f: Function, form: Format) -> int:
    """The most rows whose sums for all four vectors of a panel fit in registers. More take two passes of two.

    With floats that is worth the last register: three rows by two vectors are too few chains to keep two multipliers
    of four cycles' latency busy. Each row takes four sums and its input, and one register is left for the weights.
    """
    registers = f.chip.registers
    return min((registers - 6) // 4 if form is Format.INT8 else (registers - 1) // 5, TILE_ROWS)


def _lookahead(f: Function) -> int:
    """Bytes of a plane between the line in use and the line being fetched, at the least. Both were found by trial."""
    return 1024 if f.chip.lanes == 16 else 256


def _float_pass(f: Function, tile: Tile, rows: int, first: Value, vectors: int) -> None:
    lanes, form = f.chip.lanes, tile.weights.form
    vector_bytes = lanes * form.column_bytes
    sums = [[Variable(f.floats(0, lanes)) for _ in range(vectors)] for _ in range(rows)]
    crowded, zero = vectors == 4 and (rows + 1) * vectors + 2 > f.chip.registers, f.value(0).opaque()
    with f.loop(0, tile.groups * form.group_turns) as turn:
        _fetch(tile, vectors * vector_bytes)
        for plane in range(PLANES):
            line = tile.weights.line(turn, plane) + first * vector_bytes
            pairs = [line + v * vector_bytes for v in range(0, vectors, 2)]
            inputs = tile.x.cast(F32) + turn * PLANES + plane
            if crowded:
                # One column at a time. Left to itself, LLVM would read a pair once and keep it in a second register.
                values = [inputs[row * CHUNK].splat(lanes) for row in range(rows)]
                for v in range(vectors):
                    column = load_pair(form, pairs[v // 2] + zero * (v % 2))[v % 2]
                    for own, value in zip(sums, values, strict=True):
                        own[v].set(f.fma(value, column, own[v].get()))
            else:
                columns = [column for pair in pairs for column in load_pair(form, pair)]
                for row in range(rows):
                    value = inputs[row * CHUNK].splat(lanes)
                    for total, column in zip(sums[row], columns, strict=True):
                        total.set(f.fma(value, column, total.get()))
    for row in range(rows):
        for v, total in enumerate(sums[row]):
            place = tile.sums + first * lanes + (row * f.chip.panel + v * lanes)
            place.store(place.load(lanes) + total.get())


def _integer_pass(f: Function, tile: Tile, rows: int, first: Value, vectors: int) -> None:
    lanes, form = f.chip.lanes, tile.weights.form
    vector_bytes = lanes * form.column_bytes
    with f.loop(0, tile.groups) as group:
        line = tile.weights.skip(group).scales + first * vector_bytes
        (line + _lookahead(f)).prefetch()
        sums = [[Variable(f.value(0, I32).splat(lanes)) for _ in range(vectors)] for _ in range(rows)]
        # A group's 64 products of 8 and 16 bits cannot overflow 32.
        with f.loop(group * form.group_turns, (group + 1) * form.group_turns) as turn:
            _fetch(tile, vectors * vector_bytes)
            for plane in range(PLANES):
                pairs = tile.weights.line(turn, plane) + first * vector_bytes
                columns = [(pairs + v * vector_bytes).load(2 * lanes).to(I16) for v in range(vectors)]
                for row in range(rows):
                    pair = (tile.x.cast(I32) + turn * PLANES + (row * form.input_bytes // 4 + plane)).load()
                    for total, column in zip(sums[row], columns, strict=True):
                        total.set(_add_pairs(f, total.get(), pair.splat(lanes).bits_as(I16, 2 * lanes), column))
        scales = [s for v in range(0, vectors, 2) for s in load_pair(Format.BFLOAT16, line + v * vector_bytes)]
        for row in range(rows):
            row_scale = (tile.x + (row * form.input_bytes + 2 * CHUNK)).cast(F32)[group]
            for v, (total, scale) in enumerate(zip(sums[row], scales, strict=True)):
                place = tile.sums + first * lanes + (row * f.chip.panel + v * lanes)
                place.store(f.fma(total.get().to(F32) * scale, row_scale, place.load(lanes)))


def _fetch(tile: Tile, used: int) -> None:
    """Ask for this tile's share of later weights, as it uses `used` bytes of each plane."""
    for plane in range(PLANES):
        for offset in range(0, used, CACHE_LINE):
            (tile.weights.line(0, plane) + tile.ahead.get() + offset).prefetch()
    tile.ahead.set(tile.ahead.get() + (tile.pace * used + (CACHE_LINE - 1)) // CACHE_LINE)


def _add_pairs(f: Function, total: Value, a: Value, b: Value) -> Value:
    """total[i] + a[2i] * b[2i] + a[2i + 1] * b[2i + 1], which must not overflow."""
    lanes = total.lanes
    if lanes == 16 and f.chip.has("avx512vnni"):
        # The saturating form, because LLVM splits the plain one into two instructions to shorten a chain.
        words = (a.bits_as(I32, lanes), b.bits_as(I32, lanes))
        return f.call("llvm.x86.avx512.vpdpwssds.512", vector(I32, lanes), total, *words)
    feature, instruction = {
        4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
        8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
        16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
    }[lanes]
    if f.chip.has(feature):
        return total + f.call(instruction, vector(I32, lanes), a, b)
    products = a.to(I32) * b.to(I32)
    return total + products.pick(range(0, a.lanes, 2)) + products.pick(range(1, a.lanes, 2))
