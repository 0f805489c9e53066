import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from tandem.workers.sampling import cpu_kernels, cuda_kernels

pytestmark = pytest.mark.usefixtures("quiet_interpreter")


def logits_of(rows, vocab, seed, *, ties=False):
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(rows, vocab, generator=generator)
    logits[:, 1:][torch.rand(rows, vocab - 1, generator=generator) < 0.2] = -torch.inf
    logits = logits.round() if ties else logits
    return logits - logits.amax(1, keepdim=True)


def assert_same_truncation(logits, *limits):
    expected = logits.clone()
    cpu_kernels.truncate(expected, *limits)
    cuda_kernels.truncate(logits, *limits)
    assert torch.equal(logits, expected)


@settings(max_examples=8)
@given(
    vocab=st.sampled_from([3, 100, 513]),
    limits=st.lists(
        st.tuples(
            st.sampled_from([0, 1, 2, 40, 99, 2**32 - 1]),
            st.sampled_from([1.0, 1e-300, 0.31, 0.9, 0.999]),
            st.sampled_from([-math.inf, -4.0, 0.0]),
        ),
        min_size=2,
        max_size=2,
    ),
    ties=st.booleans(),
    seed=st.integers(0, 99),
)
def test_truncation_keeps_the_tokens_that_the_cpu_keeps(vocab, limits, ties, seed):
    assert_same_truncation(logits_of(2, vocab, seed, ties=ties), *map(list, zip(*limits, strict=True)))


def test_a_row_in_several_parts_is_truncated_as_one(monkeypatch):
    monkeypatch.setattr(cuda_kernels, "PART_TOKENS", 600)
    assert_same_truncation(logits_of(1, 1700, 0), [700], [0.99], [-math.inf])


def test_the_last_bit_of_a_logit_decides_its_rank():
    logits = torch.tensor([[-1.0, 0.0, -1.0 - 2**-23, -1.0 - 2**-22]])
    cuda_kernels.truncate(logits, [3], [1.0], [-math.inf])
    assert logits.isfinite().tolist() == [[True, True, True, False]]


@pytest.mark.parametrize("vocab", [5, 1700])
def test_a_key_draws_the_token_that_it_draws_on_cpu(vocab, monkeypatch):
    monkeypatch.setattr(cuda_kernels, "PART_TOKENS", 600)
    chance = random.Random(vocab)
    keys = [None, None, 0, 2**63, 2**64 - 1, *(chance.getrandbits(64) for _ in range(11))]
    logits = (logits_of(len(keys), vocab + 3, 0) / 4).round()[:, :vocab]  # flat, with ties, and with gaps between rows
    drawn = cuda_kernels.draw(logits, keys)
    assert drawn.tolist() == cpu_kernels.draw(logits.contiguous(), keys).tolist()
    assert (drawn != logits.argmax(1)).sum() > 3


def test_a_row_that_is_not_numbers_draws_no_token():
    logits = torch.tensor([[0.0, math.nan, -1.0], [-math.inf] * 3, [0.0, -1.0, math.inf], [math.nan] * 3])
    cuda_kernels.truncate(logits[3:], [2], [0.5], [-1.0])
    for keys in ([7] * 4, [None, None, None, 7], [None] * 4):
        assert cuda_kernels.draw(logits, keys).tolist() == cpu_kernels.draw(logits, keys).tolist() == [-1] * 4


@pytest.mark.parametrize("vocab", [3, 513])
def test_scores_are_the_cpus_up_to_rounding(vocab):
    logits, tokens = logits_of(4, vocab, 0).clamp_min(-30 - torch.arange(vocab)), torch.tensor([0, 1, 2, 0])
    ours, expected = cuda_kernels.score(logits, tokens), cpu_kernels.score(logits, tokens)
    for column in ours.dtype.names:
        assert ours[column] == pytest.approx(expected[column], abs=1e-5)
