"""Running out of memory in a step. The error is raised by hand, and the engine's answer to it is real."""

import random

import numpy as np
import pytest
import torch
from pydantic import BaseModel

from tandem.workers.engine import capacity
from tandem.workers.errors import InvalidRequest, Overloaded, Unavailable
from tandem.workers.processors.base import LogitsProcessor
from tandem.workers.processors.builtin import penalties
from tandem.workers.speculation import verifier
from tests.workers.harness import ask, drive, like_a_gpu, resumed, run, submit, table_engine

pytestmark = pytest.mark.usefixtures("quiet_interpreter")

TABLE = np.random.default_rng(0).normal(size=(5, 5, 5))
DRAFT = TABLE + np.random.default_rng(1).normal(size=(5, 5, 5)) / 2
REQUESTS = [
    {
        "prompt_token_ids": [1 + seed % 4, 2, 3] * (1 + seed),
        "max_tokens": 30,
        "ignore_eos": True,
        "temperature": 1,
        "seed": seed,
        "draft_tokens": 3,
        "frequency_penalty": 0.2,
        "logprobs": 1,
    }
    for seed in range(8)
]


class Stateful(LogitsProcessor):
    """Changes nothing, but does not say that it is pure."""

    class Params(BaseModel):
        pass

    def __call__(self, tokens, logits):
        return logits


class Pure(Stateful):
    """Changes nothing."""

    pure = True

    def __call__(self, tokens, logits):
        return logits


def exhaust_memory(monkeypatch, owner, name, when):
    work, failures = getattr(owner, name), []

    def failing(*args):
        if when(*args):
            failures.append(args)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return work(*args)

    monkeypatch.setattr(owner, name, failing)
    return failures


def answers(results):
    return [(result.error, result.tokens, result.logprobs, result.text) for result in results]


@pytest.mark.parametrize("place", ["target", "draft", "sampler", "logprobs", "built-in", "plugin"])
def test_running_out_of_memory_anywhere_makes_steps_smaller_and_changes_no_answer(place, monkeypatch):
    requests = [fields | {"processors": [{"name": "pure"}]} for fields in REQUESTS]
    requests[::2] = [fields | {"draft_tokens": 0, "max_tokens": 60} for fields in requests[::2]]  # these run ahead
    expected = answers(run(table_engine(TABLE, DRAFT, {"pure": Pure}), *requests))
    monkeypatch.setattr(capacity, "RECOVERY_STEPS", 1)
    monkeypatch.setattr(verifier, "SAMPLER_ROWS", 3)
    engine, chance = like_a_gpu(table_engine(TABLE, DRAFT, {"pure": Pure})), random.Random(0)
    owner, name = {
        "target": (engine.target, "forward"),
        "draft": (engine.drafter.proposers[-1].model, "forward"),
        "sampler": (engine.verifier.sampler, "draw"),
        "logprobs": (engine.verifier.sampler, "launch_score"),
        "built-in": (penalties, "add"),
        "plugin": (Pure, "__call__"),
    }[place]
    sizes = [0]  # of the target's passes, in sequences
    exhaust_memory(monkeypatch, engine.target, "forward", lambda batch: sizes.append(len(batch.starts) - 1))

    def is_short(*_):
        return chance.random() < 0.3 and (sizes[-1] if place == "plugin" else len(engine.scheduler.running)) > 1

    failures = exhaust_memory(monkeypatch, owner, name, is_short)
    assert answers(run(engine, *requests)) == expected
    assert failures and bool(engine.stats().preemptions) == (place != "draft")


def limits(engine):
    return engine.scheduler.step_tokens, engine.stats().max_sequences


def test_steps_shrink_until_they_fit_and_grow_back_afterwards(monkeypatch):
    engine = table_engine(TABLE, DRAFT)
    expected = answers(run(table_engine(TABLE, DRAFT), *REQUESTS))
    with monkeypatch.context() as patch:
        exhaust_memory(patch, engine.target, "forward", lambda batch: len(batch.token_ids) > 6)
        assert answers(run(engine, *REQUESTS)) == expected
    assert max(limits(engine)) < 256
    monkeypatch.setattr(capacity, "RECOVERY_STEPS", 2)
    run(engine, *REQUESTS)
    assert limits(engine) == (256, 256)


@pytest.mark.parametrize(
    ("streams", "prompt", "lowered"), [(1, 1, (256, 256)), (1, 40, (20, 256)), (8, 40, (128, 256)), (8, 1, (256, 6))]
)
def test_one_failure_lowers_only_the_limit_that_made_the_step_large_and_not_for_long(
    monkeypatch, streams, prompt, lowered
):
    engine, faults = table_engine(TABLE), iter([True])
    exhaust_memory(monkeypatch, engine.target, "forward", lambda batch: next(faults, False))
    fields = {"prompt_token_ids": [1] * prompt, "max_tokens": 100, "ignore_eos": True}
    submitted = [submit(engine, fields | {"cache_salt": str(stream)}) for stream in range(streams)]
    assert (engine.step(), limits(engine)) == ([], lowered)
    drive(engine, {job.id: result for job, result in submitted}, 6 * capacity.GROWTH_STEPS)
    assert limits(engine) == (256, 256)


