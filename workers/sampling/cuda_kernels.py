"""The sampler's primitives on a GPU: all rows at once, with no sort and no wait for the device.

They follow `cpu_kernels`, from which they differ only by the rounding of sums and logarithms. Each row is cut into
parts, so that a lone row keeps many multiprocessors busy. No launch is specialised on a size, so the first call
compiles all that later ones need.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.workers.limits import MAX_LOGPROBS
from tandem.workers.sampling import noise
from tandem.workers.sampling.logprobs import Scores, empty_scores

PART_TOKENS = 4096  # a row gets no further part for fewer
MOST_PARTS = 32
PASSES = 8  # over a float32's bits, four at a time

_PARTS, _PASSES, _STEP = tl.constexpr(MOST_PARTS), tl.constexpr(PASSES), tl.constexpr(512)
_GOLDEN, _MIX_1, _MIX_2 = tl.constexpr(noise.GOLDEN), tl.constexpr(noise.MIX_1), tl.constexpr(noise.MIX_2)


def truncate(logits: Tensor, top_k: list[int], top_p: list[float], floor: list[float]) -> None:
    """In each row, whose maximum is 0, put -inf where top-k, then top-p, then the floor rule a token out."""
    _keep_likeliest(logits, [k if k < logits.shape[1] else 0 for k in top_k], by_mass=False)
    _keep_likeliest(logits, [p if p < 1 else 0 for p in top_p], by_mass=True)
    if max(floor) > -math.inf:
        floors = torch.tensor(floor, dtype=torch.float32).to(logits.device, non_blocking=True)
        logits.masked_fill_(logits < floors[:, None], -math.inf)


def take_logs(weights: Tensor) -> None:
    weights.log_()


def score(logits: Tensor, tokens: Tensor) -> Scores:
    """Its result is on the host, so this one waits for the device."""
    logprobs, scores = logits.log_softmax(1), empty_scores(len(logits))
    count = min(MAX_LOGPROBS, logits.shape[1])
    best, ranks = logprobs.topk(count), 1 + (logits > logits.gather(1, tokens[:, None])).sum(1)
    scores["logprob"], scores["rank"] = logprobs.gather(1, tokens[:, None])[:, 0].tolist(), ranks.tolist()
    scores["top_ids"][:, :count], scores["top"][:, :count] = best.indices.tolist(), best.values.tolist()
    return scores


def draw(logits: Tensor, keys: list[int | None]) -> Tensor:
    """Each row's argmax after adding the Gumbel noise of its key; with no key, its plain argmax.

    It is -1 where that logit is not finite.
    """
    tokens = logits.argmax(1) if all(key is None for key in keys) else _draw_with_noise(logits, keys)
    return tokens.where(logits.gather(1, tokens[:, None])[:, 0].isfinite(), -1)


def _draw_with_noise(logits: Tensor, keys: list[int | None]) -> Tensor:
    signed = [(0, 0) if key is None else (1, key - (key >> 63 << 64)) for key in keys]
    grid = _grid(logits)
    scores, tokens = logits.new_empty(grid, dtype=torch.float64), logits.new_empty(grid, dtype=torch.int64)
    on_device = torch.tensor(signed).to(logits.device, non_blocking=True)
    _noisy_argmax[grid](logits, on_device, scores, tokens, logits.stride(0), logits.shape[1])
    return tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0]


def _grid(logits: Tensor) -> tuple[int, int]:
    return len(logits), min(MOST_PARTS, triton.cdiv(logits.shape[1], PART_TOKENS))


def _keep_likeliest(logits: Tensor, goals: list[float], *, by_mass: bool) -> None:
    """Keep each row's tokens down to the one at which their count, or their share of the mass, reaches its goal.

    That token's ties are kept too, and a goal of 0 keeps all. A logit's gap is the bits of its distance below the
    maximum, and gaps sort as distances do. So this is a radix selection: each pass settles one digit of the gap.
    """
    if not any(goals):
        return
    grid, sizes = _grid(logits), (logits.stride(0), logits.shape[1])
    on_device = torch.tensor(goals, dtype=torch.float64).to(logits.device, non_blocking=True)
    partial_sums = logits.new_empty((*grid, PASSES, 16))
    for settled in range(PASSES):
        _sum_by_digit[grid](logits, on_device, partial_sums, *sizes, settled, BY_MASS=by_mass)
    _cut[grid](logits, on_device, partial_sums, *sizes, BY_MASS=by_mass)


@triton.jit
def _part(vocab: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first token of this program's part, and the end."""
    share = tl.cdiv(vocab, tl.num_programs(1))
    return tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, vocab)


