"""Whole quantized checkpoints, against transformers on a float32 copy of their values."""

import json
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from tandem.workers.checkpoint.quantized import BlockQuantized, Float8
from tandem.workers.checkpoint.weights import Weights
from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError
from tandem.workers.models import load
from tandem.workers.models.base import Batch, Span
from tandem.workers.models.cuda import load as cuda_load
from tandem.workers.models.support import read_config
from tests.workers.checkpoint.quantization import writers
from tests.workers.checkpoint.quantization.writers import FORMATS, LAYERS, W4, layers_in
from tests.workers.models import zoo

CPU, TOKENS = EngineConfig(device="cpu", kv_cache_dtype="float32"), zoo.some_tokens(16)
SIZES = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 16, "num_hidden_layers": 1}
SEVERAL = writers.groups_of(
    "mixed-precision",
    ("Linear", W4),
    ("re:.*[ko]_proj", {"type": "float", "strategy": "channel"}),
    ("re:.*up_proj", {"strategy": "channel"}),
)
MIXED = layers_in(("[ko]_proj.weight", "FP8 channel"), ("up_proj.weight", "W8A16"), ("(q|gate)_proj.weight", "W4A16"))
EXPERTS = zoo.EXPERTS | {"num_experts_per_tok": 4, "intermediate_size": 96}  # all, so rounding changes no choice
LLAMA4 = {"intermediate_size_mlp": 50, "num_experts_per_tok": 1, "attention_chunk_size": 32}


def case(kind, name, pattern=LAYERS, **settings):
    return kind, settings, FORMATS[name].config, layers_in((pattern, name))


FUSED = {name: case("llama", name) for name in FORMATS} | {
    "several groups and ignored layers": ("llama", {"attention_bias": True}, SEVERAL, MIXED),
    "tied table": case("llama", "FP8 channel", "embed_tokens", tie_word_embeddings=True),
    "head": case("llama", "GPTQ 4 act-order", "lm_head", vocab_size=216),
}
OTHERS = {
    "mixtral": case("mixtral", "GPTQ 4 act-order", **EXPERTS),
    "qwen3_moe and its router": case(
        "qwen3_moe", "block FP8", r"(_proj|gate)\.weight", moe_intermediate_size=40, num_experts=8
    ),
    "gpt2": case("gpt2", "GPTQ 4", num_key_value_heads=None, head_dim=None),
    "gpt_oss": ("gpt_oss", EXPERTS | {"intermediate_size": 64}, {"quant_method": "mxfp4"}, writers.gpt_oss_experts),
    "granitemoe": ("granitemoe", EXPERTS, FORMATS["block FP8"].config, writers.fp8_stacks),
    "llama4": ("llama4_text", EXPERTS | LLAMA4, FORMATS["FP8 channel"].config, writers.llama4_experts),
}
IN_FP8 = ("tied table", "qwen3_moe and its router", "granitemoe", "llama4")


@pytest.fixture(scope="module")
def folders_of(tmp_path_factory):
    @cache
    def original(kind, settings):
        return zoo.write_model(tmp_path_factory.mktemp("original"), kind, SIZES | dict(settings))

    @cache
    def folders(name):
        kind, settings, config, write = (FUSED | OTHERS)[name]
        return writers.rewrite(original(kind, tuple(settings.items())), tmp_path_factory.mktemp("both"), config, write)

    return folders


def error_of(logits, expected):
    return (logits - expected).std() / expected.std()


def assert_right(model, name, widened):
    """FP8 meets float32 inputs. The other formats round theirs to 8 bits, which moves logits by about 1%."""
    logits, in_floats = zoo.logits_of(model, TOKENS), "FP8" in name or name in IN_FP8
    assert error_of(logits, zoo.own_logits(widened, TOKENS)) < (1e-5 if in_floats else 0.03)
    model.allocate(2)
    for start, end in ((0, 1), (1, 4), (4, 11), (11, 16)):
        spans = [Span(TOKENS[::-1][: end - 1] or [0], 0, [0], 0), Span(TOKENS[start:end], start, [1], end - start)]
        assert zoo.same_bits(model.forward(Batch.pack(spans)), logits[start:end])


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("path", ["fused", "transformers"])
def test_each_format_has_the_logits_of_its_values_in_any_batch(folders_of, shared_work, name, path):
    quantized, widened = folders_of(name)
    assert_right(zoo.load(quantized, path, threads=2), name, widened)


@pytest.mark.parametrize("name", OTHERS)
def test_experts_and_transposed_layers_may_be_quantized(folders_of, name):
    quantized, widened = folders_of(name)
    for model in (load.load_model(str(quantized), CPU), zoo.load(quantized, "transformers")):
        assert_right(model, name, widened)


@pytest.mark.parametrize("name", ["AWQ", "block FP8", "mixtral", "gpt2", "gpt_oss", "granitemoe", "llama4"])
def test_no_weight_is_widened_on_the_way_to_the_cpus_kernels(folders_of, monkeypatch, name):
    quantized, _ = folders_of(name)
    for kind in (BlockQuantized, Float8):
        monkeypatch.setattr(kind, "dequantize", lambda *_: pytest.fail("a weight was widened"))
    load.load_model(str(quantized), CPU)
    zoo.load(quantized, "transformers")


