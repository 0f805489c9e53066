"""Several steps in flight."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.workers.models.runner import LocalRunner
from tests.workers.harness import drive, run, submit, table_engine

TABLE = np.random.default_rng(0).normal(size=(5, 5, 5))
DRAFT = TABLE + np.random.default_rng(1).normal(size=(5, 5, 5)) / 2


class LateRunner:
    """Runs each pass only when it is waited for, as a split model's last stage does."""

    def __init__(self, model, depth):
        self.depth, self.local, self.batches = depth, LocalRunner(model), []

    def launch(self, batch):
        self.batches.append(batch)
        return lambda: self.local.launch(batch)()


def deep_engine(depth, **settings):
    engine = table_engine(TABLE, DRAFT, max_context=96, **settings)
    engine.runner = LateRunner(engine.target, depth)
    return engine


def request(seed, length, **fields):
    prompt = [1 + (seed % 2 + index // 3) % 4 for index in range(length)]
    return {"prompt_token_ids": prompt, "max_tokens": 25, "ignore_eos": True, "temperature": 1, "seed": seed} | fields


def answer(result):
    return result.error, result.scores, [(choice.tokens, choice.logprobs) for choice in result.choices]


OPTIONS = st.fixed_dictionaries(
    {"logprobs": st.just(1)},
    optional={"n": st.integers(1, 3), "draft_tokens": st.integers(0, 4), "prompt_logprobs": st.just(1)},
)


@settings(max_examples=12)
@given(
    st.integers(2, 4),
    st.sampled_from([96, 160, 4096]),
    st.lists(st.tuples(st.integers(1, 60), OPTIONS, st.none() | st.integers(1, 12)), min_size=1, max_size=6),
)
def test_no_answer_changes_whatever_is_aborted_or_preempted_meanwhile(depth, cache, cases):
    requests = [request(seed, length, **options) for seed, (length, options, _) in enumerate(cases)]
    expected = run(table_engine(TABLE), *requests)
    engine = deep_engine(depth, kv_cache_tokens=cache, step_tokens=24)
    jobs = [submit(engine, fields) for fields in requests]
    results = {job.id: result for job, result in jobs}
    for (job, result), (_, _, steps) in zip(jobs, cases, strict=True):
        if steps:
            drive(engine, results, steps)
            if not result.done:
                engine.abort(job.id)
                del results[job.id]
    drive(engine, results)
    for (job, result), undisturbed in zip(jobs, expected, strict=True):
        assert job.id not in results or answer(result) == answer(undisturbed)
    assert engine.stats().used_blocks == 0


@pytest.mark.parametrize(("depth", "sizes"), [(2, {4}), (3, {2, 3}), (4, {2})])
def test_streams_that_began_together_are_spread_evenly_over_the_steps(depth, sizes):
    engine = deep_engine(depth)
    run(engine, *(request(seed, 3, draft_tokens=0) for seed in range(8)))
    assert {len(batch.token_ids) for batch in engine.runner.batches[1 : 20 * depth]} <= sizes


def test_a_request_that_cannot_afford_all_its_choices_keeps_no_later_one_waiting():
    engine = deep_engine(2)
    (many, slow), (one, quick) = submit(engine, request(0, 3, n=16)), submit(engine, request(1, 3))
    allot = engine.shares.allot

    def one_choice_a_step(batch, *args, **kwargs):
        first = next((entry for entry in batch if entry.sequence.job.id == many.id), None)
        return allot([entry for entry in batch if entry is first or entry.sequence.job.id == one.id], *args, **kwargs)

    engine.shares.allot = one_choice_a_step
    while not quick.done:
        drive(engine, {many.id: slow, one.id: quick}, 1)
    assert not any(choice.reason for choice in slow.choices[8:])
    assert sum(len(choice.tokens) for choice in slow.choices) < 8 * 25