def test_a_lasting_shortage_keeps_most_of_what_fits_and_is_seldom_tried_again(monkeypatch):
    engine, sizes = table_engine(TABLE), []
    failures = exhaust_memory(
        monkeypatch, engine.target, "forward", lambda batch: sizes.append(len(batch.starts) - 1) or sizes[-1] > 20
    )
    results = run(engine, *[{"prompt_token_ids": [1], "max_tokens": 200, "ignore_eos": True}] * 60)
    assert all(len(result.tokens) == 200 for result in results)
    assert np.median(sizes) >= 15 and 0 < len(failures) < 0.05 * len(sizes)


def test_a_request_that_fails_even_alone_is_refused_for_good_and_costs_no_capacity(monkeypatch):
    engine = table_engine(TABLE)
    exhaust_memory(monkeypatch, engine.target, "forward", lambda batch: batch.positions.max() > 40)
    long, short = run(engine, REQUESTS[7], REQUESTS[0])
    assert isinstance(long.error, InvalidRequest) and "does not fit" in str(long.error)  # which no client retries
    assert answers([short]) == answers([ask(table_engine(TABLE), **REQUESTS[0])])
    assert limits(engine) == (256, 256)


def test_a_request_is_not_blamed_when_nothing_fits(monkeypatch):
    engine = table_engine(TABLE)
    with monkeypatch.context() as patch:
        exhaust_memory(patch, engine.target, "forward", lambda batch: True)
        assert isinstance(ask(engine, **REQUESTS[0]).error, Unavailable)
    assert ask(engine, **REQUESTS[0]).error is None


def test_a_stateful_plugin_is_never_asked_twice_for_one_token(monkeypatch):
    engine = table_engine(TABLE, plugins={"stateful": Stateful})
    exhaust_memory(
        monkeypatch, engine.verifier.sampler, "draw", lambda rows, logits: len(rows) == 2 and rows.position(0, 0) > 0
    )
    stateful, plain = run(engine, {**REQUESTS[0], "processors": [{"name": "stateful"}]}, REQUESTS[1])
    assert isinstance(stateful.error, Overloaded)
    assert (plain.error, len(plain.tokens)) == (None, 30)


@pytest.mark.parametrize("resumed_after", [0, 5], ids=["sampling", "replaying"])
def test_running_out_in_a_built_in_before_a_stateful_plugin_fails_no_request(monkeypatch, resumed_after):
    first, second = (table_engine(TABLE, plugins={"stateful": Stateful}) for _ in range(2))
    fields = {**REQUESTS[0], "processors": [{"name": "stateful"}]}
    expected, calls = ask(first, **fields), iter(range(1000))
    failures = exhaust_memory(monkeypatch, penalties, "add", lambda *_: next(calls) == resumed_after + 2)
    result = resumed(first, second, resumed_after, **fields | {"draft_tokens": 0})
    assert (result.error, result.tokens, len(failures)) == (None, expected.tokens, 1)


def test_a_stateful_plugin_that_runs_out_with_no_other_request_is_not_told_to_try_again(monkeypatch):
    exhaust_memory(monkeypatch, Stateful, "__call__", lambda *_: True)
    result = ask(table_engine(TABLE, plugins={"stateful": Stateful}), **REQUESTS[0], processors=[{"name": "stateful"}])
    assert isinstance(result.error, InvalidRequest)


@pytest.mark.parametrize("place", ["draft", "target"])
def test_a_request_that_fits_only_without_proposals_gets_its_answer(monkeypatch, place):
    engine = like_a_gpu(table_engine(TABLE, DRAFT))
    model = engine.target if place == "target" else engine.drafter.proposers[-1].model
    failures = exhaust_memory(monkeypatch, model, "forward", lambda it: place == "draft" or len(it.logit_rows) > 1)
    assert answers([ask(engine, **REQUESTS[0])]) == answers([ask(table_engine(TABLE), **REQUESTS[0])])
    assert 2 <= len(failures) <= 3 and limits(engine) == (256, 256)


@pytest.mark.parametrize("as_gpu", [False, True])
@pytest.mark.parametrize("places", [[0], [4], [2, 7]])
def test_a_plugin_that_always_runs_out_is_refused_and_preempts_no_other_request(monkeypatch, places, as_gpu):
    engine = table_engine(TABLE, DRAFT, {"pure": Pure})
    expected, requests = answers(run(engine, *REQUESTS)), list(REQUESTS)
    exhaust_memory(monkeypatch, Pure, "__call__", lambda *_: True)
    for place in places:
        requests[place] = requests[place] | {"processors": [{"name": "pure"}]}
    for place, found in enumerate(answers(run(like_a_gpu(engine) if as_gpu else engine, *requests))):
        assert isinstance(found[0], InvalidRequest) if place in places else found == expected[place]
    assert (engine.stats().preemptions, limits(engine)) == (0, (256, 256))


def test_the_first_shortage_of_a_worker_that_has_run_for_a_while_is_the_shortest(monkeypatch):
    engine, faults = table_engine(TABLE), iter([True])
    fields = {"prompt_token_ids": [1], "max_tokens": 100, "ignore_eos": True}
    results = {job.id: result for job, result in (submit(engine, fields) for _ in range(8))}
    drive(engine, results, 3 * capacity.GROWTH_STEPS)
    exhaust_memory(monkeypatch, engine.target, "forward", lambda batch: next(faults, False))
    drive(engine, results, capacity.GROWTH_STEPS)
    assert limits(engine) == (256, 12)
