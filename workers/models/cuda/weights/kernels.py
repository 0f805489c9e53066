"""One matrix product for every format, for a layer or for all its experts at once, and the widening of weights.

A weight is widened in registers, to the value that the checkpoint defines rounded to the model's type. Sums are
float32. Without splits, each output adds its products in the order of the inputs, whatever the tile or the batch.

No library serves here. torch's 4-bit product has one scheme, in bfloat16 alone; its FP8 product rounds activations; its
grouped product waits for the device on all but the newest GPUs; and cuBLAS picks its order of additions by the batch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.workers.models.cuda.weights.dequantize import dequantize, load_factors
from tandem.workers.models.cuda.weights.matrix import STEP, Matrix


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


# Weights are the left operand, and all tiles have 16 columns of them for each warp. So a GPU multiplies every tile with
# the same kind of instruction, and few rows waste little of it.
TILES = (Tile(16, 64, 4, 6), Tile(64, 64, 4, 4), Tile(128, 128, 8, 3))
# Beyond these rows no other tile is chosen. Start-up runs passes up to here, so nothing compiles later.
SETTLED_ROWS = 512
WANTED_PROGRAMS = 512  # few rows of a small layer are split along the inputs, to give each multiprocessor several
MOST_SPLITS, FEWEST_SPLIT_STEPS = 8, 8
SUM_STEP = 512

_STEP = tl.constexpr(STEP)


class Routes(NamedTuple):
    """A pair is a row with one of its experts, numbered row * top_k + rank."""

    chosen: Tensor  # int32 [rows, top_k]: each pair's expert. One that is out of range gets no result.
    lists: Tensor  # int32 [experts, pairs]: each expert's pairs come first
    counts: Tensor  # int32 [experts]


def multiply(
    x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, routes: Routes | None, *, may_split: bool
) -> None:
    """Fill the matrix's columns of `out`. With `routes`, `out` has a row for each pair, and `x` for each row or pair.

    `bias` is [experts or 1, columns of `out`].
    """
    rows, experts = len(out), len(routes.counts) if routes else 1
    # An expert may well get twice the average.
    usual = 2 * min(len(routes.chosen), SETTLED_ROWS) * routes.chosen.shape[1] // experts if routes else rows
    tile = next((tile for tile in TILES if usual <= tile.rows), TILES[-1])
    row_tiles = rows // tile.rows + min(rows, experts) if routes else triton.cdiv(rows, tile.rows)
    column_tiles, splits = triton.cdiv(matrix.outputs, tile.columns), 1
    if may_split and not routes and tile is not TILES[-1]:
        most = min(MOST_SPLITS, matrix.inputs // STEP // FEWEST_SPLIT_STEPS)
        splits = max(1, min(most, WANTED_PROGRAMS // column_tiles))
    sums = out if splits == 1 else out.new_empty((splits, *out.shape), dtype=torch.float32)
    _multiply[row_tiles, column_tiles, splits](
        x,
        *matrix.planes,
        bias,
        sums,
        routes and routes.lists,
        routes and routes.counts,
        matrix.members,
        rows,
        FORMAT=matrix.format,
        OUTPUTS=matrix.outputs,
        INPUTS=matrix.inputs,
        FIRST=matrix.first,
        OUT_WIDTH=out.shape[1],
        EXPERTS=experts,
        EXPERT_LANES=triton.next_power_of_2(experts),
        SHARED=rows // len(x),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        SPLITS=splits,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if splits > 1:
        _sum_splits[rows, triton.cdiv(matrix.outputs, SUM_STEP)](
            sums, out, OUTPUTS=matrix.outputs, FIRST=matrix.first, OUT_WIDTH=out.shape[1], SPLITS=splits, STEP=SUM_STEP
        )


def widen(matrix: Matrix, dtype: torch.dtype, ids: Tensor | None = None) -> Tensor:
    """The weights of those outputs, or of all, as floats: [outputs, inputs], with inputs in their stored order."""
    count, columns = (matrix.outputs, TILES[0].columns) if ids is None else (len(ids), 1)
    out = matrix.planes.codes.new_empty((count, matrix.inputs), dtype=dtype)
    _widen[triton.cdiv(count, columns), triton.cdiv(matrix.inputs, STEP)](
        ids,
        *matrix.planes,
        out,
        FORMAT=matrix.format,
        OUTPUTS=matrix.outputs,
        INPUTS=matrix.inputs,
        COLUMNS=columns,
        num_warps=4 if ids is None else 1,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    codes: tl.tensor,
    high_bits: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    sub_scales: tl.tensor,
    sub_offsets: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    rows: tl.tensor,
    FORMAT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    FIRST: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    SHARED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """out[row] = x[row // SHARED] @ weights.T + bias. With `lists`, tiles of pairs are numbered expert by expert."""
    expert, places, count = tl.full([], 0, tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows
    if lists is not None:
        lanes = tl.arange(0, EXPERT_LANES)
        tiles = (tl.load(counts + lanes, lanes < EXPERTS, 0) + ROWS - 1) // ROWS
        before = tl.cumsum(tiles, 0) <= tl.program_id(0)
        expert = tl.sum(before.to(tl.int32), 0).to(tl.int64)
        if expert >= EXPERTS:
            return
        places, count = places - tl.sum(tl.where(before, tiles, 0), 0) * ROWS, tl.load(counts + expert)
    member, live = expert, places < count
    if members is not None:
        member = tl.load(members + expert).to(tl.int64)
        if member < 0:
            return
    own = (places if lists is None else tl.load(lists + expert * rows + places, live, 0)).to(tl.int64)
    columns, depths = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, _STEP)
    sources = x + (own // SHARED * INPUTS)[None, :] + depths[:, None]

    STEPS: tl.constexpr = (INPUTS + _STEP - 1) // _STEP
    low, high = tl.program_id(2) * STEPS // SPLITS, (tl.program_id(2) + 1) * STEPS // SPLITS
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    if FORMAT.bits:  # Triton does not pipeline loads that are so small, so they are made a step ahead.
        ahead = load_factors(scales, offsets, sub_scales, sub_offsets, member, columns, low, FORMAT, OUTPUTS, INPUTS)
    for step in range(low, high):
        within = depths < (_STEP if STEPS * _STEP == INPUTS else INPUTS - step * _STEP)
        inputs = tl.load(sources + step * _STEP, within[:, None] & live[None, :], 0.0)
        if FORMAT.bits:
            factors, later = ahead, tl.minimum(step + 1, STEPS - 1)
            ahead = load_factors(
                scales, offsets, sub_scales, sub_offsets, member, columns, later, FORMAT, OUTPUTS, INPUTS
            )
            weights = dequantize(codes, high_bits, factors, member, columns, step, FORMAT, OUTPUTS, INPUTS)
        else:
            floats = codes + ((member * OUTPUTS + columns) * INPUTS)[:, None] + depths[None, :]
            weights = tl.load(floats + step * _STEP, (columns < OUTPUTS)[:, None] & within[None, :], 0.0)
        total = tl.dot(weights.to(inputs.dtype), inputs, total)
    if bias is not None:
        wanted = (columns < OUTPUTS) & (tl.program_id(2) == 0)
        total += tl.load(bias + expert * OUT_WIDTH + FIRST + columns, wanted, 0.0).to(tl.float32)[:, None]
    targets = out + ((tl.program_id(2) * rows + own) * OUT_WIDTH + FIRST)[None, :] + columns[:, None]
    tl.store(targets, total.to(out.dtype.element_ty), (columns < OUTPUTS)[:, None] & live[None, :])


@triton.jit
def _sum_splits(
    sums: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    FIRST: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * STEP + tl.arange(0, STEP)
    places, total = tl.program_id(0) * OUT_WIDTH + FIRST + columns, tl.zeros([STEP], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + split * tl.num_programs(0) * OUT_WIDTH + places, columns < OUTPUTS, 0.0)
    tl.store(out + places, total.to(out.dtype.element_ty), columns < OUTPUTS)


@triton.jit(do_not_specialize_on_alignment=["ids"])
def _widen(
    ids: tl.tensor,
    codes: tl.tensor,
    high_bits: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    sub_scales: tl.tensor,
    sub_offsets: tl.tensor,
    out: tl.tensor,
    FORMAT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, step, member = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1), tl.full([], 0, tl.int64)
    columns, depths = rows if ids is None else tl.load(ids + rows), (step * _STEP + tl.arange(0, _STEP))[None, :]
    factors = load_factors(scales, offsets, sub_scales, sub_offsets, member, columns, step, FORMAT, OUTPUTS, INPUTS)
    weights = dequantize(codes, high_bits, factors, member, columns, step, FORMAT, OUTPUTS, INPUTS)
    written = (columns < OUTPUTS)[:, None] & (depths < INPUTS)
    tl.store(out + rows.to(tl.int64)[:, None] * INPUTS + depths, weights.to(out.dtype.element_ty), written)
