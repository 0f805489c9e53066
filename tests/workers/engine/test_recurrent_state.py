"""A hybrid model in the real engine. Answers carry their logprobs, so one wrong bit of a state fails a test."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.testing.tiny_model import tiny_tokenizer
from tandem.workers.config import EngineConfig
from tandem.workers.engine import capacity
from tandem.workers.errors import StartupError
from tests.workers.engine.test_invariance import PLUGINS, outcome
from tests.workers.engine.test_out_of_memory import exhaust_memory
from tests.workers.harness import ask, make_engine, resumed, run
from tests.workers.models import zoo
from tests.workers.speculation.test_exactness import named

SETTINGS = {"max_tokens": 24, "ignore_eos": True, "temperature": 0.5, "seed": 5, "logprobs": 1}


def text(length, seed=0):
    return zoo.some_tokens(length, seed)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    tokenizer, folder = tiny_tokenizer(), tmp_path_factory.mktemp("hybrid")
    tokenizer.save_pretrained(folder)
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return str(zoo.write_model(folder, "qwen3_5_text", zoo.DELTA_NET | layers | {"vocab_size": len(tokenizer)}))


@pytest.fixture(scope="module")
def expected(hybrid):
    """The outcome on an engine with no draft and nothing in its prefix cache."""
    engine = make_engine(hybrid, plugins=PLUGINS)

    def alone(**fields):
        scheduler = engine.scheduler
        scheduler.pool = type(scheduler.pool)(scheduler.pool.total)
        scheduler.states = type(scheduler.states)(scheduler.states.pool.total)
        return outcome(ask(engine, **fields))

    return alone


@pytest.fixture(scope="module")
def roomy(hybrid):
    """Its draft is its own rounded copy, and so is a hybrid too."""
    return make_engine(hybrid, hybrid, PLUGINS)


@pytest.fixture(scope="module")
def cramped(hybrid, tiny_model):
    return make_engine(hybrid, tiny_model, PLUGINS, kv_cache_tokens=112, step_tokens=13)


def test_greedy_tokens_are_those_of_transformers(hybrid, roomy):
    prompt = text(21)
    tokens = ask(roomy, prompt_token_ids=prompt, max_tokens=20, ignore_eos=True, draft_tokens=3).tokens
    assert zoo.own_logits(hybrid, prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist() == tokens


def test_a_state_survives_proposals_that_are_accepted_and_rejected(expected, roomy, cramped):
    fields = SETTINGS | {"prompt_token_ids": text(20, 1), "max_tokens": 70}
    answer = expected(**fields)
    good, poor = ask(roomy, **fields, draft_tokens=32), ask(cramped, **fields, draft_tokens=3)
    assert outcome(good) == outcome(poor) == answer
    assert 30 < good.accepted < good.drafted
    assert poor.drafted > 4 * poor.accepted


def test_a_hybrid_draft_that_equals_its_target_is_always_right(hybrid):
    engine = make_engine(hybrid, hybrid, exact_draft=True, kv_cache_tokens=112)
    batch = [SETTINGS | {"prompt_token_ids": text(30) + text(4, seed), "draft_tokens": 5} for seed in range(4)]
    results = run(engine, *batch) + run(engine, *batch)
    assert all(result.accepted == result.drafted > 0 for result in results)
    assert engine.stats().preemptions > 0


def test_a_state_survives_preemption(expected, cramped):
    batch = [SETTINGS | {"prompt_token_ids": text(20, seed), "max_tokens": 45, "draft_tokens": 2} for seed in range(3)]
    before = cramped.stats().preemptions
    assert list(map(outcome, run(cramped, *batch))) == [expected(**fields) for fields in batch]
    assert cramped.stats().preemptions > before


def test_a_prefix_hit_goes_back_to_the_last_snapshot(expected, roomy):
    def cached(prompt):
        result = ask(roomy, **SETTINGS, prompt_token_ids=prompt, draft_tokens=0)
        assert outcome(result) == expected(**SETTINGS, prompt_token_ids=prompt)
        return result.cached, prompt + result.tokens

    system = text(50, 2)
    first, conversation = cached(system + text(40, 3))
    assert first == 0
    assert cached(system + text(40, 3))[0] == 80  # the end of the prompt
    assert cached(conversation + text(5, 4))[0] == 112  # the end of the answer
    assert cached(system + text(40, 5))[0] == 0  # three blocks are cached, but no state
    assert cached(system + text(40, 6))[0] == 48  # the last request kept one where it parted from the first


def test_prompts_that_arrive_together_compute_what_they_share_once(expected, roomy):
    batch = [
        SETTINGS | {"prompt_token_ids": text(50, 7) + text(30, seed), "max_tokens": 3, "n": 2} for seed in range(3)
    ]
    results = run(roomy, *batch)
    assert list(map(outcome, results)) == [expected(**fields) for fields in batch]
    assert [result.cached for result in results] == [0, 48, 48]


@given(st.integers(0, 9), st.booleans(), st.sampled_from([{}, named("momentum")]), st.integers(1, 40))
@settings(max_examples=6)
def test_a_move_to_another_engine_changes_no_answer(expected, roomy, cramped, steps, back, plugin, length):
    fields = SETTINGS | {"prompt_token_ids": text(length, 8), **plugin}
    engines = (roomy, cramped) if back else (cramped, roomy)
    assert outcome(resumed(*engines, steps, **fields, draft_tokens=2)) == expected(**fields)


@pytest.mark.parametrize("place", ["target", "draft", "sampler"])
def test_a_step_that_runs_out_of_memory_after_a_state_has_moved_changes_no_answer(hybrid, expected, monkeypatch, place):
    engine, calls = make_engine(hybrid, hybrid), iter(range(1000))
    model = engine.target if place == "target" else engine.drafter.proposers[-1].model
    owner, name = (engine.verifier, "_draw") if place == "sampler" else (model._module.lm_head, "forward")
    failures = exhaust_memory(monkeypatch, owner, name, lambda *_: next(calls) == 4)
    fields = SETTINGS | {"prompt_token_ids": text(20, 9)}
    assert outcome(ask(engine, **fields, draft_tokens=2)) == expected(**fields)
    assert (len(failures), engine.stats().preemptions) == (1, place != "sampler")


def test_states_come_out_of_the_pools_memory_and_limit_how_many_sequences_run(monkeypatch):
    model = type("Model", (), {"device": torch.device("cpu"), "block_bytes": 1000, "allocate": lambda *_: None})()
    model.recurrent_state = type("State", (), {"slot_bytes": 10_000, "allocate": lambda *_: None})()

    def provision(free, max_context):
        monkeypatch.setattr(capacity, "free_ram", lambda: free)
        sizes = capacity.provision(EngineConfig(max_context=max_context), max_context, model, None, int)
        return sizes.blocks, sizes.state_slots, sizes.max_sequences

    assert provision(400_000, 160) == (100, (10, 0), 5)
    assert provision(400_000, 160 * 16) == (160, (4, 0), 2)  # the longest sequence comes first
    with pytest.raises(StartupError, match="too little memory"):
        provision(30_000, 160)
