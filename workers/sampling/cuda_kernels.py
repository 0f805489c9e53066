"""The sampler's primitives on a GPU: all rows at once, with no sort and no wait for the device.

They follow `cpu_kernels`, from which they differ only by the rounding of sums and logarithms. No launch is specialised
on a size or on where the logits start, so the first call compiles all that later ones need.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from tandem.workers.sampling import noise
from tandem.workers.sampling.cuda_parts import PARTS, STEP, grid_of, own_part
from tandem.workers.sampling.cuda_sums import launch_score as launch_score
from tandem.workers.sampling.cuda_sums import reject as reject
from tandem.workers.transfer import upload

PASSES = 8  # over a float32's bits, four at a time

_PASSES = tl.constexpr(PASSES)
_GOLDEN, _MIX_1, _MIX_2 = tl.constexpr(noise.GOLDEN), tl.constexpr(noise.MIX_1), tl.constexpr(noise.MIX_2)


def scale(logits: Tensor, temperatures: Sequence[float]) -> None:
    """Lower each row until its maximum is 0, and divide it by its temperature."""
    logits -= logits.amax(-1, keepdim=True)
    logits /= upload(np.array(temperatures, np.float32)[:, None], logits.device)


def truncate(logits: Tensor, top_k: Sequence[int], top_p: Sequence[float], floor: Sequence[float]) -> None:
    """In each row, whose maximum is 0, put -inf where top-k, then top-p, then the floor rule a token out."""
    for goals, everything, by_mass in ((top_k, logits.shape[1], False), (top_p, 1, True)):
        if any(goals) and min(goals) < everything:
            values = np.array(goals, np.float64)
            _keep_likeliest(logits, values * (values < everything), by_mass=by_mass)
    if max(floor) > -math.inf:
        logits.masked_fill_(logits < upload(np.array(floor, np.float32)[:, None], logits.device), -math.inf)


def draw(logits: Tensor, keys: Sequence[int | None]) -> Tensor:
    """Each row's argmax after adding the Gumbel noise of its key; with no key, its plain argmax.

    It is -1 where that logit is not finite.
    """
    fields = np.array([[key is not None for key in keys], [key or 0 for key in keys]], np.uint64).view(np.int64)
    (rows, vocab), on_device = logits.shape, upload(fields, logits.device)
    grid, tokens = grid_of(rows, vocab), logits.new_empty(rows, dtype=torch.int64)
    scores, winners = logits.new_empty(grid), logits.new_empty(grid, dtype=torch.int32)
    _noisy_argmax[grid](logits, on_device, scores, winners, logits.stride(0), vocab)
    _best_of_parts[(rows,)](scores, winners, tokens, grid[1])
    return tokens


def _keep_likeliest(logits: Tensor, goals: NDArray[np.float64], *, by_mass: bool) -> None:
    """Keep each row's tokens down to the one at which their count, or their share of the mass, reaches its goal.

    That token's ties are kept too, and a goal of 0 keeps all. A logit's gap is the bits of its distance below the
    maximum, and gaps sort as distances do. So this is a radix selection: each pass settles one digit of the gap.
    """
    rows, vocab = logits.shape
    grid, sizes, on_device = grid_of(rows, vocab), (logits.stride(0), vocab), upload(goals, logits.device)
    partial_sums = logits.new_empty((*grid, PASSES, 16))
    for settled in range(PASSES):
        _sum_by_digit[grid](logits, on_device, partial_sums, *sizes, settled, BY_MASS=by_mass)
    _cut[grid](logits, on_device, partial_sums, *sizes, BY_MASS=by_mass)


@triton.jit
def _gap_so_far(partial_sums: tl.tensor, goal: tl.tensor, settled: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    """Every program of a row adds up the same partial sums in the same order, so all come to the same digits."""
    parts, cells = tl.arange(0, PARTS)[:, None], tl.arange(0, _PASSES * 16)[None, :]
    places = (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + parts) * (_PASSES * 16) + cells
    known = tl.load(partial_sums + places, (parts < tl.num_programs(1)) & (cells // 16 < settled), 0.0)
    totals, cell = tl.sum(known.to(tl.float64), 0), tl.arange(0, _PASSES * 16)
    if BY_MASS:
        goal *= tl.sum(tl.where(cell == 15, totals, 0.0), 0)  # the first pass's last sum takes in the whole row
    # The sums are cumulative, so a pass's digit is the number of them that fall short.
    short = (totals < goal) & (cell // 16 < settled) & (cell % 16 < 15)
    return tl.sum(short.to(tl.int32) << (28 - cell // 16 * 4), 0)


@triton.jit(do_not_specialize=["logits", "stride", "vocab", "settled"])
def _sum_by_digit(
    logits: tl.tensor,
    goals: tl.tensor,
    partial_sums: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    settled: tl.tensor,
    BY_MASS: tl.constexpr,
) -> None:
    """For each value of the next digit: the weight of this part's tokens whose gap is no larger."""
    row, digits = tl.program_id(0).to(tl.int64), tl.arange(0, 16)
    goal = tl.load(goals + row)
    if goal == 0:
        return
    shift = 28 - 4 * settled
    limits = (_gap_so_far(partial_sums, goal, settled, BY_MASS) >> shift) + digits
    low, high = own_part(vocab)
    sums = tl.zeros([16, STEP], tl.float32)
    for at in range(low, high, STEP):
        tokens = at + tl.arange(0, STEP)[None, :]
        x = tl.load(logits + row * stride + tokens, tokens < high, -float("inf"))
        weights = tl.exp(x) if BY_MASS else (tokens < high).to(tl.float32)
        sums += tl.where((x.to(tl.int32, bitcast=True) & 0x7FFFFFFF) >> shift <= limits[:, None], weights, 0.0)
    place = (row * tl.num_programs(1) + tl.program_id(1)) * _PASSES + settled
    tl.store(partial_sums + place * 16 + digits, tl.sum(sums, 1))


