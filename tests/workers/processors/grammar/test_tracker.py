"""Where an answer reaches a limit depends on its tokens alone, and the step loop never waits long for a mask."""

import itertools
import threading
from dataclasses import replace

import pytest
from llguidance import LLParserLimits

from tandem.workers.errors import InvalidRequest
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.grammar import compiler, cursor, matchers, tracker
from tandem.workers.protocol import Progress
from tests.workers.harness import COUNT, ask, drive, make_engine, submit
from tests.workers.processors.rows import END, allowed, chain_of, ids_of, processed

AMBIGUOUS = 'start: e\ne: e "+" e | e "*" e | /[0-9]/'
ENDLESS = {"prompt": COUNT, "grammar": AMBIGUOUS, "logit_bias": {END: -100}, "temperature": 1, "seed": 1}


@pytest.fixture
def limit(monkeypatch):
    def lower(name, **limits):
        monkeypatch.setattr(matchers, name, LLParserLimits(**limits, verbose_errors=False))

    compiler.slot_of.cache_clear()
    yield lower
    compiler.slot_of.cache_clear()


@pytest.fixture(scope="module")
def engine(tiny_model, tiny_draft):
    return make_engine(tiny_model, tiny_draft)


def continued(engine, fields, tokens):
    job, result = submit(engine, fields)
    engine.abort(job.id)
    engine.add(replace(job, id="moved", progress=(Progress(tuple(tokens)),)))
    drive(engine, {"moved": result})
    return result


def test_an_ambiguous_grammar_catches_up_with_520_tokens_whatever_the_clock_says(monkeypatch):
    monkeypatch.setattr(tracker, "monotonic", itertools.count(step=0.02).__next__)
    output = [token for char in "1+2*" * 130 for token in ids_of(char)]
    assert allowed(chain_of(grammar=AMBIGUOUS), output) >= {token for char in "0123456789" for token in ids_of(char)}


def test_an_answer_is_the_same_on_the_step_loop_off_it_and_after_a_failover(engine, limit):
    fields = {**ENDLESS, "max_tokens": 60, "draft_tokens": 3}
    undisturbed = ask(engine, **fields).tokens
    limit("STEP_LOOP_LIMITS", max_items_in_row=30)
    compiler.slot_of.cache_clear()
    assert ask(engine, **fields).tokens == undisturbed and len(undisturbed) == 60
    for moved_at in (5, 50):
        assert continued(engine, fields, undisturbed[:moved_at]).tokens == undisturbed[moved_at:]


def test_a_limit_ends_an_answer_at_the_same_token_after_a_failover(engine, limit):
    limit("STEP_LOOP_LIMITS", max_items_in_row=30)
    limit("LIMITS", max_items_in_row=60)
    first = ask(engine, **ENDLESS, max_tokens=99)
    second = continued(engine, {**ENDLESS, "max_tokens": 99}, first.tokens[:-3])
    assert isinstance(first.error, InvalidRequest) and "max is 60" in str(first.error)
    assert (second.tokens, str(second.error)) == (first.tokens[-3:], str(first.error))


def test_other_requests_are_answered_while_a_costly_mask_is_computed(engine, limit, monkeypatch):
    limit("STEP_LOOP_LIMITS", max_items_in_row=1)
    release, start = threading.Event(), cursor.PrivateCursor._start
    monkeypatch.setattr(cursor.PrivateCursor, "_start", lambda *arguments: release.wait(60) and start(*arguments))
    job, costly = submit(engine, {**ENDLESS, "max_tokens": 9, "draft_tokens": 0})
    drive(engine, {job.id: costly}, steps=1)
    other, plain = submit(engine, {"prompt": COUNT, "max_tokens": 12})
    drive(engine, {other.id: plain})  # any output for the first job would be a KeyError here
    assert len(plain.tokens) == 12
    release.set()
    drive(engine, {job.id: costly})
    assert len(costly.tokens) == 9


def test_one_call_catches_up_only_for_its_time(monkeypatch):
    monkeypatch.setattr(tracker, "monotonic", itertools.count(step=tracker.CATCH_UP_SECONDS / 9.5).__next__)
    chain, tokens = chain_of(regex="[ab]+"), Tokens((5,), tuple(ids_of("a") * 200))
    assert chain.fork().forced(tokens) == []
    assert [chain.ready(tokens) for _ in range(20)] == [False] * 19 + [True]


def test_an_answer_that_exhausts_the_lexer_harms_no_other_with_the_same_grammar(limit):
    for name in ("LIMITS", "STEP_LOOP_LIMITS"):
        limit(name, max_lexer_states=300)
    fields, [a], [b], [c] = {"regex": "ac{900}|bcc"}, *map(ids_of, "abc")
    running = chain_of(**fields)
    assert allowed(running, [b]) == {c}
    with pytest.raises(InvalidRequest, match="too many states"):
        processed(chain_of(**fields), [a] + [c] * 800)
    assert END in allowed(running, [b, c, c])
    assert chain_of(**fields).forced(Tokens((5,), (b,))) == [c, c]
