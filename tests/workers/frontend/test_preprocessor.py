import json
import math
import shutil
from dataclasses import replace

import pytest
from tokenizers.processors import TemplateProcessing

from tandem.workers.checkpoint.hub import fetch
from tandem.workers.config import EngineConfig
from tandem.workers.engine.capacity import pool_blocks
from tandem.workers.errors import InvalidRequest, StartupError
from tandem.workers.frontend.preprocessor import Preprocessor
from tandem.workers.request import Request
from tests.workers.harness import SMOL

HUGE = 10_000_000


@pytest.fixture(scope="module")
def preprocessor(tiny_model):
    return Preprocessor.load(EngineConfig(model=tiny_model, max_context=64))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": None}, ["exactly one", "none"]),
        ({"prompt_token_ids": [1]}, ["prompt and prompt_token_ids"]),
        ({"prompt": ""}, ["prompt", "at least 1"]),
        ({"prompt": "é" * 32}, ["prompt", "63", "got 64"]),
        ({"prompt": "a" * 10**6}, ["prompt", "64", "1000000 characters"]),
        ({"prompt": "\ud800"}, ["prompt", "unicode"]),
        ({"prompt": None, "prompt_token_ids": [HUGE]}, ["prompt_token_ids", "352", str(HUGE)]),
        ({"stop_token_ids": [HUGE]}, ["stop_token_ids", "352", str(HUGE)]),
        ({"allowed_token_ids": [HUGE]}, ["allowed_token_ids", "352", str(HUGE)]),
        ({"logit_bias": {HUGE: 1}}, ["logit_bias", "352", str(HUGE)]),
        ({"logit_bias": {1: math.inf}}, ["logit_bias", "finite", "inf"]),
        ({"temperature": math.nan}, ["temperature", "finite", "nan"]),
        ({"temperature": -1}, ["temperature", "0", "-1"]),
        ({"top_p": 1.5}, ["top_p", "1", "1.5"]),
        ({"repetition_penalty": 0}, ["repetition_penalty", "0.01"]),
        ({"n": 0}, ["n:", "1", "got 0"]),
        ({"max_tokens": 0}, ["max_tokens", "1", "got 0"]),
        ({"min_tokens": 5, "max_tokens": 4}, ["min_tokens", "4", "got 5"]),
        ({"min_tokens": 64}, ["min_tokens", "63", "got 64"]),
        ({"stop": [""]}, ["stop", "at least 1"]),
        ({"tools": [{"name": "f"}]}, ["tools", "needs messages"]),
        ({"ignore_eos": True, "json_schema": "{}"}, ["ignore_eos", "json_schema"]),
        ({"regex": "a", "grammar": "b"}, ["regex and grammar"]),
        ({"processors": [{"name": "nope"}]}, ["nope"]),
        ({"colour\n": 1}, ["colour\\n"]),
    ],
)
def test_bad_input_is_refused_with_the_field_the_limit_and_the_value(preprocessor, fields, words):
    with pytest.raises(InvalidRequest) as refusal:
        preprocessor.prepare(Request.parse({"prompt": "a", **fields}))
    assert [word for word in words if word not in str(refusal.value)] == []
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 500


def test_max_tokens_is_cut_to_what_the_context_leaves(preprocessor):
    limits = [preprocessor.prepare(Request(prompt="a", max_tokens=most)).max_tokens for most in (5, 500, None)]
    assert limits == [5, 63, 63]


def test_unset_fields_take_the_models_defaults_and_zero_is_a_value(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    written = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1, "do_sample": False, "eos_token_id": [1, 0]}
    (folder / "generation_config.json").write_text(json.dumps(written))
    preprocessor = Preprocessor.load(EngineConfig(model=str(folder)))
    request = preprocessor.prepare(Request(prompt="a", top_k=0)).request
    assert (request.temperature, request.top_k, request.top_p, request.repetition_penalty) == (0.6, 0, None, 1.1)
    assert preprocessor.model_info.end_token_ids == (1, 0)


def test_a_draft_with_another_tokenizer_is_refused_at_start_up(tiny_model):
    with pytest.raises(StartupError, match="another tokenizer"):
        Preprocessor.load(EngineConfig(model=SMOL, draft=tiny_model))


def test_a_context_longer_than_the_model_or_the_pool_is_refused(tiny_model):
    with pytest.raises(StartupError, match=r"2000.*1024"):
        Preprocessor.load(EngineConfig(model=tiny_model, max_context=2000))
    with pytest.raises(StartupError, match=r"512.*kv_cache_tokens \(64\)"):
        Preprocessor.load(EngineConfig(model=tiny_model, max_context=512, kv_cache_tokens=64))


def test_pickled_weights_are_never_read(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="no safetensors"):
        fetch(str(folder))


def test_a_mistyped_folder_is_named_in_one_line():
    with pytest.raises(StartupError, match=r"^model '/no/such/folder' is not a folder[^\n]*$"):
        fetch("/no/such/folder")


def test_the_pool_takes_half_of_the_free_memory_but_no_more_than_can_be_used():
    assert pool_blocks(EngineConfig(), 160, 1000, 200_000, "cpu") == 100
    assert pool_blocks(EngineConfig(memory_share=0.5), 160, 1000, 200_000, "cpu") == 50
    assert pool_blocks(EngineConfig(max_sequences=3), 160, 1000, 200_000, "cpu") == 30


def test_too_little_memory_names_the_setting_that_would_fit():
    with pytest.raises(StartupError, match="--max-context to at most 2400"):
        pool_blocks(EngineConfig(), 8192, 1000, 200_000, "cpu")
    with pytest.raises(StartupError, match="--kv-cache-tokens to at most 3200"):
        pool_blocks(EngineConfig(kv_cache_tokens=8192), 160, 1000, 200_000, "cpu")


def test_a_prediction_loses_the_tokens_that_only_the_tokenizer_knows(preprocessor):
    narrow = Preprocessor(replace(preprocessor.model_info, vocab_size=300), preprocessor.registry, 64)
    whole, cut = (
        each.prepare(Request(prompt="a", prediction="a quick 12!")).prediction for each in (preprocessor, narrow)
    )
    assert max(whole) >= 300
    assert cut == tuple(token for token in whole if token < 300)


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, 5),
        ({"truncate_prompt_tokens": -1}, 63),
        ({"truncate_prompt_tokens": -1, "max_tokens": 10}, 54),
        ({"truncate_prompt_tokens": -1, "max_tokens": 0, "prompt_logprobs": 0}, 64),
    ],
)
def test_a_prompt_is_truncated_to_its_last_tokens(preprocessor, fields, kept):
    request = Request(prompt="abcdefg" * 1000, **fields)
    assert preprocessor.prepare(request).prompt == preprocessor.tokenize(request)[-kept:]


def test_the_start_token_can_be_left_off_a_prompt_or_added_to_a_conversation(tiny_model):
    preprocessor = Preprocessor.load(EngineConfig(model=tiny_model))
    tokenizer = preprocessor.model_info.tokenizer
    tokenizer.bos_token, start = "<|end|>", tokenizer.convert_tokens_to_ids("<|end|>")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|end|> $A", special_tokens=[("<|end|>", start)])

    def added(**source):
        asked = (Request(**source, add_special_tokens=choice) for choice in (None, True, False))
        return [preprocessor.tokenize(request)[0] == start for request in asked]

    assert added(prompt="a") == [True, True, False]
    assert added(messages=[{"role": "user", "content": "a"}]) == [False, True, False]
