"""Other projects' processors, from their real packages, against the same code under transformers' `generate`."""

import json
import re

import jsonschema
import pytest
import torch
import transformers
from logits_processor_zoo import transformers as zoo
from logits_processor_zoo import vllm as vllm_zoo
from pydantic import BaseModel

from tandem import adapters
from tandem.adapters import from_transformers
from tandem.workers.errors import InvalidRequest
from tandem.workers.processors.registry import Registry
from tests.workers.harness import COUNT, ask, load_model_info, make_engine, resumed
from tests.workers.processors.rows import chain_of, check, named, processed, random_logits

TOKENS = 24


class Phrase(BaseModel):
    phrase: str
    trigger_token_phrase: str


class Alternate:
    """In the shape proposed for vLLM, with state: favours one token at every n-th call."""

    class Parameters(BaseModel):
        token_id: int
        every: int

    def __init__(self, tokenizer, parameters):
        self.parameters, self.calls = parameters, 0

    def __call__(self, token_ids, logits):
        assert type(token_ids) is list
        self.calls += 1
        logits[self.parameters.token_id] += 100 if self.calls % self.parameters.every == 0 else -100
        return logits


PLUGINS = {
    "alternate": {"logits_processor_class": Alternate, "parameters_model": Alternate.Parameters},
    "vllm_trigger": {
        "logits_processor_class": lambda tokenizer, p: vllm_zoo.TriggerPhraseLogitsProcessor(
            tokenizer=tokenizer, **dict(p)
        ),
        "parameters_model": Phrase,
    },
    "trigger": from_transformers(zoo.TriggerPhraseLogitsProcessor),
    "length": from_transformers(zoo.GenLengthLogitsProcessor),
    "cite": from_transformers(zoo.CiteFromPromptLogitsProcessor),
    "decay": from_transformers(transformers.ExponentialDecayLengthPenalty),
    "suppress": from_transformers(transformers.SuppressTokensLogitsProcessor(list(range(0, 352, 2))), pure=True),
    "outlines_regex": adapters.OutlinesRegex,
    "outlines_json": adapters.OutlinesJson,
}


@pytest.fixture(scope="module")
def engines(tiny_model, tiny_draft):
    return [make_engine(tiny_model, draft, PLUGINS) for draft in ("none", tiny_draft, "ngram", tiny_model)]


@pytest.fixture(scope="module")
def generate(tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    ids = torch.tensor([load_model_info(tiny_model).tokenizer.encode(COUNT)])

    def run(*processors):
        settings = {"do_sample": False, "max_new_tokens": TOKENS, "logits_processor": list(processors)}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, ids.shape[1] :].tolist()

    return run


def same_answer(engines, processor, **more):
    """The one answer of every engine, and of a request that moves between two."""
    fields = {"prompt": COUNT, "max_tokens": TOKENS, "draft_tokens": 4, "processors": [processor], **more}
    results = [ask(engine, **fields) for engine in engines] + [resumed(engines[0], engines[1], 3, **fields)]
    assert [result.error for result in results] == [None] * 5
    assert all(result.tokens == results[0].tokens for result in results)
    assert results[3].accepted
    return results[0]


@pytest.mark.parametrize("name", ["trigger", "vllm_trigger", "length", "cite", "decay", "suppress"])
def test_a_processor_gives_the_answer_that_it_gives_under_transformers(engines, generate, tiny_model, name):
    tokenizer, plain = load_model_info(tiny_model).tokenizer, generate()
    trigger = next(text for i in plain[2:] if tokenizer.encode(text := tokenizer.decode([i])) == [i])
    phrase = {"phrase": " the lazy dog jumps", "trigger_token_phrase": trigger}
    params, native = {
        "trigger": (phrase, lambda: zoo.TriggerPhraseLogitsProcessor(tokenizer, 1, **phrase)),
        "vllm_trigger": (phrase, lambda: zoo.TriggerPhraseLogitsProcessor(tokenizer, 1, **phrase)),
        "length": ({"boost_factor": 15}, lambda: zoo.GenLengthLogitsProcessor(tokenizer, 15)),
        "cite": ({"boost_factor": 5}, lambda: zoo.CiteFromPromptLogitsProcessor(tokenizer, 5)),
        "decay": (
            {"exponential_decay_length_penalty": [6, 1.5]},
            lambda: transformers.ExponentialDecayLengthPenalty((6, 1.5), 0, len(tokenizer.encode(COUNT))),
        ),
        "suppress": ({}, lambda: transformers.SuppressTokensLogitsProcessor(list(range(0, 352, 2)))),
    }[name]
    assert same_answer(engines, named(name, **params)).tokens == generate(native()) != plain


def test_a_stateful_processor_in_the_shape_proposed_for_vllm_is_called_once_per_output_token(engines):
    tokens = same_answer(engines, named("alternate", token_id=70, every=3), ignore_eos=True).tokens
    assert [at for at, token_id in enumerate(tokens) if token_id == 70] == list(range(2, TOKENS, 3))


def test_outlines_regex_processor_holds_under_speculation(engines):
    pattern = r"\([0-9]{3}\) red fox [a-z]{4}"
    assert re.fullmatch(pattern, same_answer(engines, named("outlines_regex", pattern=pattern)).text)


def test_outlines_json_processor_holds_under_speculation(engines):
    fields = {"ok": {"type": "boolean"}, "tag": {"enum": ["red", "fox"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    result = same_answer(engines, named("outlines_json", schema=schema), max_tokens=60, temperature=1, seed=3)
    jsonschema.validate(json.loads(result.text), schema)


def test_what_outlines_refuses_is_an_invalid_request():
    with pytest.raises(InvalidRequest, match="outlines_regex"):
        chain_of(plugins=PLUGINS, processors=[named("outlines_regex", pattern="(")])


def test_the_constructors_arguments_become_typed_parameters_except_those_that_are_fixed_or_known():
    registry = Registry()
    registry.add("mine", from_transformers(zoo.TriggerPhraseLogitsProcessor, trigger_time=None, trigger_after=True))
    [schema] = [json.loads(info.params_schema_json) for info in registry.describe() if info.name == "mine"]
    assert list(schema["properties"]) == ["phrase", "trigger_token_phrase", "trigger_count"]
    assert schema["required"] == ["phrase"] and schema["properties"]["trigger_count"]["type"] == "integer"
    with pytest.raises(InvalidRequest, match="tokenizer"):
        check(plugins=PLUGINS, processors=[named("length", boost_factor=1, tokenizer="elsewhere")])


def test_a_function_that_makes_a_processor_is_adapted_too():
    def cooled(by: float):
        return transformers.TemperatureLogitsWarper(1 / by)

    chain = chain_of(plugins={"mine": from_transformers(cooled)}, processors=[named("mine", by=2)])
    assert torch.equal(processed(chain), 2 * random_logits()[0])
