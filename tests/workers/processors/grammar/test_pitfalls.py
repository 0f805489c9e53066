"""Bugs that other engines shipped. Each case runs without speculation and with three kinds of it."""

import json
import threading

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel

from tandem.testing.tiny_model import write_tiny_model
from tandem.workers.errors import InvalidRequest, ProcessorError
from tandem.workers.processors.base import LogitsProcessor
from tandem.workers.processors.grammar import compiler
from tandem.workers.protocol import FinishReason
from tests.workers.harness import COUNT, LOOP, ask, drive, load_model_info, make_engine, run, submit, table_engine
from tests.workers.processors.rows import named, sentencepiece

BLOCK = 4
WAYS = ["off", "draft", "ngram", "self"]
PAIR = {
    "type": "object",
    "properties": {"red": {"type": "boolean"}, "fox": {"type": "array", "items": {"const": "red fox"}, "maxItems": 4}},
    "required": ["red", "fox"],
    "additionalProperties": False,
}


class Ban(LogitsProcessor):
    class Params(BaseModel):
        token_id: int
        fails_at: int = -1

    def __call__(self, tokens, logits):
        logits[self.params.token_id] = float("nan" if len(tokens.output) == self.params.fails_at else "-inf")
        return logits


@pytest.fixture(scope="module")
def engines(tiny_model, tiny_draft):
    drafts = {"off": "none", "draft": tiny_draft, "ngram": "ngram", "self": tiny_model}
    return {way: make_engine(tiny_model, drafts[way], {"ban": Ban}, exact_draft=True) for way in WAYS}


@pytest.fixture(params=WAYS)
def engine(request, engines):
    return engines[request.param]


@pytest.fixture
def answer(engine, engines):
    """Ask with blocks of proposals, and require the tokens of the run without speculation."""

    def checked(prompt=COUNT, **fields):
        fields = {"prompt": prompt, "max_tokens": 3 * BLOCK + 2, "draft_tokens": BLOCK, **fields}
        result = ask(engine, **fields)
        assert result.error is None
        assert result.tokens == ask(engines["off"], **fields).tokens
        return result

    return checked


def valid(result, schema):
    assert result.reason is FinishReason.STOP
    jsonschema.validate(value := json.loads(result.text), schema)
    return value


def contains(tokens, part):
    return any(tokens[at : at + len(part)] == part for at in range(len(tokens)))


def test_each_accepted_token_counts_towards_the_frequency_penalty(answer, engine, engines):
    # Token 70 leads by 200, so it comes until it has been counted five times.
    fields = {"allowed_token_ids": [70, 71], "logit_bias": {70: 200}, "frequency_penalty": 45}
    result = answer(LOOP, **fields)
    assert result.tokens[:6] == [70] * 5 + [71]
    assert engine is not engines["self"] or result.accepted == result.drafted > 0
    for max_tokens in range(1, 2 * BLOCK + 3):
        answer(LOOP, frequency_penalty=2, max_tokens=max_tokens)


def test_a_plugins_ban_holds_at_every_position_of_a_block(answer):
    for token_id in answer().tokens[: 2 * BLOCK]:
        assert token_id not in answer(processors=[named("ban", token_id=token_id)]).tokens


def test_min_tokens_holds_at_every_position_of_a_block(answer):
    for count in range(2 * BLOCK + 2):
        assert len(answer(logit_bias={0: 100}, min_tokens=count).tokens) == count + 1
        assert len(answer(logit_bias={9: 100}, stop_token_ids=[9], min_tokens=count).tokens) == count + 1


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("fields", "weights"), [({"min_p": 0.3}, [0, 5, 3, 0, 0]), ({"logit_bias": {3: np.log(8)}}, [0, 5, 3, 8, 1])]
)
def test_min_p_and_logit_bias_give_the_right_distribution_at_every_position(way, fields, weights):
    from scipy.stats import chisquare

    target, other = (np.tile(np.log([1e-30, *row]), (5, 5, 1)) for row in ([5, 3, 1, 1], [1, 1, 3, 5]))
    engine = table_engine(target, {"off": "none", "draft": other, "ngram": "ngram", "self": target}[way])
    request = {"prompt": "abab", "temperature": 1, "n": 100, "max_tokens": BLOCK + 3, "draft_tokens": BLOCK, **fields}
    tokens = np.array([choice.tokens for result in run(engine, request, request) for choice in result.choices])
    weights = np.array(weights) / sum(weights)
    for position in tokens.T:
        counts = np.bincount(position, minlength=5)
        assert not counts[weights == 0].any()
        assert chisquare(counts[weights > 0], weights[weights > 0] * len(position)).pvalue > 1e-4


