"""The sampler's primitives on CPU. Each works a row at a time, so a batch cannot change its bits."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numba import njit
from numpy.typing import NDArray
from torch import Tensor, from_numpy

from tandem.workers.limits import MAX_LOGPROBS
from tandem.workers.sampling.logprobs import Scores, empty_scores
from tandem.workers.sampling.noise import GOLDEN, MIX_1, MIX_2

_DIGITS = ((20, 2047), (10, 1023), (0, 1023))  # a float32's 31 bits of magnitude, as (shift, mask)
_PART = 128  # logits
_ROUNDER = np.float32(1.5 * 2**23)  # adding it leaves a float32's nearest integer in its low bits
_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact


def scale(logits: Tensor, temperatures: Sequence[float]) -> None:
    """Lower each row until its maximum is 0, and divide it by its temperature."""
    with np.errstate(all="ignore"):  # `draw` reports a row that is not numbers
        for row, temperature in zip(logits.numpy(), temperatures, strict=True):
            row -= row.max()
            row /= np.float32(temperature)


def truncate(logits: Tensor, top_k: Sequence[int], top_p: Sequence[float], floor: Sequence[float]) -> None:
    """In each row, whose maximum is 0, put -inf where top-k, then top-p, then the floor rule a token out."""
    for row, *limits in zip(logits.numpy(), top_k, top_p, floor, strict=True):
        _truncate(row, *limits)


def draw(logits: Tensor, keys: list[int | None]) -> Tensor:
    """Each row's argmax after adding the Gumbel noise of its key; with no key, its plain argmax.

    It is -1 where that logit is not finite.
    """
    tokens = []
    for row, key in zip(logits.numpy(), keys, strict=True):
        token = row.argmax() if key is None else _noisy_argmax(row, np.uint64(key), row.argmax())
        tokens.append(token if math.isfinite(row[token]) else -1)
    return from_numpy(np.array(tokens, np.int64))


def reject(
    logits: Tensor,
    rows: Sequence[int],
    proposals: Sequence[int],
    q: Tensor,
    q_rows: Sequence[int],
    uniforms: Sequence[float],
) -> None:
    """Each of `rows` keeps only its proposal if uniform < p/q for that, and else becomes log(max(0, p - q))."""
    for row, proposal, q_row, uniform in zip(rows, proposals, q_rows, uniforms, strict=True):
        p, own_q, result = logits[row].softmax(0).numpy(), q[q_row].numpy(), logits[row].numpy()
        # Where p and q differ by rounding alone, nothing is left to recover from.
        if uniform * float(own_q[proposal]) < float(p[proposal]) or (p <= own_q).all():
            result.fill(-np.inf)
            result[proposal] = 0
        else:
            with np.errstate(divide="ignore"):
                np.log(np.maximum(p - own_q, 0), out=result)


def launch_score(logits: Tensor, tokens: Tensor) -> Callable[[], Scores]:
    scores = score(logits, tokens)
    return lambda: scores


def score(logits: Tensor, tokens: Tensor) -> Scores:
    """Each row's logprob and rank of its token, and its likeliest tokens. Of equal ones, the lower id comes first."""
    scores = empty_scores(len(logits))
    _score(logits.contiguous().numpy(), tokens.contiguous().numpy(), scores)
    return scores


@njit(cache=True, nogil=True)
def _score(logits: NDArray[np.float32], tokens: NDArray[np.int64], scores: Scores) -> None:
    count = min(MAX_LOGPROBS, logits.shape[1])
    ids, top = np.zeros(count, np.int32), np.zeros(count, np.float32)
    for index in range(len(logits)):
        row, result = logits[index], scores[index]
        _find_likeliest(row, ids, top)
        own, total, likelier = row[tokens[index]], np.float32(_log_sum_exp(row, top[0])), 0
        for i in range(len(row)):
            likelier += row[i] > own
        result["logprob"], result["rank"] = own - top[0] - total, 1 + likelier
        for place in range(count):
            result["top_ids"][place], result["top"][place] = ids[place], top[place] - top[0] - total


@njit(cache=True, nogil=True)
def _find_likeliest(row: NDArray[np.float32], ids: NDArray[np.int32], top: NDArray[np.float32]) -> None:
    """An insertion sort. Few parts of a row hold a logit that enters it, and vectors rule out the others."""
    size = 0
    for start in range(0, len(row), _PART):
        part, floor, entering = row[start : start + _PART], top[-1], False
        for i in range(len(part)):
            entering |= part[i] > floor
        for i in range(len(part) if entering or size < len(top) else 0):
            if size < len(top) or part[i] > top[-1]:
                size = min(size + 1, len(top))
                place = size - 1
                while place and part[i] > top[place - 1]:
                    ids[place], top[place] = ids[place - 1], top[place - 1]
                    place -= 1
                ids[place], top[place] = start + i, part[i]


