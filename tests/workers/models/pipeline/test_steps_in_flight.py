"""With several steps in flight, sequences are preempted, aborted and moved while a pass still has their blocks."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.workers.engine.test_invariance import outcome, requests, speculation
from tests.workers.harness import ask, drive, like_a_gpu, resumed, run, submit
from tests.workers.models.pipeline.test_split_model import start
from tests.workers.speculation.test_exactness import Momentum, named

PLUGINS = {"momentum": f"{Momentum.__module__}:Momentum"}
SMALL = {"plugins": PLUGINS, "kv_cache_tokens": 128, "max_context": 128, "step_tokens": 7}
LONG = {"max_tokens": 50, "ignore_eos": True, "temperature": 1, "seed": 3, "logprobs": 0, **named("momentum")}


@pytest.fixture(scope="module")
def whole(tiny_model):
    return start(tiny_model, draft="none", **SMALL)


@pytest.fixture(scope="module")
def splits(tiny_model, tiny_draft):
    """The last has its draft's tokens pending when a pass is launched."""
    on_gpu = like_a_gpu(start(tiny_model, 2, draft=tiny_draft, self_draft="off", **SMALL))
    on_gpu.run_ahead.enabled = False
    return start(tiny_model, 2, draft=tiny_draft, **SMALL), start(tiny_model, 2, draft="self", **SMALL), on_gpu


@given(st.lists(st.tuples(requests, speculation), min_size=2, max_size=4), st.integers(0, 2), st.integers(1, 6))
@settings(max_examples=15)
def test_no_batch_draft_or_move_between_split_and_unsplit_changes_an_answer(whole, splits, batch, which, steps):
    expected = [outcome(ask(whole, **fields)) for fields, _ in batch]
    drafted = [fields | drafting for fields, drafting in batch]
    assert list(map(outcome, run(splits[which], *drafted))) == expected
    assert outcome(resumed(splits[which], whole, steps, **drafted[0])) == expected[0]


@pytest.mark.parametrize("which", range(3))
def test_an_aborted_request_in_flight_and_preemption_leave_the_others_unchanged(whole, splits, which):
    split, batch = splits[which], [LONG | {"prompt": prompt, "draft_tokens": 3} for prompt in "abcde"]
    before, submitted = split.stats().preemptions, [submit(split, fields) for fields in batch]
    results = {job.id: result for job, result in submitted}
    drive(split, results, 6)
    aborted = next(sequence.job.id for sequence in split.scheduler.running if sequence.in_flight)
    split.abort(aborted)
    del results[aborted]
    drive(split, results)
    assert split.stats().preemptions > before and split.stats().used_blocks == 0
    for fields, (job, result) in zip(batch, submitted, strict=True):
        assert job.id == aborted or outcome(result) == outcome(ask(whole, **fields | {"draft_tokens": 0}))
