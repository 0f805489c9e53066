"""The sampler's primitives on a GPU that need a row's softmax: logprobs and rejection sampling.

A row is summed in parts that follow from the vocabulary's size alone, and in one order. So its bits do not depend on
the batch, as those of torch's `log_softmax` do.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.workers.limits import MAX_LOGPROBS
from tandem.workers.sampling.cuda_parts import PARTS, STEP, grid_of, own_part
from tandem.workers.sampling.logprobs import SCORE, Scores
from tandem.workers.transfer import Download, upload

_SUMMARY = tl.constexpr(4)  # of a part: its maximum, its sum below that, its logits above the token's, the token's
_TOP, _TOP_LANES = tl.constexpr(MAX_LOGPROBS), tl.constexpr(triton.next_power_of_2(MAX_LOGPROBS))
_LAST_RESORT = tl.constexpr(-1e30)  # a logit that is drawn only if no other is finite


def launch_score(logits: Tensor, tokens: Tensor) -> Callable[[], Scores]:
    """Each row's logprob and rank of its token, and its likeliest tokens. Of equal ones, the lower id comes first."""
    (rows, vocab), device = logits.shape, logits.device
    summaries = _summarize(logits, torch.stack([torch.arange(rows, device=device), tokens]).int())
    # No two keys are equal, so the result does not depend on the way that `topk` picks for this batch.
    keys, count = logits.new_empty((rows, vocab), dtype=torch.int64), min(MAX_LOGPROBS, vocab)
    _sort_keys[grid_of(rows, vocab)](logits, keys, logits.stride(0), vocab)
    best, words = keys.topk(count).indices, logits.new_empty((rows, SCORE.itemsize // 4), dtype=torch.int32)
    _write_scores[(rows,)](logits, summaries, best, words, logits.stride(0), summaries.shape[1], count)
    download = Download(words)
    return lambda: download.read().view(SCORE)[:, 0]


def reject(
    logits: Tensor,
    rows: Sequence[int],
    proposals: Sequence[int],
    q: Tensor,
    q_rows: Sequence[int],
    uniforms: Sequence[float],
) -> None:
    fields = np.empty((4, len(rows)), np.int32)
    fields[:3] = rows, proposals, q_rows
    # Rounding could make a uniform 1, which would reject a proposal whose p equals its q.
    fields[3].view(np.float32)[:] = np.minimum(uniforms, 1 - 2.0**-24)
    on_device, vocab = upload(fields, logits.device), logits.shape[1]
    summaries = _summarize(logits, on_device)
    _reject[grid_of(len(rows), vocab)](logits, on_device, summaries, q, logits.stride(0), q.stride(0), vocab)


def _summarize(logits: Tensor, fields: Tensor) -> Tensor:
    """`fields` is int32, and starts with a line of rows and a line of their tokens."""
    grid = grid_of(fields.shape[1], logits.shape[1])
    summaries = logits.new_empty((*grid, _SUMMARY.value))
    _summarize_parts[grid](logits, fields, summaries, logits.stride(0), logits.shape[1])
    return summaries


@triton.jit(do_not_specialize=["logits", "stride", "vocab"])
def _summarize_parts(
    logits: tl.tensor, fields: tl.tensor, summaries: tl.tensor, stride: tl.tensor, vocab: tl.tensor
) -> None:
    item = tl.program_id(0)
    row = logits + tl.load(fields + item).to(tl.int64) * stride
    own = tl.load(row + tl.load(fields + tl.num_programs(0) + item))
    low, high = own_part(vocab)
    peaks = tl.full([STEP], -float("inf"), tl.float32)
    for at in range(low, high, STEP):
        tokens = at + tl.arange(0, STEP)
        x = tl.load(row + tokens, tokens < high, -float("inf"))
        peaks = tl.where(x > peaks, x, peaks)
    peak = tl.max(peaks, 0)
    sums, above = tl.zeros([STEP], tl.float32), tl.zeros([STEP], tl.float32)
    for at in range(low, high, STEP):
        tokens = at + tl.arange(0, STEP)
        x = tl.load(row + tokens, tokens < high, -float("inf"))
        sums += tl.where(x == -float("inf"), 0.0, tl.exp(x - peak))  # NaN is kept
        above += tl.where(x > own, 1.0, 0.0)
    place = summaries + (item.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * _SUMMARY
    tl.store(place, peak)
    tl.store(place + 1, tl.sum(sums, 0))
    tl.store(place + 2, tl.sum(above, 0))
    tl.store(place + 3, own)


@triton.jit
def _of_row(summaries: tl.tensor, parts: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's row: its maximum, the log of its sum below that, and its token's rank and logit."""
    first, part = summaries + tl.program_id(0).to(tl.int64) * parts * _SUMMARY, tl.arange(0, PARTS)
    places, exists = first + part * _SUMMARY, part < parts
    peaks = tl.load(places, exists, -float("inf"))
    peak = tl.max(peaks, 0)
    total = tl.sum(tl.load(places + 1, exists, 0.0) * tl.exp(peaks - peak), 0)
    return peak, tl.log(total), 1 + tl.sum(tl.load(places + 2, exists, 0.0), 0).to(tl.int32), tl.load(first + 3)


@triton.jit(do_not_specialize=["logits", "stride", "vocab"])
def _sort_keys(logits: tl.tensor, keys: tl.tensor, stride: tl.tensor, vocab: tl.tensor) -> None:
    """Integers that sort as the logits do, and then by falling id."""
    row = tl.program_id(0).to(tl.int64)
    low, high = own_part(vocab)
    for at in range(low, high, STEP):
        tokens = at + tl.arange(0, STEP)
        bits = tl.load(logits + row * stride + tokens, tokens < high, 0.0).to(tl.int32, bitcast=True)
        ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)
        tl.store(keys + row * vocab + tokens, (ordered << 32) - tokens, tokens < high)


@triton.jit(do_not_specialize=["logits", "stride", "parts", "count"])
def _write_scores(
    logits: tl.tensor,
    summaries: tl.tensor,
    best: tl.tensor,
    words: tl.tensor,
    stride: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
) -> None:
    """One record of `SCORE`."""
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, _TOP_LANES)
    peak, total, rank, own = _of_row(summaries, parts)
    ids = tl.load(best + row * count + places, places < count, -1)
    top = tl.where(places < count, tl.load(logits + row * stride + ids, places < count, 0.0) - peak - total, 0.0)
    record = words + row * (2 + 2 * _TOP)
    tl.store(record, (own - peak - total).to(tl.int32, bitcast=True))
    tl.store(record + 1, rank)
    tl.store(record + 2 + places, ids.to(tl.int32), places < _TOP)
    tl.store(record + 2 + _TOP + places, top.to(tl.int32, bitcast=True), places < _TOP)


@triton.jit(do_not_specialize=["logits", "q", "stride", "q_stride", "vocab"])
def _reject(
    logits: tl.tensor,
    fields: tl.tensor,
    summaries: tl.tensor,
    q: tl.tensor,
    stride: tl.tensor,
    q_stride: tl.tensor,
    vocab: tl.tensor,
) -> None:
    item, items = fields + tl.program_id(0), tl.num_programs(0)
    row, proposal = logits + tl.load(item).to(tl.int64) * stride, tl.load(item + items)
    q_row = q + tl.load(item + 2 * items).to(tl.int64) * q_stride
    uniform = tl.load(item + 3 * items).to(tl.float32, bitcast=True)
    peak, total, _, own = _of_row(summaries, tl.num_programs(1))
    accepted = uniform * tl.load(q_row + proposal) < tl.exp(own - peak - total)
    # Where p and q differ by rounding alone, nothing is left to recover from, and the proposal stands.
    kept = tl.where(accepted, 0.0, tl.where(own == -float("inf"), own, _LAST_RESORT))
    kept = tl.where(total == total, kept, total)  # a row that is not numbers stays so
    low, high = own_part(vocab)
    for at in range(low, high, STEP):
        tokens = at + tl.arange(0, STEP)
        recovers = (tokens < high) & (accepted == 0)
        p = tl.exp(tl.load(row + tokens, recovers, -float("inf")) - peak - total)
        rest = p - tl.load(q_row + tokens, recovers, 0.0)
        residual = tl.where(rest > 0, tl.log(rest), -float("inf"))
        tl.store(row + tokens, tl.where(tokens == proposal, kept, residual), tokens < high)
