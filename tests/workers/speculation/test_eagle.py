"""A head in the engine. Answers are exact whatever it proposes, so these tests also look at what it proposes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from transformers import AutoModelForCausalLM

from tandem.testing.tiny_model import write_tiny_model
from tandem.workers.checkpoint.base import open_head
from tandem.workers.checkpoint.weights import Weights
from tandem.workers.config import EngineConfig
from tandem.workers.models.base import ModelOutput, Part
from tandem.workers.models.eagle.load import build_on_cpu
from tandem.workers.models.eagle.tensors import HeadTensors
from tests.workers.engine.test_invariance import PLUGINS, outcome, requests, speculation
from tests.workers.harness import TableModel, ask, assemble, letters_model_info, like_a_gpu, make_engine, resumed, run
from tests.workers.models.eagle.heads import Reference, write_head
from tests.workers.models.pipeline.test_split_model import start
from tests.workers.speculation import trigram
from tests.workers.speculation.test_exactness import END, SPACE, TARGET, THRESHOLD, A, C, p_value

DEPTH = 4
SAMPLED = {"temperature": 1, "ignore_eos": True, "draft_tokens": DEPTH}
TEXT = np.random.default_rng(0).integers(1, 5, 80).tolist()


def only_the_head(engine):
    engine.drafter.proposers[:] = [each for each in engine.drafter.proposers if each.name == "eagle"]
    return engine


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return trigram.write_pair(tmp_path_factory.mktemp("trigram"))


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """A random target of five tokens, and a random head that has four of them and is often right by chance."""
    target = write_tiny_model(tmp_path_factory.mktemp("letters"), tokenizer=letters_model_info("abc ").tokenizer)
    return str(target), write_head(tmp_path_factory.mktemp("head"), target, ids=[END, A, C, SPACE])


@pytest.mark.parametrize("more", [{}, {"temperature": 0}, {"frequency_penalty": 0.5, "top_k": 5}, {"seed": None}])
def test_a_head_that_predicts_its_target_is_accepted_at_every_depth(pair, more):
    engine = only_the_head(make_engine(*pair, exact_draft=True, step_tokens=13))
    fields = SAMPLED | {"prompt_token_ids": TEXT[:33], "allowed_token_ids": trigram.IDS, "seed": 1} | more
    for cached in (0, 32):
        result = ask(engine, **fields, max_tokens=1 + 8 * (DEPTH + 1))
        assert (result.accepted, result.drafted, result.steps, result.cached) == (8 * DEPTH, 8 * DEPTH, 9, cached)


@pytest.mark.parametrize("seed", [1, None])
def test_a_head_is_accepted_at_every_depth_when_the_host_sees_none_of_its_tokens(pair, seed):
    engine = like_a_gpu(only_the_head(make_engine(*pair, exact_draft=True, step_tokens=13)))
    fields = SAMPLED | {"allowed_token_ids": trigram.IDS, "seed": seed, "frequency_penalty": 0.5}
    batch = [
        fields | {"prompt_token_ids": TEXT[depth:40], "draft_tokens": depth, "max_tokens": 1 + 8 * (depth + 1)}
        for depth in (1, DEPTH, 0, 2)
    ]
    assert [(each.accepted, each.drafted) for each in run(engine, *batch)] == [(8, 8), (32, 32), (0, 0), (16, 16)]


def test_a_head_catches_up_on_the_steps_that_ran_ahead_without_it(pair):
    engine = like_a_gpu(only_the_head(make_engine(*pair, exact_draft=True)))
    fields = SAMPLED | {"allowed_token_ids": trigram.IDS, "seed": 1}
    first = ask(engine, **fields | {"draft_tokens": 0}, prompt_token_ids=TEXT[:5], max_tokens=45)
    result = ask(engine, **fields, prompt_token_ids=TEXT[:5] + first.tokens, max_tokens=1 + 2 * (DEPTH + 1))
    assert (result.cached, result.accepted) == (48, 2 * DEPTH)


def test_a_worker_starts_with_a_head_and_uses_it_unasked(pair):
    engine = start(pair[0], draft=pair[1])
    planner = only_the_head(engine).drafter.planner
    planner.best_count = lambda gains, price: len(gains)  # whether it pays on so small a target is chance
    result = ask(engine, prompt="abcdef", allowed_token_ids=trigram.IDS, temperature=1, seed=2, max_tokens=100)
    assert not engine.stats().self_draft
    assert result.steps < 25


def test_a_head_reads_the_states_of_every_stage_of_a_split_target(pair):
    fields = SAMPLED | {"allowed_token_ids": trigram.IDS, "max_tokens": 30}
    batch = [fields | {"prompt_token_ids": TEXT[seed:], "seed": seed} for seed in range(3)]
    whole, split = (run(only_the_head(start(pair[0], stages, draft=pair[1])), *batch) for stages in (1, 2))
    assert [(each.tokens, each.origins) for each in split] == [(each.tokens, each.origins) for each in whole]
    assert all(each.accepted > 2 * each.steps for each in split)


def check_every_pass(engine, reference):
    """Hold all logits of the head to those worked out from their sequence's tokens alone. Returns their depths."""
    [proposer] = (each for each in engine.drafter.proposers if each.name == "eagle")
    span, forward, wanted, depths = proposer._span, proposer.model.forward, [], []

    def note(draft, start, end, count):
        wanted.extend([(draft.sequence.tokens + draft.tokens, len(draft.sequence.tokens) - 1)] * count)
        return span(draft, start, end, count)

    def check(batch):
        logits = forward(batch)
        for found, (tokens, known) in zip(logits, wanted, strict=True):
            torch.testing.assert_close(found, reference(tokens, known)[-1], atol=1e-3, rtol=0)
            depths.append(len(tokens) - known)
        wanted.clear()
        return logits

    proposer._span, proposer.model.forward = note, check
    return depths


