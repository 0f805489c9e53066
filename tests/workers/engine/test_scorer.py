"""`prompt_logprobs` in the real engine, on a fused model, one from transformers and a hybrid."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.testing.tiny_model import tiny_tokenizer
from tandem.workers.engine import scorer
from tandem.workers.errors import ContextLengthExceeded
from tandem.workers.models.cpu.model import CpuModel
from tandem.workers.protocol import FinishReason, Logprob
from tests.workers.engine.test_invariance import outcome
from tests.workers.harness import ask, drive, make_engine, resumed, run, submit, table_engine
from tests.workers.models import zoo

TABLE = np.random.default_rng(0).normal(0, 1, (5, 5, 5))
HYBRID = zoo.DELTA_NET | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
FAMILIES = {"llama": {}, "gpt_neox": {}, "qwen3_5_text": HYBRID}


def scoring(prompt, **fields):
    return {"prompt_token_ids": prompt, "prompt_logprobs": 2, "max_tokens": 0} | fields


def letters(length, seed=0):
    return np.random.default_rng(seed).integers(1, 5, length).tolist()


def forget(engine, scores=True):
    scheduler = engine.scheduler
    scheduler.pool = type(scheduler.pool)(scheduler.pool.total)
    if hasattr(scheduler.states, "pool"):
        scheduler.states = type(scheduler.states)(scheduler.states.pool.total)
    if scores:
        engine.scorer._cache = OrderedDict()
    return engine


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    """Its folder, a plain engine, and one that cuts prompts into small chunks and preempts."""
    tokenizer, folder = tiny_tokenizer(), tmp_path_factory.mktemp(request.param)
    tokenizer.save_pretrained(folder)
    model = str(zoo.write_model(folder, request.param, FAMILIES[request.param] | {"vocab_size": len(tokenizer)}))
    plain = make_engine(model)
    assert isinstance(plain.target, CpuModel) == (request.param == "llama")
    return model, plain, make_engine(model, "ngram", kv_cache_tokens=112, step_tokens=13)


def test_scores_ranks_and_alternatives_are_those_of_transformers(family):
    model, engine, _ = family
    prompt = zoo.some_tokens(70, 0)
    first, *scores = ask(engine, **scoring(prompt)).scores
    expected = zoo.own_logits(model, prompt)[:-1].log_softmax(1)
    own = expected.gather(1, torch.tensor(prompt[1:])[:, None])
    assert first == Logprob(prompt[0], 0.0, engine.preprocessor.model_info.token_bytes.token(prompt[0]))
    assert [entry.token_id for entry in scores] == prompt[1:]
    assert [entry.logprob for entry in scores] == pytest.approx(own[:, 0].tolist(), abs=1e-4)
    assert [entry.rank for entry in scores] == (1 + (expected > own).sum(1)).tolist()
    assert [[each.token_id for each in entry.top] for entry in scores] == expected.topk(2).indices.tolist()


def test_scoring_an_answer_gives_the_bits_of_its_own_logprobs(family):
    _, engine, cramped = family
    prompt = zoo.some_tokens(20, 1)
    answer = ask(engine, prompt_token_ids=prompt, max_tokens=30, ignore_eos=True, temperature=1, seed=1, logprobs=2)
    assert ask(cramped, **scoring(prompt + answer.tokens)).scores[20:] == answer.logprobs


prompts = st.builds(
    lambda shared, own, seed: zoo.some_tokens(64, 9)[:shared] + zoo.some_tokens(own, seed),
    st.sampled_from([0, 15, 31, 50]),
    st.sampled_from([1, 2, 17, 30]),
    st.integers(0, 2),
)
requests = st.builds(
    scoring,
    prompts,
    prompt_logprobs=st.sampled_from([None, 0, 0, 3]),
    max_tokens=st.sampled_from([0, 1, 25]),
    n=st.integers(1, 2),
    ignore_eos=st.just(True),
).filter(lambda fields: fields["max_tokens"] or fields["prompt_logprobs"] is not None)


@given(st.lists(requests, min_size=1, max_size=4), st.integers(1, 5), st.sampled_from(["none", "blocks", "both"]))
@settings(max_examples=12)
def test_no_cache_chunk_batch_preemption_or_move_changes_a_bit(family, batch, steps, lost):
    _, plain, cramped = family
    expected = [outcome(ask(forget(plain), **fields)) for fields in batch]
    if lost != "none":
        forget(cramped, scores=lost == "both")
    assert outcome(resumed(cramped, forget(plain), steps, **batch[0])) == expected[0]
    assert list(map(outcome, run(cramped, *batch))) == expected
    assert not cramped.scorer._prompts


def test_a_prompt_that_is_preempted_halfway_sends_no_score_twice(family):
    _, plain, cramped = family
    fields = scoring(zoo.some_tokens(90, 5))
    job, result = submit(forget(cramped), fields)
    drive(cramped, {job.id: result}, 3)
    assert len(result.scores) == 1 + 3 * 13
    cramped.scheduler.preempt()
    drive(cramped, {job.id: result})
    assert result.scores == ask(forget(plain), **fields).scores


def test_a_long_prompt_takes_step_tokens_rows_of_logits_at_a_time_and_holds_up_no_stream():
    engine, wanted = table_engine(TABLE, step_tokens=16), []
    forward = engine.target.forward
    engine.target.forward = lambda batch: wanted.append(len(batch.logit_rows)) or forward(batch)
    stream, streamed = submit(engine, {"prompt": "a", "max_tokens": 100, "ignore_eos": True})
    job, scored = submit(engine, scoring(letters(1 + 10 * 16), n=8))
    drive(engine, {stream.id: streamed, job.id: scored}, 10)
    assert wanted == [16 + 1] * 10
    assert (len(streamed.tokens), len(scored.scores)) == (10, 161)
    assert [(choice.tokens, choice.reason) for choice in scored.choices] == [([], FinishReason.LENGTH)] * 8


@pytest.mark.parametrize("together", [False, True])
def test_the_choices_of_a_question_compute_their_context_once(together):
    engine, batch = table_engine(TABLE), [scoring(letters(160) + [choice] * 5) for choice in (1, 2, 3, 4)]
    before = engine.target.rows
    results = run(engine, *batch) if together else [ask(engine, **fields) for fields in batch]
    assert engine.target.rows - before == 164 + 3 * (16 + 4)  # the last shared block has the row for the next token
    assert [result.cached for result in results] == [0, 144, 144, 144]
    assert [result.scores for result in results] == [ask(forget(engine), **fields).scores for fields in batch]


def test_the_cache_of_scores_and_what_a_step_takes_from_it_are_bounded(monkeypatch):
    monkeypatch.setattr(scorer, "CACHED_BLOCKS", 12)
    monkeypatch.setattr(scorer, "RECALLED_LOGPROBS", 2 * 16 * 3)
    engine, fields = table_engine(TABLE), scoring(letters(160))
    first = ask(engine, **fields)
    job, again = submit(engine, fields)
    for step in range(1, 6):
        drive(engine, {job.id: again}, 1)
        assert len(again.scores) == 32 * step
    assert (again.done, again.scores, again.cached) == (True, first.scores, 160)
    ask(engine, **scoring(letters(160, 1)))
    assert len(engine.scorer._cache) == 12


def test_a_prompt_that_waits_for_anothers_scores_goes_on_when_that_is_cancelled():
    engine, fields = table_engine(TABLE, step_tokens=16), scoring(letters(100))
    (first, cancelled), (second, waiting) = submit(engine, fields), submit(engine, fields)
    drive(engine, {first.id: cancelled, second.id: waiting}, 2)
    engine.abort(first.id)
    drive(engine, {second.id: waiting})
    assert waiting.scores == ask(forget(engine), **fields).scores


def test_neither_blocks_nor_scores_are_shared_between_salts():
    engine, salts = table_engine(TABLE), ["", "a", "b", "a", ""]
    for fields, hit in ((scoring(letters(50)), 32), ({"prompt_token_ids": letters(50, 1), "max_tokens": 1}, 48)):
        assert [ask(engine, **fields, cache_salt=salt).cached for salt in salts] == [0, 0, 0, hit, hit]


def test_a_prompt_that_is_only_scored_may_fill_the_context():
    engine = table_engine(TABLE, max_context=32, kv_cache_tokens=32)
    assert len(ask(engine, **scoring(letters(32))).scores) == 32
    for fields in (scoring(letters(33)), scoring(letters(32), max_tokens=1)):
        with pytest.raises(ContextLengthExceeded):
            ask(engine, **fields)


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_numbers_end_only_their_own_request(max_tokens, value):
    table = TABLE.copy()
    table[1, 2, 3] = value
    bad, good = run(table_engine(table), scoring([1, 2, 4, 4], max_tokens=max_tokens), scoring([4, 4, 3]))
    assert "NaN or infinity" in str(bad.error)
    assert (bad.tokens, good.error, len(good.scores)) == ([], None, 3)


def test_a_step_that_runs_out_of_memory_while_it_scores_is_repeated_in_smaller_ones(family, monkeypatch):
    _, engine, _ = family
    fields, score = scoring(zoo.some_tokens(60, 7), max_tokens=2), engine.verifier.sampler.launch_score
    expected = outcome(ask(forget(engine), **fields))

    def scarce(logits, tokens):
        if len(logits) > 40:
            raise torch.OutOfMemoryError
        return score(logits, tokens)

    monkeypatch.setattr(engine.verifier.sampler, "launch_score", scarce)
    for name in ("step_tokens", "max_sequences"):
        monkeypatch.setattr(engine.scheduler, name, getattr(engine.scheduler, name))  # restored afterwards
    assert outcome(ask(forget(engine), **fields)) == expected
    assert engine.scheduler.step_tokens <= 40
