import math

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from tandem.workers.sampling import cpu_kernels
from tandem.workers.sampling.noise import GOLDEN, MIX_1, MIX_2, shared_key


def random_row(seed, size, spread):
    random = np.random.default_rng(seed)
    row = (random.normal(0, spread, size)).astype(np.float32)
    if seed % 3 == 0:
        row = row.round()  # ties
    row[1:][random.random(size - 1) < 0.2] = -np.inf
    return row - row.max()


rows = st.builds(random_row, st.integers(0, 10**6), st.integers(1, 3000), st.sampled_from([0.01, 1, 4, 100]))


@given(rows, st.integers(0, 60), st.just(1.0) | st.floats(1e-9, 0.999), st.just(-math.inf) | st.floats(-8, 0))
def test_truncation_keeps_what_sorting_would_with_ties_included(row, top_k, top_p, floor):
    ranked = np.sort(row)[::-1]
    if top_k:
        ranked = ranked[ranked >= ranked[min(top_k, len(row)) - 1]]
    if top_p < 1:
        mass = np.cumsum(np.exp(ranked.astype(np.float64)))
        ranked = ranked[: np.searchsorted(mass, top_p * mass[-1]) + 1]
    logits = torch.from_numpy(row.copy())[None]
    cpu_kernels.truncate(logits, [top_k], [top_p], [floor])
    assert np.array_equal(logits[0], np.where(row.astype(np.float64) >= max(float(ranked[-1]), floor), row, -np.inf))


@given(rows, st.integers(0, 2**64 - 1))
def test_skipping_hopeless_tokens_gives_the_argmax_under_the_full_noise(row, key):
    z = np.uint64(key) + np.arange(1, len(row) + 1, dtype=np.uint64) * np.uint64(GOLDEN)
    z = (z ^ z >> np.uint64(30)) * np.uint64(MIX_1)
    z = (z ^ z >> np.uint64(27)) * np.uint64(MIX_2)
    u = (((z ^ z >> np.uint64(31)) >> np.uint64(12)) + 0.5) / 2**52
    assert cpu_kernels.draw(torch.from_numpy(row)[None], [key]).item() == np.argmax(row - np.log(-np.log1p(-u)))


def test_a_long_tail_of_unlikely_tokens_is_drawn_as_often_as_its_mass():
    row = torch.full((1, 4001), -9.0)
    row[0, 0] = 0
    drawn = cpu_kernels.draw(row.expand(4000, -1), [shared_key(7, 0, position) for position in range(4000)])
    tail = 4000 * math.exp(-9) / (1 + 4000 * math.exp(-9))
    count = int((drawn > 0).sum())
    assert chisquare([count, 4000 - count], [4000 * tail, 4000 * (1 - tail)]).pvalue > 1e-3


def test_every_seed_choice_and_position_has_noise_of_its_own():
    keys = {shared_key(seed, choice, at) for seed in range(-8, 8) for choice in range(16) for at in range(16)}
    assert len(keys) == 16**3


@given(st.integers(1, 700), st.sampled_from([0.01, 3.0, 100.0]), st.integers(0, 99))
def test_a_score_is_that_of_a_sort_in_float64(size, spread, seed):
    draws = np.random.default_rng(seed)
    row = (draws.integers(-50, 50, size) * spread / 10).astype(np.float32)  # with ties
    row[1:][draws.random(size - 1) < 0.2] = -np.inf
    token, exact = seed % size, torch.from_numpy(row).double().log_softmax(0).numpy()
    [score] = cpu_kernels.score(torch.from_numpy(row)[None], torch.tensor([token]))
    best = np.argsort(-row, kind="stable")[:20].tolist()
    assert (score["top_ids"].tolist(), score["rank"]) == (best + [-1] * (20 - len(best)), 1 + (row > row[token]).sum())
    assert np.allclose([score["logprob"], *score["top"][:size]], exact[[token, *best]], rtol=3e-7, atol=3e-7)