@pytest.mark.parametrize("way", WAYS)
def test_a_bad_phrase_is_never_produced_wherever_in_a_block_it_starts(way):
    letters = "abcdefghijkl "
    counting = np.tile(np.roll(np.eye(14), 1, axis=1) * 9 + np.eye(14)[13], (14, 1, 1))
    engine = table_engine(counting, {"off": "none", "ngram": "ngram"}.get(way, counting), letters=letters)
    for at in range(1, 9):
        result = ask(
            engine, prompt="abcdefghijkl a", max_tokens=11, draft_tokens=BLOCK, bad_words=[letters[at : at + 3]]
        )
        assert result.text.startswith(letters[1 : at + 2] + " ")


def test_a_bad_word_is_banned_with_and_without_a_leading_space(answer, tiny_model):
    variants = [load_model_info(tiny_model).tokenizer.encode(text) for text in (" fox", "fox")]
    for word_ids in variants:
        # The bias and the penalty together step through the word's tokens in order.
        biased = {"logit_bias": {token: 90 - 25 * at for at, token in enumerate(word_ids)}, "presence_penalty": 100}
        assert contains(answer(LOOP, **biased).tokens, word_ids)
        assert not contains(answer(LOOP, **biased, bad_words=["fox"]).tokens, word_ids)


@pytest.mark.parametrize("first_bans", [True, False])
def test_bans_stay_with_their_own_request_when_the_first_ends_early(engine, answer, first_bans):
    bans = {"processors": [named("ban", token_id=answer().tokens[BLOCK + 2])], "allowed_token_ids": range(2, 300)}
    first, second = (bans, {}) if first_bans else ({}, bans)
    shared = {"prompt": COUNT, "draft_tokens": BLOCK}
    short, long = run(engine, {**shared, **first, "max_tokens": 2}, {**shared, **second, "max_tokens": 14})
    assert short.tokens == answer(**first, max_tokens=2).tokens
    assert long.tokens == answer(**second).tokens != answer(**first).tokens


def test_allowed_ids_that_bad_words_empty_are_an_error_for_that_request_alone(engine, answer, tiny_model):
    [a] = load_model_info(tiny_model).tokenizer.encode("#")
    for count in range(1, BLOCK + 3):
        emptied = {"prompt": COUNT, "allowed_token_ids": [a], "bad_words": ["#" * count], "draft_tokens": BLOCK}
        failed, other = run(engine, {**emptied, "max_tokens": 14}, {"prompt": COUNT, "max_tokens": 14})
        assert isinstance(failed.error, InvalidRequest) and "bad_words" in str(failed.error)
        assert len(failed.tokens) < count and other.tokens == answer().tokens


def test_a_plugin_that_leaves_nan_anywhere_in_a_block_ends_only_its_request(engine, answer):
    plain = {"prompt": COUNT, "max_tokens": 14, "draft_tokens": BLOCK}
    for at in range(BLOCK + 2):
        failed, other = run(engine, {**plain, "processors": [named("ban", token_id=1, fails_at=at)]}, plain)
        assert isinstance(failed.error, ProcessorError) and "'ban'" in str(failed.error)
        assert other.tokens == answer().tokens


@pytest.mark.parametrize("proposal", ["draft", "prediction"])
def test_the_grammar_goes_on_after_a_proposed_end_token_is_rejected(proposal):
    letters = '{}":a1'
    target = np.tile([-9, 0, 1, 2, 0, 0, 0], (7, 7, 1))
    wants_to_end = np.tile([50, 0, 0, 0, 0, 0, 0], (7, 7, 1))
    engine = table_engine(target, wants_to_end if proposal == "draft" else "none", letters=letters)
    schema = {"properties": {"a": {"const": 1}}, "type": "object", "required": ["a"]}
    for at in range(1, 7):
        prediction = '{"a":1}'[:at] + "<|end|>aa"
        result = ask(engine, prompt="a", json_schema=json.dumps(schema), prediction=prediction, draft_tokens=BLOCK)
        assert valid(result, schema) == {"a": 1} and result.drafted


def test_an_illegal_n_gram_proposal_is_simply_rejected(answer, engine, engines):
    prompt = '{"red": 1, 2, "fox": [red fox red], true]]} {"red": false}}, ' * 2
    results = [answer(prompt, json_schema=json.dumps(PAIR), max_tokens=99, temperature=2, seed=s) for s in range(4)]
    assert all(valid(result, PAIR) for result in results)
    assert engine is not engines["ngram"] or any(result.drafted > result.accepted > 0 for result in results)


