import json
import threading

import numpy as np
import pytest
from pydantic import BaseModel

from tandem import LogitsProcessor
from tandem.workers.engine import admission
from tandem.workers.errors import InvalidRequest, ProcessorError
from tandem.workers.protocol import FinishReason
from tests.workers.harness import TableModel, ask, drive, run, submit, table_engine
from tests.workers.speculation.test_exactness import named

TABLE = np.random.default_rng(0).normal(0, 1, (5, 5, 5)) - np.array([30, 0, 0, 0, 0])  # never ends by itself
HOSTILE = -TABLE - np.array([60, 0, 0, 0, 0])  # likes what TABLE dislikes, but for the end
ASK = {"prompt": "abc", "max_tokens": 30, "temperature": 1, "seed": 1, "draft_tokens": 4}


class Spy(LogitsProcessor):
    """Records its calls, and raises at the output length `fails_at`."""

    class Params(BaseModel):
        fails_at: int = -1

    instances = []

    def __init__(self, tokenizer, params):
        super().__init__(tokenizer, params)
        self.calls = []
        self.instances.append(self)

    def __call__(self, tokens, logits):
        if len(tokens.output) == self.params.fails_at:
            raise RuntimeError("no")
        self.calls.append(tokens.output)
        return logits


class NoDoubleA(LogitsProcessor):
    """Bans 'aa', and raises if it is ever shown that history."""

    class Params(BaseModel):
        pass

    pure = True

    def __call__(self, tokens, logits):
        if tokens.output[-2:] == (1, 1):
            raise RuntimeError("an impossible history")
        if tokens.output[-1:] == (1,):
            logits[1] = -np.inf
        return logits


@pytest.fixture(scope="module")
def expected():
    return ask(table_engine(TABLE), **ASK).tokens


@pytest.mark.parametrize("draft", [TABLE, HOSTILE, "ngram"], ids=["good", "hostile", "ngram"])
def test_a_processor_is_called_once_per_token_in_order_with_the_true_history(draft):
    result = ask(table_engine(TABLE, draft, {"spy": Spy}), **ASK, **named("spy"))
    assert result.drafted > 0
    assert Spy.instances[-1].calls == [tuple(result.tokens[:length]) for length in range(30)]


@pytest.mark.parametrize("fails_at", range(7))
def test_a_processor_that_raises_ends_all_its_requests_choices_and_no_other(expected, fails_at):
    failing = ASK | named("spy", json.dumps({"fails_at": fails_at})) | {"n": 2}
    before, failed, after = run(table_engine(TABLE, TABLE, {"spy": Spy}), ASK, failing, ASK)
    assert isinstance(failed.error, ProcessorError) and "spy" in str(failed.error)
    assert max(len(choice.tokens) for choice in failed.choices) == fails_at
    assert failed.tokens == expected[: len(failed.tokens)]
    assert before.tokens == after.tokens == expected


@pytest.mark.parametrize("all_positions", [False, True])
def test_an_error_in_a_row_that_verification_never_reaches_does_not_count(all_positions):
    engine = table_engine(TABLE + np.array([0, 9, 0, 0, 0]), "none", {"rule": NoDoubleA})
    engine.verifier.all_positions = all_positions
    result = ask(engine, **ASK, **named("rule"), prediction="a" * 30)
    assert (result.error, result.reason) == (None, FinishReason.LENGTH)
    assert result.drafted > result.accepted


def test_a_fork_that_fails_costs_only_speed_and_is_counted(expected):
    class Unforkable(Spy):
        """Cannot be copied."""

        def fork(self):
            raise RuntimeError("no")

    engine = table_engine(TABLE, TABLE, {"spy": Unforkable})
    assert ask(engine, **ASK, **named("spy")).tokens == expected
    assert engine.stats().fork_failures > 0


def test_requests_join_and_leave_between_steps(expected):
    engine = table_engine(TABLE, TABLE)
    (first, kept), (second, dropped) = submit(engine, ASK), submit(engine, ASK)
    results = {first.id: kept, second.id: dropped}
    drive(engine, results, 2)
    engine.abort(second.id)
    engine.abort("never seen")
    third, late = submit(engine, ASK)
    drive(engine, {first.id: kept, third.id: late})
    assert kept.tokens == late.tokens == expected
    assert engine.stats().used_blocks == 0


@pytest.mark.parametrize("size", [4, 8])
def test_a_draft_with_a_vocabulary_of_another_size_works(expected, size):
    table = np.pad(TABLE, (0, 3), constant_values=5.0)[:size, :size, :size]
    result = ask(table_engine(TABLE, TableModel(table)), **ASK)
    assert (result.tokens, result.accepted > 0) == (expected, True)