def test_no_chunk_cache_hit_preemption_move_or_other_proposer_changes_what_a_head_computes(letters):
    reference = Reference(letters[1], AutoModelForCausalLM.from_pretrained(letters[0], dtype=torch.float32))
    engine, other = (
        make_engine(*letters, exact_draft=True, kv_cache_tokens=96, step_tokens=tokens) for tokens in (5, 3)
    )
    depths, moved = check_every_pass(engine, reference), check_every_pass(only_the_head(other), reference)
    # These part right after a whole block, and the first of them leaves the head's share of that block empty.
    first, *branches = (SAMPLED | {"prompt_token_ids": [*TEXT[:32], token], "seed": token} for token in (1, 2, 3, 4))
    ask(engine, **first | {"draft_tokens": 0}, max_tokens=2)
    results = run(engine, *(fields | {"max_tokens": 28} for fields in branches))
    assert [result.cached for result in results] == [32] * 3
    assert engine.stats().preemptions > 0
    assert sum(result.accepted for result in results) > 5
    assert set(depths) == {1, 2, 3, 4}

    assert resumed(engine, other, 4, **first, max_tokens=20).tokens == ask(engine, **first, max_tokens=20).tokens
    assert moved


def test_a_request_that_allows_none_of_the_heads_tokens_gets_no_proposal(pair):
    engine = only_the_head(make_engine(*pair))
    result = ask(engine, **SAMPLED, prompt="abc", allowed_token_ids=[3, 9], max_tokens=6)
    assert (result.error, len(result.tokens), result.drafted, engine.stats().fork_failures) == (None, 6, 0, 0)


@pytest.fixture(scope="module")
def tiny_engines(tiny_model, tmp_path_factory):
    """One without speculation, and two with a head."""
    head = write_head(tmp_path_factory.mktemp("head"), tiny_model)
    small = make_engine(tiny_model, head, PLUGINS, kv_cache_tokens=128, step_tokens=7)
    return make_engine(tiny_model, plugins=PLUGINS), small, make_engine(tiny_model, head, PLUGINS)


@given(requests, speculation, requests)
@settings(max_examples=20)
def test_a_head_changes_no_seeded_answer_in_a_batch_or_after_a_move(tiny_engines, fields, drafting, beside):
    plain, small, large = tiny_engines
    expected = outcome(ask(plain, **fields))
    assert outcome(run(small, fields | drafting, beside | {"draft_tokens": 2})[0]) == expected
    assert outcome(resumed(large, small, 3, **fields, **drafting)) == expected


class TableWithStates(TableModel):
    part = Part(aux_layers=(0, 1, 2))
    states = torch.randn((5, 3, 64), generator=torch.Generator().manual_seed(0))

    def run(self, batch):
        return ModelOutput(self.forward(batch), self.states[batch.token_ids])


def table_engine_with_head(target, folder):
    """The target of the exactness tests. The head is one for the random model in `target`, which has its sizes."""
    head, model = open_head(folder), TableWithStates(TARGET)
    tensors = HeadTensors(head, Weights(folder, Path(folder)), Weights(target, Path(target)))
    config = EngineConfig(model="letters", draft=folder, max_sequences=1024, step_tokens=8192, max_context=32)
    draft = build_on_cpu(head, tensors, 3, model, 1, rounded=True)
    return only_the_head(assemble(letters_model_info("abc "), model, draft, config, PLUGINS))


@pytest.mark.parametrize("case", ["plain", "bad_words", "regex", "soft_mix", "hard_mix"])
@pytest.mark.parametrize("rule", ["rejection", "shared_noise"])
def test_answers_follow_the_exact_distribution_though_the_head_lacks_a_token(letters, case, rule):
    assert p_value(table_engine_with_head(*letters), case, seeded=rule == "shared_noise") > THRESHOLD
