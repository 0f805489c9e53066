"""Both paths against transformers in float32."""

import pytest
import torch
from transformers import AutoTokenizer

from tandem.workers.checkpoint.hub import fetch
from tandem.workers.config import DEFAULT_DRAFT, EngineConfig
from tandem.workers.models.load import load_model
from tests.workers.models import zoo

CPU = EngineConfig(device="cpu")
TEXT = (
    "A tandem is a bicycle for two riders who sit one behind the other. The rider in front steers and brakes, "
    "and both of them pedal. On a flat road it is faster than a single bicycle, because it has twice the power."
)


def assert_close(actual, expected, within=1e-4):
    torch.testing.assert_close(actual, expected, atol=within, rtol=0)


@pytest.mark.parametrize("name", zoo.FUSED)
def test_a_fused_architecture_has_its_own_logits_on_both_paths(folder_of, name):
    tokens = zoo.some_tokens(100)
    expected = zoo.own_logits(folder_of(name), tokens)
    for path in ("fused", "transformers"):
        assert_close(zoo.logits_of(zoo.load(folder_of(name), path), tokens), expected)


@pytest.mark.parametrize("name", zoo.OTHERS)
def test_other_architectures_have_their_own_logits(folder_of, name):
    tokens = zoo.some_tokens(100)
    assert_close(zoo.logits_of(load_model(str(folder_of(name)), CPU), tokens), zoo.own_logits(folder_of(name), tokens))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_checkpoint_is_not_rounded_whatever_its_config_says(tmp_path, name, dtype):
    folder = zoo.write_model(tmp_path, *(zoo.LLAMAS | zoo.OTHERS)[name], dtype, max_shard_size="100KB")
    config = folder / "config.json"
    config.write_text(config.read_text().replace(f'"{str(dtype).removeprefix("torch.")}"', '"bfloat16"'))
    tokens = zoo.some_tokens(40)
    assert (folder / "model.safetensors.index.json").is_file()
    assert_close(zoo.logits_of(load_model(str(folder), CPU), tokens), zoo.own_logits(folder, tokens))


@pytest.mark.parametrize("name", [DEFAULT_DRAFT, "openai-community/gpt2"])
def test_a_real_model_has_its_own_logits_and_nearly_so_in_8_bits(name):
    folder = fetch(name)
    tokens = AutoTokenizer.from_pretrained(folder).encode(TEXT)
    expected = zoo.own_logits(folder, tokens)
    assert_close(zoo.logits_of(load_model(name, CPU), tokens), expected, within=1e-3)
    rounded = zoo.logits_of(load_model(name, EngineConfig(device="cpu", quantize="int8")), tokens)
    divergence = (expected.softmax(1) * (expected.log_softmax(1) - rounded.log_softmax(1))).sum(1).mean()
    assert 1e-5 < divergence < 2e-2