def test_a_draft_with_a_shorter_context_stops_proposing(expected):
    result = ask(table_engine(TABLE, TableModel(TABLE, max_context=12)), **ASK)
    assert (result.tokens, result.accepted > 0) == (expected, True)


def test_a_prompt_three_tokens_short_of_the_context_ends_with_length():
    result = ask(table_engine(TABLE, TABLE, kv_cache_tokens=64), prompt="a" * 61, draft_tokens=8)
    assert (len(result.tokens), result.reason) == (3, FinishReason.LENGTH)


def test_the_draft_does_nothing_before_the_first_token():
    draft = TableModel(TABLE)
    engine = table_engine(TABLE, draft, step_tokens=16)
    job, result = submit(engine, ASK | {"prompt": "abc " * 20})
    before = draft.rows
    drive(engine, {job.id: result}, 1)
    assert (len(result.tokens), draft.rows) == (1, before)


def test_a_cached_prefix_that_the_draft_never_saw_is_filled_in_once():
    draft = TableModel(TABLE)
    engine, fields = table_engine(TABLE, draft), ASK | {"prompt": "cab " * 16 + "a", "max_tokens": 3, "draft_tokens": 1}
    engine.drafter.proposers = engine.drafter.proposers[-1:]
    ask(engine, **fields | {"draft_tokens": 0})
    rows = []
    for _ in range(2):
        before = draft.rows
        assert ask(engine, **fields | {"prompt": "cab " * 16 + "b", "seed": 2}).cached == 64
        rows.append(draft.rows - before)
    assert rows == [66, 2]


def test_a_draft_that_gives_nan_changes_nothing_and_a_target_that_does_ends_the_request(expected):
    broken = np.full_like(TABLE, np.nan)
    assert ask(table_engine(TABLE, broken), **ASK).tokens == expected
    for fields in ({"temperature": 0}, {"top_p": 0.5}):
        assert "NaN" in str(ask(table_engine(broken), **ASK | fields).error)


@pytest.mark.parametrize("extreme", [{"temperature": 1e-300}, {"top_p": 1e-300}, {"min_p": 1}, {"top_k": 1}])
def test_sampling_at_its_narrowest_is_greedy(extreme):
    engine = table_engine(TABLE, HOSTILE)
    assert ask(engine, **ASK | extreme | {"seed": None}).tokens == ask(engine, **ASK | {"temperature": 0}).tokens


def test_processors_that_leave_no_token_are_the_requests_fault():
    result = ask(table_engine(TABLE, TABLE), **ASK, allowed_token_ids=[1], bad_words=["aaa"])
    assert isinstance(result.error, InvalidRequest)


def test_a_constructor_that_never_returns_fails_its_own_request(expected, monkeypatch):
    release = threading.Event()

    class Stuck(Spy):
        """Waits in its constructor."""

        def __init__(self, tokenizer, params):
            release.wait()

    monkeypatch.setattr(admission, "BUILD_SECONDS", 0.05)
    stuck, other = run(table_engine(TABLE, TABLE, {"stuck": Stuck}), ASK | named("stuck"), ASK)
    release.set()
    assert isinstance(stuck.error, ProcessorError)
    assert other.tokens == expected


@pytest.mark.parametrize("constraint", [{"regex": "abc cba"}, named("regex", '{"pattern": "abc cba"}')])
def test_forced_tokens_are_free_proposals_however_the_constraint_is_named(constraint):
    result = ask(table_engine(TABLE, "ngram"), **ASK | constraint | {"draft_tokens": 8})
    assert (result.text, result.accepted, result.steps) == ("abc cba", 6, 2)


def test_choices_share_pure_built_ins_but_never_a_plugin():
    engine = table_engine(TABLE, "none", {"spy": Spy})
    job, result = submit(engine, ASK | named("spy") | {"n": 2, "bad_words": ["c"]})
    drive(engine, {job.id: result}, 1)
    first, second = ([entry.processor for entry in sequence.chain.entries] for sequence in engine.scheduler.running)
    assert [one is other for one, other in zip(first, second, strict=True)] == [False, True]


def test_any_fault_in_setting_a_request_up_ends_that_request_alone(expected, monkeypatch):
    engine = table_engine(TABLE)
    with monkeypatch.context() as patched:
        patched.setattr(engine.preprocessor.chains, "build", lambda *_, **__: [0] * 2**60)
        assert "MemoryError" in str(ask(engine, **ASK).error)
    assert ask(engine, **ASK).tokens == expected