@pytest.mark.parametrize("name", ["several groups and ignored layers", "tied table", *OTHERS])
def test_a_gpu_keeps_the_weights_quantized_and_has_the_logits_of_their_values(
    folders_of, quiet_interpreter, monkeypatch, name
):
    pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")
    quantized, widened = folders_of(name)
    for kind in (BlockQuantized, Float8) if "router" not in name else ():
        monkeypatch.setattr(kind, "dequantize", lambda *_: pytest.fail("a weight was widened"))
    config, weights = read_config("tiny", quantized), Weights("tiny", quantized)
    model = cuda_load.build(config, weights, 16, torch.device("cpu"), torch.float32)
    assert error_of(zoo.logits_of(model, TOKENS[:2]), zoo.own_logits(widened, TOKENS[:2])) < 1e-5


def test_a_gpus_memory_check_counts_the_stored_size(folders_of, monkeypatch):
    quantized, widened = (Weights("tiny", folder) for folder in folders_of("AWQ"))
    monkeypatch.setattr(cuda_load, "open_gpu", lambda: None)
    monkeypatch.setattr(cuda_load, "build", lambda *_, **settings: None)
    monkeypatch.setattr(cuda_load, "spare_bytes", lambda *_: quantized.stored_bytes)
    cuda_load.load_on_gpu(None, quantized, 64, EngineConfig())
    cuda_load.load_on_gpu(None, widened, 64, EngineConfig(quantize="int4"))
    with pytest.raises(StartupError, match="GB of GPU memory and has"):
        cuda_load.load_on_gpu(None, widened, 64, EngineConfig())


@pytest.mark.parametrize("name", ["GPTQ 8 channel", "block FP8"])
def test_8_bits_can_be_rounded_to_4(folders_of, name):
    logits = [
        zoo.logits_of(load.load_model(str(folder), EngineConfig(device="cpu", quantize="int4")), TOKENS)
        for folder in folders_of(name)
    ]
    assert zoo.same_bits(*logits)


@pytest.mark.parametrize("draft", [False, True])
def test_the_memory_check_counts_the_stored_size(folders_of, monkeypatch, draft):
    quantized, _ = folders_of("GPTQ 4")
    size = (quantized / "model.safetensors").stat().st_size
    monkeypatch.setattr(load, "free_ram", lambda: size)
    load.load_model(str(quantized), CPU, draft=draft)
    monkeypatch.setattr(load, "free_ram", lambda: size * 0.6)
    with pytest.raises(StartupError, match="GB is free"):
        load.load_model(str(quantized), CPU, draft=draft)


@pytest.mark.parametrize(
    ("name", "changes", "dropped", "cause"),
    [
        ("AWQ", {"intermediate_size": 192}, (), r"of shape \(.*160.*\), but config.json implies \(.*192.*\)"),
        ("gpt_oss", {"intermediate_size": 96}, (), r"down_proj of shape \(4, 96, 64\), but .* \(4, 96, 96\)"),
        ("mixtral", {}, (".2.w3.",), "lacks a tensor of .*gate_up_proj"),
        ("mixtral", {}, (".2.w2.",), r"down_proj of shape \(3, 96, 96\), but .* \(4, 96, 96\)"),
    ],
)
def test_weights_that_do_not_fit_the_class_are_refused(folders_of, tmp_path, name, changes, dropped, cause):
    quantized, _ = folders_of(name)
    tensors = {k: t for k, t in load_file(quantized / "model.safetensors").items() if not any(d in k for d in dropped)}
    writers.save(tmp_path, tensors, json.loads((quantized / "config.json").read_text()) | changes)
    with pytest.raises(StartupError, match=cause):
        zoo.load(tmp_path, "transformers")


def test_the_text_model_of_a_multimodal_checkpoint_may_be_quantized(folder_of, tmp_path):
    form, pattern = FORMATS["block FP8"].config, rf"language_model.*{LAYERS}"
    quantized, widened = writers.rewrite(folder_of("qwen3_5"), tmp_path, form, layers_in((pattern, "block FP8")))
    assert Weights("tiny", quantized).stored_bytes < 0.75 * Weights("tiny", folder_of("qwen3_5")).stored_bytes
    logits = zoo.logits_of(load.load_model(str(quantized), CPU), TOKENS)
    assert error_of(logits, zoo.own_logits(widened, TOKENS)) < 1e-4


def test_an_unsupported_method_is_refused_from_the_config_alone(tmp_path):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "bitsandbytes"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=r"unsupported quantization.*bitsandbytes"):
        load.check_model(str(tmp_path))


def test_start_up_does_not_take_rounded_inputs_for_a_fault_in_paging(tmp_path):
    """A last bit in attention can round an input the other way, and many layers magnify that."""
    original = zoo.write_model(tmp_path / "original", "llama", SIZES | {"hidden_act": "gelu", "num_hidden_layers": 16})
    quantized, _ = writers.rewrite(original, tmp_path, FORMATS["GPTQ 4"].config, layers_in((LAYERS, "GPTQ 4")))
    assert zoo.logits_of(load.load_model(str(quantized), CPU), TOKENS).isfinite().all()
