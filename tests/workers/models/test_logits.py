"""Both paths against transformers in float32."""

import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tandem.workers.checkpoint.hub import fetch
from tandem.workers.config import DEFAULT_DRAFT, EngineConfig
from tandem.workers.models.cpu.formats.rounding import rounded
from tandem.workers.models.cpu.jit.chip import host
from tandem.workers.models.cpu.jit.thread_pool import thread_pool_of
from tandem.workers.models.cpu.packer import INT4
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


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "granitemoe", "gemma3 with vision"])
def test_both_layouts_of_a_checkpoint_give_the_same_bits(folder_of, tmp_path, name):
    """The one that a model was published in, and the one that transformers holds it in: with its experts stacked."""
    folders = folder_of(name), zoo.write_model(tmp_path, *zoo.FUSED[name], save_original_format=False)
    first, second = (safe_open(folder / "model.safetensors", "pt").keys() for folder in folders)
    assert first != second
    assert zoo.same_bits(*(zoo.logits_of(zoo.load(folder, "fused"), zoo.some_tokens(20)) for folder in folders))


def relative_error(actual, expected):
    """Of the median row, since rounding sends a few rows to other experts."""
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median()


@pytest.mark.parametrize("name", zoo.BEYOND_LLAMA)
def test_a_quantized_model_has_the_logits_of_its_rounded_weights(folder_of, tmp_path, name):
    folder, tokens = shutil.copytree(folder_of(name), tmp_path / "rounded"), zoo.some_tokens(40)
    tensors = load_file(folder_of(name) / "model.safetensors")
    for key, weight in tensors.items():
        if weight.dim() > 1 and not key.endswith((".gate.weight", "router.layer.weight")):
            bits = INT4.layers if ".layers." in key else INT4.tables
            tensors[key] = rounded(weight.flatten(0, -2), bits, host(), thread_pool_of(1)).dequantize()
            tensors[key] = tensors[key].reshape(weight.shape).contiguous()
    save_file(tensors, folder / "model.safetensors")
    for precision, source in (("int8", folder_of(name)), ("int4", folder)):
        logits = zoo.logits_of(zoo.load(folder_of(name), "fused", **{precision: True}), tokens)
        assert 1e-3 < relative_error(logits, zoo.own_logits(source, tokens)) < 0.06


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