def test_max_tokens_cuts_a_constrained_answer_at_every_position(answer):
    whole = answer(json_schema=json.dumps(PAIR), max_tokens=99).tokens
    for count in range(1, 2 * BLOCK + 3):
        result = answer(json_schema=json.dumps(PAIR), max_tokens=count)
        assert result.tokens == whole[:count] and result.reason is FinishReason.LENGTH


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": None, "prompt_token_ids": [10_000_000]},
        {"stop_token_ids": [10_000_000]},
        {"allowed_token_ids": [10_000_000]},
        {"logit_bias": {10_000_000: 1}},
        {"processors": [named("allowed_token_ids", token_ids=[10_000_000])]},
        {"processors": [named("logit_bias", bias={10_000_000: 1})]},
    ],
)
def test_a_token_id_of_ten_million_is_refused_in_any_field(engines, fields):
    with pytest.raises(InvalidRequest, match="10000000"):
        ask(engines["draft"], **{"prompt": COUNT, **fields})
    assert ask(engines["draft"], prompt=COUNT, max_tokens=2).reason


def test_whitespace_is_bounded_however_much_it_is_favoured(answer, tiny_model):
    model_info = load_model_info(tiny_model)
    bias = {i: 100 for i in range(model_info.vocab_size) if model_info.token_bytes.text(i).isspace()}
    assert valid(answer(json_schema=json.dumps(PAIR), logit_bias=bias, max_tokens=80), PAIR)


def test_strings_with_quotes_backslashes_and_control_characters_are_valid_json(answer, tiny_model):
    model_info, schema = load_model_info(tiny_model), {"type": "string", "minLength": 6, "maxLength": 8}
    favoured = (b"\\", b'"', b"\n", b"\x01", b"\t", b"n", b"u")
    bias = {i: 30 for i in range(model_info.vocab_size) if model_info.token_bytes.text(i) in favoured}
    bias[model_info.tokenizer.encode("\\")[0]] = 34
    fields = {"json_schema": json.dumps(schema), "logit_bias": bias, "temperature": 4, "max_tokens": 60}
    written = "".join(valid(answer(**fields, seed=seed), schema) for seed in range(6))
    assert {'"', "\\", "\n"} <= set(written)


def test_enum_and_const_are_written_as_json(answer):
    for value, text in ((None, "null"), (True, "true"), (1.5, "1.5"), ("é", '"é"')):
        for schema in ({"const": value}, {"enum": [value]}):
            result = answer(json_schema=json.dumps(schema))
            assert (result.text, result.reason) == (text, FinishReason.STOP)


def test_jump_forward_tokens_are_proposed_and_all_accepted(engines):
    result = ask(engines["ngram"], prompt=COUNT, allowed_texts=["the lazy dog jumps over the wood"], draft_tokens=32)
    assert result.steps <= 3 < result.accepted == result.drafted


@pytest.mark.parametrize("draft", ["none", "ngram", "self"])
def test_any_of_several_end_tokens_ends_a_finished_grammar_and_none_an_unfinished_one(tmp_path, draft):
    model = write_tiny_model(tmp_path, tokenizer=sentencepiece().tokenizer)
    (model / "generation_config.json").write_text('{"eos_token_id": [0, 1]}')
    engine = make_engine(str(model), str(model) if draft == "self" else draft)
    for end in (0, 1):
        result = ask(engine, prompt=COUNT, regex=" red fox, é[a-z]*", logit_bias={end: 100}, draft_tokens=BLOCK)
        assert (result.text, result.tokens[-1], result.reason) == (" red fox, é", end, FinishReason.STOP)


@pytest.mark.parametrize(("schema", "words"), [("{", "not JSON"), ('{"uniqueItems": true}', "uniqueItems")])
def test_a_schema_that_cannot_be_enforced_is_never_an_empty_success(engines, schema, words):
    with pytest.raises(InvalidRequest, match=words):
        ask(engines["off"], prompt=COUNT, json_schema=schema)


def test_other_requests_keep_running_while_five_thousand_enum_values_compile(engines, monkeypatch):
    engine, schema = engines["draft"], {"enum": [f"value {i}" for i in range(5000)]}
    other_has_finished = threading.Event()

    def blocked(vocabulary, grammar, compiled=compiler.compiled):
        if threading.current_thread() is not threading.main_thread():
            other_has_finished.wait()
        return compiled(vocabulary, grammar)

    monkeypatch.setattr(compiler, "compiled", blocked)
    job, result = submit(engine, {"prompt": COUNT, "max_tokens": 20})
    big = engine.preprocessor.prepare(job.request.model_copy(update={"json_schema": json.dumps(schema)}))
    engine.add(big)
    drive(engine, {job.id: result})  # any output for the other job would be a KeyError here
    other_has_finished.set()
    constrained = type(result)([type(result.choices[0])()])
    drive(engine, {big.id: constrained})
    assert len(result.tokens) == 20 and valid(constrained, schema)
