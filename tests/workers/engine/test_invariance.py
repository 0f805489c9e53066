"""A seeded or greedy answer is the same tokens whatever else happens."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.testing.tiny_model import write_tiny_model
from tests.workers.harness import LOOP, SMOL, ask, make_engine, resumed, run
from tests.workers.speculation.test_exactness import Momentum, named

PLUGINS = {"momentum": Momentum}
PROMPTS = [LOOP, LOOP * 5, "1, 2, 3, " * 12, "hello"]

requests = st.fixed_dictionaries(
    {
        "prompt": st.sampled_from(PROMPTS),
        "max_tokens": st.integers(1, 40),
        "temperature": st.sampled_from([0, 0.8, 0.8, 1.5]),
        "seed": st.integers(-(2**63), 2**63 - 1),
    },
    optional={
        "n": st.integers(1, 3),
        "top_k": st.integers(0, 30),
        "top_p": st.floats(0.3, 1),
        "min_p": st.floats(0, 0.2),
        "repetition_penalty": st.floats(0.8, 1.5),
        "frequency_penalty": st.floats(-0.5, 1),
        "presence_penalty": st.floats(-0.5, 1),
        "bad_words": st.just(["fox", "e"]),
        "logprobs": st.integers(0, 3),
        "prompt_logprobs": st.integers(0, 3),
        "include_stop_str_in_output": st.just(True),
        "processors": st.just(named("momentum")["processors"]),
    },
).flatmap(lambda fields: st.sampled_from([{}, {}, {"stop": ["o", "12"]}, {"regex": "[a-z ]{20,}!"}]).map(fields.__or__))
speculation = st.fixed_dictionaries(
    {"draft_tokens": st.sampled_from([0, 1, 4, None]), "prediction": st.sampled_from(["", LOOP])}
)


def outcome(result):
    assert result.error is None
    return [(c.tokens, c.text, c.logprobs, c.reason, c.matched_stop, result.scores) for c in result.choices]


@pytest.fixture(scope="module")
def reference(tiny_model):
    return make_engine(tiny_model, plugins=PLUGINS, threads=1)


@pytest.fixture(scope="module")
def others(tiny_model, tiny_draft, tmp_path_factory):
    stranger = str(write_tiny_model(tmp_path_factory.mktemp("stranger"), seed=9))
    return [
        make_engine(tiny_model, draft, PLUGINS, **settings)
        for draft in (tiny_draft, tiny_model, stranger, "ngram", "self")
        for settings in ({}, {"kv_cache_tokens": 128, "step_tokens": 7})
    ] + [make_engine(tiny_model, tiny_draft, PLUGINS, with_copy=True, kv_cache_tokens=size) for size in (128, 4096)]


@given(st.lists(st.tuples(requests, speculation), min_size=1, max_size=4), st.integers(0, 11))
@settings(max_examples=60)
def test_no_draft_batch_cache_or_preemption_changes_an_answer(reference, others, batch, which):
    together = run(others[which], *(fields | drafting for fields, drafting in batch))
    for (fields, _), result in zip(batch, together, strict=True):
        assert outcome(result) == outcome(ask(reference, **fields))


@given(requests, speculation, st.integers(0, 8), st.integers(0, 11), st.integers(0, 11))
@settings(max_examples=60)
def test_moving_to_another_engine_changes_no_answer(reference, others, fields, drafting, steps, first, second):
    moved = resumed(others[first], others[second], steps, **fields, **drafting)
    assert outcome(moved) == outcome(ask(reference, **fields))


def test_the_engines_with_small_pools_do_preempt_and_stateful_plugins_survive_it(reference, others):
    fields = {"max_tokens": 60, "ignore_eos": True, "temperature": 1, "seed": 3, "draft_tokens": 3, **named("momentum")}
    batch = [fields | {"prompt": prompt} for prompt in ("a", "b", "c", "d")]
    before = others[1].stats().preemptions
    assert list(map(outcome, run(others[1], *batch))) == list(map(outcome, run(reference, *batch)))
    assert others[1].stats().preemptions > before


STORY = {
    "messages": [{"role": "user", "content": "Tell me a story about a lighthouse keeper."}],
    "max_tokens": 32,
    "ignore_eos": True,
    "temperature": 0.8,
    "seed": 7,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.4,
    "presence_penalty": 0.3,
    "logprobs": 2,
}


@pytest.fixture(scope="module")
def story(smol_engines):
    return outcome(ask(smol_engines["off"], **STORY))


@pytest.mark.parametrize("way", ["draft", "ngram", "self"])
def test_smollm2_tells_the_same_story_at_any_draft_length_cached_or_not(smol_engines, story, way):
    results = [ask(smol_engines[way], **STORY, draft_tokens=length) for length in (0, 1, 4, None)]
    assert [outcome(result) for result in results] == [story] * 4
    assert results[0].drafted == 0 < results[2].drafted
    assert results[-1].cached > 0


def test_smollm2_tells_the_same_story_when_it_is_preempted_in_a_batch(story):
    engine = make_engine(SMOL, SMOL, kv_cache_tokens=112)
    crowd = [STORY | {"seed": seed} for seed in (1, 2)]
    assert outcome(run(engine, *crowd, STORY | {"draft_tokens": 4})[-1]) == story
    assert engine.stats().preemptions > 0


@pytest.mark.parametrize("way", ["off", "draft", "ngram", "self"])
def test_a_seed_gives_the_same_tokens_alone_and_among_fifteen_others(engines, way):
    fields = {"prompt": LOOP, "max_tokens": 24, "temperature": 1, "draft_tokens": 4}
    crowd = [fields | {"prompt": LOOP[:length], "seed": None if length % 2 else length} for length in range(1, 16)]
    assert run(engines[way], *crowd, fields | {"seed": 7})[-1].tokens == ask(engines["off"], **fields, seed=7).tokens


@pytest.mark.parametrize("way", ["off", "draft", "ngram", "self"])
def test_three_seeded_choices_differ_and_are_the_same_three_each_time(engines, way):
    fields = {"prompt": LOOP, "max_tokens": 16, "temperature": 1, "seed": 7, "n": 3, "draft_tokens": 4}
    choices = [tuple(choice.tokens) for choice in ask(engines[way], **fields).choices]
    assert len(set(choices)) == 3
    assert choices == [tuple(choice.tokens) for choice in ask(engines["off"], **fields).choices]


@pytest.mark.parametrize("way", ["off", "draft", "ngram", "self"])
def test_temperature_zero_is_greedy_and_unset_is_not(engines, way):
    def distinct(temperature):
        result = ask(engines[way], prompt=LOOP, max_tokens=12, n=4, temperature=temperature, draft_tokens=4)
        return len({tuple(choice.tokens) for choice in result.choices})

    assert (distinct(0), distinct(None)) == (1, 4)
