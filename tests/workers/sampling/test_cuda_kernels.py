import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from tandem.workers.sampling import cpu_kernels, cuda_kernels, cuda_parts, noise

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
    monkeypatch.setattr(cuda_parts, "PART_TOKENS", 600)
    assert_same_truncation(logits_of(1, 1700, 0), [700], [0.99], [-math.inf])


def test_the_last_bit_of_a_logit_decides_its_rank():
    logits = torch.tensor([[-1.0, 0.0, -1.0 - 2**-23, -1.0 - 2**-22]])
    cuda_kernels.truncate(logits, [3], [1.0], [-math.inf])
    assert logits.isfinite().tolist() == [[True, True, True, False]]


@pytest.mark.parametrize("vocab", [5, 1700])
def test_a_key_draws_the_token_that_it_draws_on_cpu(vocab, monkeypatch):
    monkeypatch.setattr(cuda_parts, "PART_TOKENS", 600)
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
    ours, expected = cuda_kernels.launch_score(logits, tokens)(), cpu_kernels.score(logits, tokens)
    for column in ours.dtype.names:
        assert ours[column] == pytest.approx(expected[column], abs=1e-5)


def test_a_rows_scores_have_the_same_bits_in_any_batch_and_ties_go_by_id(monkeypatch):
    monkeypatch.setattr(cuda_parts, "PART_TOKENS", 600)
    logits, tokens = logits_of(3, 1700, 0, ties=True), torch.tensor([0, 0, 0])
    together = cuda_kernels.launch_score(logits, tokens)()
    assert together[1:2].tobytes() == cuda_kernels.launch_score(logits[1:2], tokens[:1])().tobytes()
    assert together["top_ids"].tolist() == cpu_kernels.score(logits, tokens)["top_ids"].tolist()


def test_a_row_that_is_not_numbers_has_no_logprob():
    logits = torch.tensor([[0.0, math.nan, -1.0], [-math.inf] * 3, [0.0, -1.0, math.inf]])
    assert np.isnan(cuda_kernels.launch_score(logits, torch.zeros(3, dtype=torch.int64))()["logprob"]).all()


@pytest.mark.parametrize("vocab", [7, 1700])
def test_rejection_sampling_leaves_the_distribution_that_it_leaves_on_cpu(vocab, monkeypatch):
    monkeypatch.setattr(cuda_parts, "PART_TOKENS", 600)
    ours, q = logits_of(7, vocab, 0) / 3, (logits_of(6, vocab, 1) / 3).softmax(1)
    rows, q_rows, uniforms = [0, 1, 3, 4, 6], [5, 4, 0, 1, 2], [0.0, 0.999, 0.5, 0.999, 1 - 2**-53]
    q[2], proposals = ours[6].softmax(0) * 1.001, [0, *q[[4, 0, 1]].argmax(1).tolist(), 0]  # the last leaves nothing
    expected = ours.clone()
    for kernels, logits in ((cuda_kernels, ours), (cpu_kernels, expected)):
        kernels.reject(logits, rows, proposals, q, q_rows, uniforms)
    assert torch.allclose(ours.softmax(1), expected.softmax(1), atol=1e-6)
    assert ours.softmax(1)[[0, 1, 6], [0, proposals[1], 0]].tolist() == [1, 0, 1]


def test_no_noise_is_made_where_all_tokens_are_masked(monkeypatch):
    gumbel, calls = cuda_kernels._gumbel, []
    monkeypatch.setattr(cuda_kernels, "_gumbel", lambda *given: calls.append(given) or gumbel(*given))
    logits = torch.full((1, 4096), -math.inf)
    logits[0, 3000:3002] = 0
    assert cuda_kernels.draw(logits, [1]).tolist() == cpu_kernels.draw(logits, [1]).tolist()
    assert len(calls) == 1


@pytest.mark.parametrize("z", [0, 2**12, 2**30, 2**60, 2**64 // 12, 2**61, 2**63, 2**64 - 2**40, 2**64 - 1])
def test_noise_in_float32_follows_its_definition_to_the_ends_of_both_tails(z):
    exact = -math.log(-math.log1p(-((z >> 12) + 0.5) * 2.0**-52))
    for shift, factor in ((31, noise.MIX_2), (27, noise.MIX_1), (30, 1)):  # the key that gives token 0 this output
        z = (z ^ z >> shift ^ z >> 2 * shift) * pow(factor, -1, 2**64) % 2**64
    key = torch.from_numpy(np.array([(z - noise.GOLDEN) % 2**64], np.uint64).view(np.int64))
    scores, fields = torch.empty(1), torch.cat([torch.ones_like(key), key])
    cuda_kernels._noisy_argmax[1, 1](torch.zeros(1), fields, scores, torch.empty(1, dtype=torch.int32), 1, 1)
    assert scores.item() == pytest.approx(exact, abs=4e-6)
