"""A request's share of a step. The clock is one that only the plugin moves, so every count is exact."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from tandem import LogitsProcessor
from tandem.workers.engine.shares import MOST_WAITS, Shares
from tandem.workers.processors import chain, share
from tandem.workers.processors.history import View
from tandem.workers.speculation.proposers import lookup
from tests.workers.harness import ask, drive, run, submit, table_engine

TABLE = np.random.default_rng(0).normal(0, 1, (5, 5, 5)) - np.array([30, 0, 0, 0, 0])  # never ends by itself
ASK = {"prompt": "abc", "max_tokens": 12, "temperature": 1, "seed": 1}
BYSTANDER = ASK | {"max_tokens": 200, "draft_tokens": 0}


class Slow(LogitsProcessor):
    """Takes `seconds` from token `after` on. Its state shows a call that is repeated or left out."""

    class Params(BaseModel):
        seconds: float
        after: int = 0

    now = 0.0
    calls = 0

    def __call__(self, tokens, logits):
        Slow.now += self.params.seconds * (len(tokens.output) >= self.params.after)
        self.calls += 1
        logits[1 + self.calls % 4] += 1
        return logits


def slow(seconds, after=0, **fields):
    params = json.dumps({"seconds": seconds, "after": after})
    return ASK | {"processors": [{"name": "slow", "params_json": params}]} | fields


@pytest.fixture(autouse=True)
def plugins_clock(monkeypatch):
    for module in (chain, share, lookup):
        monkeypatch.setattr(module, "clock", lambda: Slow.now)


def timed_engine(draft=TABLE, **settings):
    """Its `seconds` lists what each step took."""
    engine = table_engine(TABLE, draft, {"slow": Slow}, kv_cache_tokens=2**14, **settings)
    engine.shares, engine.seconds, step = Shares(), [], engine.step

    def timed():
        before, outputs = Slow.now, step()
        engine.seconds.append(Slow.now - before)
        return outputs

    engine.step = timed
    return engine


def tokens(result):
    assert result.error is None
    return [choice.tokens for choice in result.choices]


def undisturbed(fields):
    return tokens(ask(table_engine(TABLE, "none", {"slow": Slow}), **fields))


@pytest.mark.parametrize("after", [0, 3], ids=["always slow", "suddenly slow"])
def test_other_choices_and_proposals_wait_and_the_answer_is_the_same(after):
    engine, costly = timed_engine(), slow(0.03, after, n=128, draft_tokens=32, max_tokens=5)
    result, _ = run(engine, costly, BYSTANDER)
    assert max(engine.seconds) < 2 * (0.1 + 0.03 * share.WAVE_ROWS * bool(after))  # proposing, and verifying
    assert tokens(result) == undisturbed(costly)


def test_the_choices_of_a_costly_request_take_turns():
    engine = timed_engine()
    job, result = submit(engine, slow(0.03, n=16, draft_tokens=0))
    drive(engine, {job.id: result}, 20)
    assert max(lengths := list(map(len, tokens(result)))) - min(lengths) <= 1 <= min(lengths)


def test_many_costly_requests_share_one_total():
    engine = timed_engine("none")
    results = run(engine, *[slow(0.05, max_tokens=3)] * 60, BYSTANDER)
    assert max(engine.seconds) < 0.7
    assert all(tokens(result) == undisturbed(slow(0, max_tokens=3)) for result in results[:1] + results[-2:-1])


@pytest.mark.parametrize(("seconds", "waits"), [(0.45, 4), (1000, MOST_WAITS)])
def test_a_request_whose_one_row_exceeds_its_share_sits_steps_out_but_does_not_starve(seconds, waits):
    engine = timed_engine("none")
    run(engine, slow(seconds, max_tokens=4), BYSTANDER)
    assert set(np.diff(np.flatnonzero(engine.seconds))) == {waits + 1}


def test_a_costly_request_that_is_alone_runs_in_every_step():
    engine = timed_engine("none")
    ask(engine, **slow(5, max_tokens=4))
    assert set(np.diff(np.flatnonzero(engine.seconds))) == {1}


def test_a_cheap_request_is_not_charged_for_a_costly_one_with_the_same_plugin():
    engine = timed_engine("none")
    (costly, first), (cheap, second) = submit(engine, slow(0.9)), submit(engine, slow(0, max_tokens=40))
    drive(engine, {costly.id: first, cheap.id: second}, 30)
    assert len(second.tokens) >= 25


@pytest.mark.parametrize("after", [0, 40])
def test_a_replay_after_a_failover_is_spread_over_steps(after):
    first, second, fields = (
        table_engine(TABLE, "none", {"slow": Slow}),
        timed_engine(),
        slow(0.03, after, max_tokens=90),
    )
    job, result = submit(first, fields)
    drive(first, {job.id: result}, 80)
    second.add(replace(job, progress=result.progress))
    drive(second, {job.id: result})
    assert max(second.seconds) < 0.3
    assert tokens(result) == undisturbed(fields)


def test_a_request_gets_no_more_rows_of_a_pass_than_a_prompt_does(monkeypatch):
    engine, rows = timed_engine("ngram"), []
    forward = engine.target.forward
    monkeypatch.setattr(engine.target, "forward", lambda batch: rows.append(len(batch.token_ids)) or forward(batch))
    fields = ASK | {"n": 128, "logprobs": 4, "draft_tokens": 32, "max_tokens": 40, "temperature": 0}
    result = ask(engine, **fields, prediction=ask(table_engine(TABLE), **fields | {"n": 1}).text)
    assert max(rows) == engine.scheduler.step_tokens
    assert result.accepted and tokens(result) == undisturbed(fields)


@given(st.sampled_from([0.004, 0.03, 0.3]), st.integers(0, 6), st.integers(1, 9), st.integers(0, 8), st.booleans())
@settings(max_examples=15)
def test_no_clock_changes_an_answer(seconds, after, n, draft_tokens, all_positions):
    engine, fields = timed_engine(), slow(seconds, after, n=n, draft_tokens=draft_tokens, frequency_penalty=0.3)
    engine.verifier.all_positions = all_positions
    assert tokens(run(engine, fields, ASK)[0]) == undisturbed(fields)


def test_no_built_in_copies_the_history_nor_does_a_plugin_that_does_not_read_it(monkeypatch):
    class Idle(Slow):
        """Reads nothing."""

        def __call__(self, tokens, logits):
            return logits

    since, lengths = View.since, []
    monkeypatch.setattr(View, "output", lambda _: 1 / 0)
    monkeypatch.setattr(View, "since", lambda *given: lengths.append(len(found := since(*given))) or found)
    listed = [("dry", "{}"), ("no_repeat_ngram", '{"size": 30}'), ("idle", '{"seconds": 0}')]
    fields = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1, "bad_words": ["aaa"]}
    fields |= {"processors": [{"name": name, "params_json": params} for name, params in listed]}
    result = ask(
        table_engine(TABLE, TABLE, {"idle": Idle}), **BYSTANDER | fields | {"min_tokens": 200, "draft_tokens": 3}
    )
    assert (result.error, len(result.tokens)) == (None, 200)
    assert max(lengths) <= 30
