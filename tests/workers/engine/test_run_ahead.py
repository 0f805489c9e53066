"""Steps as a GPU takes them: drafts that the host does not see, and the next step launched before this one ends."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.workers.engine.run_ahead import REST_STEPS
from tests.workers.engine.test_step import DRAFT, TABLE, answer, request
from tests.workers.harness import ask, drive, like_a_gpu, run, submit, table_engine
from tests.workers.speculation.test_exactness import Momentum, named

PLUGINS = {"momentum": Momentum}
RULES = [
    {},
    {"ignore_eos": False},
    {"stop": ["ab"]},
    {"frequency_penalty": 0.5, "bad_words": ["cc"], "min_tokens": 3},
    {"regex": "(a|bc|cb)+", "ignore_eos": False},
    {"prompt_logprobs": 1},
    named("momentum"),
]
OPTIONS = st.fixed_dictionaries(
    {"logprobs": st.just(1), "n": st.integers(1, 3), "max_tokens": st.integers(1, 30)},
    optional={"draft_tokens": st.sampled_from([0, 0, 0, 3])},
)
CASES = st.tuples(st.integers(1, 60), OPTIONS, st.sampled_from(RULES), st.integers(0, 5), st.booleans())


def counting_steps_ahead(engine):
    launch, engine.ahead = engine.launch, []

    def counted(*given, ahead=False):
        if step := launch(*given, ahead=ahead):
            engine.ahead.append(ahead)
        return step

    engine.launch = counted
    return engine


@settings(max_examples=40)
@given(st.sampled_from([96, 160, 4096]), st.booleans(), st.lists(CASES, min_size=1, max_size=5))
def test_no_answer_changes_whatever_arrives_ends_or_is_preempted_meanwhile(cache, speculation_pays, cases):
    requests = [request(seed, length, **options | rules) for seed, (length, options, rules, *_) in enumerate(cases)]
    expected = run(table_engine(TABLE, plugins=PLUGINS), *requests)
    engine = like_a_gpu(table_engine(TABLE, DRAFT, PLUGINS, max_context=96, kv_cache_tokens=cache, step_tokens=24))
    record = engine.run_ahead.record
    engine.run_ahead.record = lambda gain: record(2 if speculation_pays else -99)
    results, kept = {}, {}
    for fields, undisturbed, (*_, steps, aborted) in zip(requests, expected, cases, strict=True):
        job, result = submit(engine, fields)
        results[job.id] = result
        drive(engine, results, steps)
        if aborted and steps == 3:
            engine.abort(job.id)
            del results[job.id]
        else:
            kept[job.id] = undisturbed
    drive(engine, results)
    assert [answer(results[job_id]) for job_id in kept] == list(map(answer, kept.values()))
    assert engine.stats().used_blocks == 0


def test_without_proposals_every_step_but_the_first_runs_ahead_and_choices_still_share_their_prompt():
    engine = counting_steps_ahead(like_a_gpu(table_engine(TABLE, step_tokens=16)))
    before, result = engine.target.rows, ask(engine, **request(0, 49, n=3, draft_tokens=0))
    assert engine.ahead[0] is False and all(engine.ahead[1:]) and len(result.tokens) == 25
    assert engine.target.rows - before == 48 + 3 * 25


def test_where_speculation_does_not_pay_it_is_only_tried_now_and_then():
    engine = counting_steps_ahead(like_a_gpu(table_engine(TABLE)))
    record = engine.run_ahead.record
    engine.run_ahead.record = lambda gain: record(0.8)
    ask(engine, **request(0, 3, max_tokens=200))
    assert 1 <= engine.ahead[100:].count(False) <= 2 * (1 + 100 // REST_STEPS)  # the step after proposals waits too


def test_a_request_that_asks_for_draft_tokens_gets_them_although_the_worker_was_running_ahead():
    engine = like_a_gpu(table_engine(TABLE, TABLE))
    engine.run_ahead.record(-99)
    job, result = submit(engine, request(0, 3, max_tokens=200))
    drive(engine, {job.id: result}, 3)
    asking, drafted = submit(engine, request(1, 3, draft_tokens=3))
    drive(engine, {job.id: result, asking.id: drafted})
    assert (drafted.steps, drafted.accepted) == (7, 18)


def test_a_target_that_gives_nan_ends_its_request_although_the_next_step_was_launched():
    broken = TABLE.copy()
    broken[:, 4] = np.nan
    engine = like_a_gpu(table_engine(broken))
    failed, other = run(engine, request(0, 3, draft_tokens=0), request(1, 3, draft_tokens=0, allowed_token_ids=[1, 2]))
    assert "NaN" in str(failed.error) and failed.tokens[-1] == 4
    assert (other.error, len(other.tokens)) == (None, 25)