@triton.jit
def _gap_so_far(partial_sums: tl.tensor, goal: tl.tensor, settled: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    """Every program of a row adds up the same partial sums in the same order, so all come to the same digits."""
    parts, cells = tl.arange(0, _PARTS)[:, None], tl.arange(0, _PASSES * 16)[None, :]
    places = (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + parts) * (_PASSES * 16) + cells
    known = tl.load(partial_sums + places, (parts < tl.num_programs(1)) & (cells // 16 < settled), 0.0)
    totals, cell = tl.sum(known.to(tl.float64), 0), tl.arange(0, _PASSES * 16)
    if BY_MASS:
        goal *= tl.sum(tl.where(cell == 15, totals, 0.0), 0)  # the first pass's last sum takes in the whole row
    # The sums are cumulative, so a pass's digit is the number of them that fall short.
    short = (totals < goal) & (cell // 16 < settled) & (cell % 16 < 15)
    return tl.sum(short.to(tl.int32) << (28 - cell // 16 * 4), 0)


@triton.jit(do_not_specialize=["stride", "vocab", "settled"])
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
    low, high = _part(vocab)
    sums = tl.zeros([16, _STEP], tl.float32)
    for at in range(low, high, _STEP):
        tokens = at + tl.arange(0, _STEP)[None, :]
        x = tl.load(logits + row * stride + tokens, tokens < high, -float("inf"))
        weights = tl.exp(x) if BY_MASS else (tokens < high).to(tl.float32)
        sums += tl.where((x.to(tl.int32, bitcast=True) & 0x7FFFFFFF) >> shift <= limits[:, None], weights, 0.0)
    place = (row * tl.num_programs(1) + tl.program_id(1)) * _PASSES + settled
    tl.store(partial_sums + place * 16 + digits, tl.sum(sums, 1))


@triton.jit(do_not_specialize=["stride", "vocab"])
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
    low, high = _part(vocab)
    for at in range(low, high, _STEP):
        tokens = at + tl.arange(0, _STEP)
        gaps = tl.load(logits + row * stride + tokens, tokens < high, 0.0).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        tl.store(logits + row * stride + tokens, -float("inf"), (tokens < high) & (gaps > largest_gap))


@triton.jit
def _gumbel(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The noise that `noise` defines. In float64, where 1 - u is exact, so that its tails are not cut short."""
    z = key + (tokens + 1).to(tl.uint64) * _GOLDEN
    z = (z ^ (z >> 30)) * _MIX_1
    z = (z ^ (z >> 27)) * _MIX_2
    z ^= z >> 31
    u = ((z >> 12).to(tl.float64) + 0.5) * 2.0**-52
    return -tl.log(-tl.log(1.0 - u))


@triton.jit(do_not_specialize=["stride", "vocab"])
def _noisy_argmax(
    logits: tl.tensor, keys: tl.tensor, scores: tl.tensor, winners: tl.tensor, stride: tl.tensor, vocab: tl.tensor
) -> None:
    """This part's best score, and the first token that has it. NaN wins, so that the caller finds it."""
    row = tl.program_id(0).to(tl.int64)
    noisy, key = tl.load(keys + 2 * row) != 0, tl.load(keys + 2 * row + 1).to(tl.uint64, bitcast=True)
    low, high = _part(vocab)
    best, winner = tl.full([_STEP], -float("inf"), tl.float64), low + tl.zeros([_STEP], tl.int32)
    for at in range(low, high, _STEP):
        tokens = at + tl.arange(0, _STEP)
        x = tl.load(logits + row * stride + tokens, tokens < high, -float("inf"))
        score = tl.where(x == x, x, float("inf")).to(tl.float64)
        if noisy:
            score += _gumbel(key, tokens)
        winner = tl.where(score > best, tokens, winner)
        best = tl.where(score > best, score, best)
    top, place = tl.max(best, 0), row * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + place, top)
    tl.store(winners + place, tl.min(tl.where(best == top, winner, vocab), 0).to(tl.int64))