@njit(cache=True, nogil=True)
def _log_sum_exp(row: NDArray[np.float32], peak: np.float32) -> float:
    """Of the row less its maximum. Each place in a part has its own sum, so vectors of any width add in one order."""
    sums = np.zeros(_PART)
    for start in range(0, len(row), _PART):
        part = row[start : start + _PART]
        for i in range(len(part)):
            sums[i] += _exp(part[i] - peak)
    total = 0.0
    for each in sums:
        total += each
    return math.log(total)


@njit(inline="always")
def _exp(x: np.float32) -> np.float32:
    """To float32's precision from -80 to 0, and constant below. NaN is kept. Unlike libm's, it can be vectorized."""
    x = np.float32(-80) if x < np.float32(-80) else x
    shifted = x * np.float32(1 / math.log(2)) + _ROUNDER
    twos = shifted - _ROUNDER
    rest = x - twos * np.float32(_LN2_HIGH) - twos * np.float32(math.log(2) - _LN2_HIGH)
    series = (rest * np.float32(1 / 720) + np.float32(1 / 120)) * rest + np.float32(1 / 24)
    series = ((series * rest + np.float32(1 / 6)) * rest + np.float32(1 / 2)) * rest + np.float32(1)
    power = np.int32((np.float32(shifted).view(np.int32) + 127) << 23).view(np.float32)
    return (series * rest + np.float32(1)) * power


@njit(cache=True, nogil=True)
def _select(gaps: NDArray[np.int32], weights: NDArray[np.float64], goal: float) -> int:
    """The smallest gap at which the weights up to it reach `goal`: a radix selection, with no sort.

    Overwrites both arrays.
    """
    size = len(gaps)
    for shift, mask in _DIGITS:
        sums = np.zeros(mask + 1)
        for i in range(size):
            sums[gaps[i] >> shift & mask] += weights[i]
        digit, before, total = 0, 0.0, 0.0
        for candidate in range(mask + 1):
            if sums[candidate] > 0:
                digit, before = candidate, total
                total += sums[candidate]
                if total >= goal:
                    break
        goal -= before
        kept = 0
        for i in range(size):
            if gaps[i] >> shift & mask == digit:
                gaps[kept], weights[kept] = gaps[i], weights[i]
                kept += 1
        size = kept
    return int(gaps[0])


@njit(cache=True, nogil=True)
def _truncate(row: NDArray[np.float32], top_k: int, top_p: float, floor: float) -> None:
    # A logit's gap is the bits of its distance below the maximum. Gaps sort as distances do.
    bits = row.view(np.int32)
    gaps, weights = np.empty(len(row), np.int32), np.empty(len(row))
    largest_gap = 0x7FFFFFFF
    if 0 < top_k < len(row):
        parts = len(row) // _PART
        if top_k <= parts:  # k parts each have a logit this close, which rules most out
            for part in range(parts):
                some, least = bits[part * _PART : (part + 1) * _PART], np.int32(0x7FFFFFFF)
                for i in range(_PART):
                    least = min(least, np.int32(some[i] & 0x7FFFFFFF))
                gaps[part], weights[part] = least, 1.0
            largest_gap = _select(gaps[:parts], weights[:parts], float(top_k))
        size = 0
        for i in range(len(row)):
            if bits[i] & 0x7FFFFFFF <= largest_gap:
                gaps[size], weights[size] = bits[i] & 0x7FFFFFFF, 1.0
                size += 1
        largest_gap = _select(gaps[:size], weights[:size], float(top_k))
    if top_p < 1:
        size, mass = 0, 0.0
        for i in range(len(row)):
            if bits[i] & 0x7FFFFFFF <= largest_gap and row[i] > -50:  # lower ones are lost in the sum's rounding
                gaps[size], weights[size] = bits[i] & 0x7FFFFFFF, np.exp(row[i])
                mass += weights[size]
                size += 1
        largest_gap = _select(gaps[:size], weights[:size], top_p * mass)
    for i in range(len(row)):
        row[i] = -np.inf if (bits[i] & 0x7FFFFFFF > largest_gap) | (row[i] < floor) else row[i]


@njit(cache=True, nogil=True)
def _uniform(key: np.uint64, token: int) -> float:
    """SplitMix64's output number `token + 1` from `key`, as a number strictly between 0 and 1."""
    z = key + np.uint64(token + 1) * np.uint64(GOLDEN)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(MIX_1)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(MIX_2)
    z ^= z >> np.uint64(31)
    return (float(np.int64(z >> np.uint64(12))) + 0.5) * 2.0**-52


@njit(cache=True, nogil=True)
def _noisy_argmax(row: NDArray[np.float32], key: np.uint64, likeliest: int) -> int:
    winner, best = likeliest, row[likeliest] - math.log(-math.log1p(-_uniform(key, likeliest)))
    for token in range(len(row)):
        # The noise is -log(-log(1 - u)) <= -log(u). It is under 37, and under 7 for all but one u in 1,000,
        # so nearly every token is ruled out before a logarithm is taken.
        deficit = best - row[token]
        if deficit < 37:
            u = _uniform(key, token)
            if deficit < 7 or u < 1e-3:
                score = row[token] - math.log(-math.log1p(-u))
                if score > best:
                    winner, best = token, score
    return winner