@triton.jit(do_not_specialize=["logits", "stride", "vocab"])
def _cut(
    logits: tl.tensor,
    goals: tl.tensor,
    partial_sums: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    BY_MASS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    goal = tl.load(goals + row)
    if goal == 0:
        return
    largest_gap = _gap_so_far(partial_sums, goal, _PASSES, BY_MASS)
    low, high = own_part(vocab)
    for at in range(low, high, STEP):
        tokens = at + tl.arange(0, STEP)
        gaps = tl.load(logits + row * stride + tokens, tokens < high, 0.0).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        tl.store(logits + row * stride + tokens, -float("inf"), (tokens < high) & (gaps > largest_gap))


@triton.jit
def _gumbel(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The noise that `noise` defines, in float32. Its tails are whole, as u and 1 - u each come from all 52 bits."""
    z = key + (tokens + 1).to(tl.uint64) * _GOLDEN
    z = (z ^ (z >> 30)) * _MIX_1
    z = (z ^ (z >> 27)) * _MIX_2
    z ^= z >> 31
    high, low = (z >> 38).to(tl.int32), (z >> 12).to(tl.int32) & 0x3FFFFFF
    u = _fraction(high, low)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u / 6)))))  # of -log(1 - u)
    return -tl.log(tl.where(u < 1 / 12, series, -tl.log(_fraction(0x3FFFFFF - high, 0x3FFFFFF - low))))


@triton.jit
def _fraction(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    """Two halves of 26 bits, centred in (0, 1)."""
    return high.to(tl.float32) * 2.0**-26 + (low.to(tl.float32) + 0.5) * 2.0**-52


@triton.jit(do_not_specialize=["logits", "stride", "vocab"])
def _noisy_argmax(
    logits: tl.tensor, keys: tl.tensor, scores: tl.tensor, winners: tl.tensor, stride: tl.tensor, vocab: tl.tensor
) -> None:
    """This part's best score, and the first token that has it. NaN counts as +inf, so that the caller finds it."""
    row = tl.program_id(0).to(tl.int64)
    noisy, key = tl.load(keys + row) != 0, tl.load(keys + tl.num_programs(0) + row).to(tl.uint64, bitcast=True)
    low, high = own_part(vocab)
    best, winner = tl.full([STEP], -float("inf"), tl.float32), low + tl.zeros([STEP], tl.int32)
    for at in range(low, high, STEP):
        tokens = at + tl.arange(0, STEP)
        x = tl.load(logits + row * stride + tokens, tokens < high, -float("inf"))
        score = tl.where(x == x, x, float("inf"))
        if noisy:  # noqa: SIM102 (Triton evaluates both sides of an `and`)
            if tl.max(score, 0) > -float("inf"):  # after truncation, few steps have a token left
                score += _gumbel(key, tokens)
        winner = tl.where(score > best, tokens, winner)
        best = tl.where(score > best, score, best)
    top, place = tl.max(best, 0), row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + place, top)
    tl.store(winners + place, tl.min(tl.where(best == top, winner, vocab), 0))


@triton.jit(do_not_specialize=["parts"])
def _best_of_parts(scores: tl.tensor, winners: tl.tensor, tokens: tl.tensor, parts: tl.tensor) -> None:
    row, part = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS)
    score = tl.load(scores + row * parts + part, part < parts, -float("inf"))
    top = tl.max(score, 0)
    token = tl.min(tl.load(winners + row * parts + part, (part < parts) & (score == top), 0x7FFFFFFF), 0)
    tl.store(tokens + row, tl.where(tl.abs(top) < float("inf"), token, -1).to(tl.int64))
