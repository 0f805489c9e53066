import pytest
from pydantic import BaseModel, field_validator

from tandem.workers.errors import InvalidRequest, ProcessorError
from tandem.workers.processors.base import LogitsProcessor, TokenId
from tandem.workers.request import Request
from tests.workers.processors.rows import builder_of, chain_of, check, named


class Inner(BaseModel):
    weight: float = 0


class Unbuildable(LogitsProcessor):
    class Params(BaseModel):
        token_id: TokenId = 0
        inner: list[Inner] = []
        floor: float = -float("inf")
        crashing: int = 0

        @field_validator("crashing")
        @classmethod
        def _raise(cls, value):
            raise KeyError(value)

    def __init__(self, tokenizer, params):
        raise SystemExit("no model file")

    def __call__(self, tokens, logits):
        return logits


PLUGINS = {"mine": Unbuildable}


def raw(text):
    return {"name": "mine", "params_json": text}


@pytest.mark.parametrize(
    ("processor", "words"),
    [
        (named("no_repeat_ngrams"), ["'no_repeat_ngrams'", "did you mean 'no_repeat_ngram'"]),
        (named("os:system"), ["no processor", "bad_words"]),
        (named("no_repeat_ngram"), ["size", "required"]),
        (named("no_repeat_ngram", size=65), ["size", "64", "65"]),
        (named("dry", multiplyer=1), ["processors.0 (dry)", "multiplyer"]),
        (named("mine", inner=[{"wieght": 1}]), ["inner.0.wieght"]),
        (named("mine", token_id="x"), ["token_id", "integer"]),
        (named("mine", token_id=10_000_000), ["token_id", "357", "10000000"]),
        (named("logit_bias", bias={10_000_000: 1}), ["357", "10000000"]),
        (named("allowed_token_ids", token_ids=[1, 10_000_000]), ["357", "10000000"]),
        (named("allowed_token_ids", token_ids=[-1]), ["token_ids", "-1"]),
        (named("mine", floor=float("nan")), ["finite", "NaN"]),
        (named("mine", inner=[{"weight": "nan"}]), ["weight", "finite"]),
        (raw('{"floor": 1e999}'), ["finite", "1e999"]),
        (raw("{floor: 1}"), ["not JSON"]),
        (raw("[1]"), ["JSON object"]),
        (raw("[" * 100_000), ["64 levels"]),
        (named("regex", pattern="("), ["regex", "unclosed group"]),
        (named("json_schema", schema={"not": {}}), ["json_schema", '"not"']),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_an_invalid_named_processor_is_refused_before_it_runs(processor, words):
    with pytest.raises(InvalidRequest) as refusal:
        check(plugins=PLUGINS, processors=[processor])
    assert all(word in str(refusal.value) for word in words), refusal.value


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"regex": "a"}, "at most one constraint"), ({"ignore_eos": True}, "ignore_eos")],
)
def test_a_constraint_by_name_has_the_same_conflicts_as_its_field(fields, words):
    with pytest.raises(InvalidRequest, match=words):
        check(processors=[named("allowed_texts", texts=["a"])], **fields)


def test_the_gateway_builds_no_plugin_and_a_worker_names_the_one_that_cannot_be_built():
    check(plugins=PLUGINS, processors=[raw("")])
    with pytest.raises(ProcessorError, match=r"'mine'.*no model file"):
        chain_of(plugins=PLUGINS, processors=[raw("")])


def test_a_validator_that_crashes_fails_its_own_request():
    with pytest.raises(ProcessorError, match=r"'mine'.*KeyError"):
        check(plugins=PLUGINS, processors=[named("mine", crashing=1)])


def test_neutral_values_build_no_processor():
    assert not chain_of(repetition_penalty=1, frequency_penalty=0, presence_penalty=0, min_tokens=0)


@pytest.mark.parametrize(
    ("fields", "slow"),
    [
        ({"frequency_penalty": 1, "bad_words": ["fox"], "processors": [named("dry")]}, False),
        ({"regex": ""}, True),
        ({"processors": [named("regex", pattern="a")]}, True),
        ({"processors": [named("mine")]}, True),
        ({"bad_words": ["fox"] * 100}, True),
    ],
)
def test_grammars_plugins_and_long_lists_are_built_off_the_step_loop(fields, slow):
    assert builder_of(plugins=PLUGINS).is_slow(Request(prompt="x", **fields)) == slow
