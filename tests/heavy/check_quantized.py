"""Checkpoints that each format's own library wrote, against its logits.

A difference is the deviation of the difference in logits, relative to the logits' own. `-s` prints each.
"""

import copy
import importlib
import importlib.util
import json
import re
import sys
from functools import partial

import pytest
import torch
from packaging.version import Version
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, FineGrainedFP8Config, Mxfp4Config

from tandem.workers.checkpoint.folder import FolderCheckpoint
from tandem.workers.checkpoint.quantized import Float8, Quantized
from tandem.workers.checkpoint.weights import Weights
from tandem.workers.config import DEFAULT_DRAFT
from tandem.workers.models.architectures import architecture_of
from tests.workers.checkpoint.quantization import writers
from tests.workers.models import zoo
from tests.workers.models.test_logits import TEXT

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 64}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}  # all, so that rounding changes no choice
TINY = {"qwen2": SIZES, "mixtral": SIZES | EXPERTS, "gpt_oss": SIZES | EXPERTS}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def model_and_tokens(name, dtype):
    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    if name not in TINY:
        return AutoModelForCausalLM.from_pretrained(name, **options), AutoTokenizer.from_pretrained(name).encode(TEXT)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **zoo.SIZES | TINY[name]), **options)
    for weight in model.parameters():
        weight.add_(torch.randn(weight.shape) * 0.06)
    return model.eval(), zoo.some_tokens(48)


def logits_of(model, tokens):
    return model(torch.tensor([tokens])).logits[0].float()


def difference(logits, expected):
    centred = expected - expected.mean(1, True)
    return float((logits.log_softmax(1) - expected.log_softmax(1)).std(1).mean() / centred.std())


def assert_agrees(folder, tokens, expected, values):
    """`values` has the library's float32 weights, by name. FP8 meets float inputs, and the rest 8-bit ones."""
    weights = Weights("checked", folder)
    quantized = {key: weights.read_weight(key, *shape) for key, shape in weights.shapes.items() if len(shape) > 1}
    quantized = {key: weight for key, weight in quantized.items() if isinstance(weight, Quantized)}
    assert quantized.keys() == values.keys() != set()
    for key, weight in quantized.items():
        assert torch.equal(weight.dequantize(), values[key]), key
    limit = 1e-4 if all(isinstance(weight, Float8) for weight in quantized.values()) else 0.05
    for path in ("fused", "transformers")[not architecture_of(FolderCheckpoint("checked", folder).config) :]:
        found = difference(logits := zoo.logits_of(zoo.load(folder, path), tokens), expected)
        print(f"{path}: {found:.2g}", end=" ")
        assert found < limit
    return logits


def save(folder, model, quantization):
    config = json.loads(model.config.to_json_string()) | {"quantization_config": quantization}
    tied = ["lm_head.weight"] if model.config.tie_word_embeddings else []
    return writers.save(folder, {key: each for key, each in model.state_dict().items() if key not in tied}, config)


def decoder_linears(model):
    return [(name, part) for name, part in model.named_modules() if type(part) is torch.nn.Linear and name != "lm_head"]


def import_part(name):
    """Without the package's __init__, which imports every model family and fails with a newer transformers."""
    root = name.partition(".")[0]
    for package in (root, "gptqmodel.models") if root == "gptqmodel" else (root,):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package) or pytest.skip(f"{package} is not installed")
            sys.modules[package] = importlib.util.module_from_spec(spec)
    sys.modules[root].DEBUG_ON = False  # GPTQModel's modules import it
    return importlib.import_module(name)


def group(target="Linear", inputs=None, **weights):
    return {"targets": [target], "weights": weights, "input_activations": inputs}


G128, FP8 = {"strategy": "group", "group_size": 128}, {"type": "float", "num_bits": 8}
PER_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
COMPRESSED = {
    "W4A16": [group(num_bits=4, **G128)],
    "W4A16 in groups of 64": [group(num_bits=4, strategy="group", group_size=64)],
    "W4A16 asymmetric": [group(num_bits=4, symmetric=False, **G128)],
    "W4A16 act-order": [group(num_bits=4, actorder="group", **G128)],
    "W8A16": [group(num_bits=8, strategy="channel")],
    "W8A16 asymmetric": [group(num_bits=8, symmetric=False, **G128)],
    "W8A8": [group(inputs=PER_TOKEN, num_bits=8, strategy="channel")],
    "W8A8 asymmetric": [group(inputs=PER_TOKEN, num_bits=8, strategy="tensor", symmetric=False)],
    "FP8 tensor": [group(inputs=PER_TOKEN | FP8, strategy="tensor", **FP8)],
    "FP8 channel": [group(inputs=PER_TOKEN | FP8, strategy="channel", **FP8)],
    "FP8 block": [group(inputs=PER_TOKEN | FP8, strategy="block", block_structure=[128, 128], **FP8)],
    "MXFP4": "MXFP4A16",
    "MXFP8": "MXFP8A16",
    "several groups": [
        group("re:.*(gate|up|down)_proj", num_bits=4, **G128),
        group("re:.*[qv]_proj", num_bits=8, strategy="channel"),
        group("re:.*k_proj", PER_TOKEN | FP8, strategy="channel", **FP8),
    ],
}


def calibrate(layer):
    """What llm-compressor's min-max observer does, with a random order for act-order."""
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments, weight = layer.quantization_scheme.weights, layer.weight
    if hasattr(layer, "weight_g_idx"):
        layer.weight_g_idx.copy_(torch.randperm(weight.shape[1]) // arguments.group_size)
        weight = weight[:, layer.weight_g_idx.argsort()]
    rows, columns = (*layer.weight_scale.shape, 1)[:2]
    tiles = weight.view(rows, len(weight) // rows, columns, -1)
    scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments)
    layer.weight_scale.copy_(scales.view(layer.weight_scale.shape))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.copy_(zeros.view(layer.weight_scale.shape))


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("qwen2", scheme) for scheme in COMPRESSED]
    + [(DEFAULT_DRAFT, scheme) for scheme in ("W4A16 in groups of 64", "W8A8", "FP8 channel")],
)
def test_compressed_tensors(tmp_path, name, scheme):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization import quant_scheme as presets

    if "act-order" in scheme and Version(library.__version__).release > (0, 12, 2):
        pytest.skip("newer releases write no g_idx: use compressed-tensors 0.12.2")
    if isinstance(groups := COMPRESSED[scheme], str) and not hasattr(presets, groups):
        pytest.skip(f"this compressed-tensors has no {groups}")
    named = {groups: ["Linear"]} if isinstance(groups, str) else {f"group_{i}": each for i, each in enumerate(groups)}
    model, tokens = model_and_tokens(name, torch.bfloat16)
    ignore = ["lm_head", "model.layers.0.mlp.down_proj"]
    apply_quantization_config(model, QuantizationConfig(config_groups=copy.deepcopy(named), ignore=ignore))
    layers = {key: part for key, part in model.named_modules() if hasattr(part, "weight_scale")}
    for layer in layers.values():
        calibrate(layer)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(save(tmp_path, model, None))

    for tensor in model.parameters():  # so that the library widens to float32, and rounds nothing
        tensor.data = tensor.data.float() if tensor.dtype == torch.bfloat16 else tensor.data
    compressor.decompress_model(model)
    with_activations = logits_of(model.float(), tokens)
    for layer in layers.values():
        layer.quantization_enabled = False
    expected, values = logits_of(model, tokens), {f"{key}.weight": layer.weight for key, layer in layers.items()}
    ours = assert_agrees(tmp_path, tokens, expected, values)
    if any(layer.quantization_scheme.input_activations for layer in layers.values()):
        print(f"with the scheme's activations: {difference(ours, with_activations):.2g}", end=" ")
        assert difference(ours, expected) < difference(with_activations, expected)


@pytest.mark.parametrize(("name", "size"), [("qwen2", 128), (DEFAULT_DRAFT, 64)])
def test_autoawq(tmp_path, monkeypatch, name, size):
    gemm = import_part("awq.modules.linear.gemm")
    monkeypatch.setattr(gemm, "TRITON_AVAILABLE", False)
    (model, tokens), values = model_and_tokens(name, torch.float16), {}
    for key, layer in decoder_linears(model):
        groups = layer.weight.T.unflatten(0, (-1, size))
        scales = (groups.amax(1) - groups.amin(1)) / 15
        zeros = (-groups.amin(1) / scales).round().clamp(0, 15)
        codes = ((groups / scales[:, None]).round() + zeros[:, None]).clamp(0, 15)
        layer.weight.copy_(((codes - zeros[:, None]) * scales[:, None]).flatten(0, 1).T)
        model.set_submodule(key, packed := gemm.WQLinear_GEMM.from_linear(layer, 4, size, scales=scales, zeros=zeros))
        values[f"{key}.weight"] = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, size).T
    save(tmp_path, model, {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": "gemm"})
    assert_agrees(tmp_path, tokens, logits_of(model, tokens), values)


def run_gptq(layer, bits, size, symmetric, act_order):
    """AutoGPTQ's own algorithm, on inputs of uneven sizes so that act-order has an order to find."""
    solver = import_part("auto_gptq.quantization.gptq").GPTQ(layer)
    solver.quantizer.configure(bits, perchannel=True, sym=symmetric)
    solver.add_batch(torch.randn(1024, layer.in_features) * torch.randn(layer.in_features).mul(0.3).exp(), None)
    return solver.fasterquant(group_size=size, actorder=act_order)


def with_autogptq(layer, bits, size, found):
    packed = import_part("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
        bits, size, layer.in_features, layer.out_features, True
    )
    packed.pack(layer, *found)
    return packed, packed


def with_gptqmodel(layer, bits, size, found, *, version):
    """The layer as it is saved, and as it runs."""
    shape = {"in_features": layer.in_features, "out_features": layer.out_features, "bias": layer.bias is not None}
    packed = import_part("gptqmodel.nn_modules.qlinear.torch").TorchLinear(bits, size, False, True, **shape)
    packed.pack_original(layer, *found)
    saved = copy.deepcopy(packed)
    if version == 1:
        settings = import_part("gptqmodel.quantization").QuantizeConfig(bits=bits, group_size=size)
        import_part("gptqmodel.utils.model").convert_gptq_v2_to_v1_format_module(saved, settings)
    packed.optimize = lambda *_, **__: None  # which would call torch.compile
    packed.post_init()
    return saved, packed


GPTQ_WRITERS = {
    "AutoGPTQ": with_autogptq,
    "GPTQModel v1": partial(with_gptqmodel, version=1),
    "GPTQModel v2": partial(with_gptqmodel, version=2),
}


@pytest.mark.parametrize("writer", GPTQ_WRITERS)
@pytest.mark.parametrize(
    ("bits", "size", "symmetric", "act_order"), [(4, 128, True, False), (4, 128, False, True), (8, 128, False, True)]
)
def test_gptq(tmp_path, monkeypatch, writer, bits, size, symmetric, act_order):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    (model, tokens), running, values = model_and_tokens("qwen2", torch.float16), {}, {}
    for key, layer in decoder_linears(model):
        saved, running[key] = GPTQ_WRITERS[writer](layer, bits, size, run_gptq(layer, bits, size, symmetric, act_order))
        model.set_submodule(key, saved)
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": symmetric, "desc_act": act_order}
    save(tmp_path, model, config | {"checkpoint_format": "gptq_v2" if "v2" in writer else "gptq"})
    for key, layer in running.items():
        model.set_submodule(key, layer.float())
        bias, layer.bias = layer.bias, None
        values[f"{key}.weight"], layer.bias = layer(torch.eye(layer.qweight.shape[0] * 32 // bits)).T, bias
    assert_agrees(tmp_path, tokens, logits_of(model.float(), tokens), values)


def widened_by_transformers(folder, quantization):
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization, **options).float()


@pytest.mark.parametrize(
    ("name", "size", "scales"), [("qwen2", 128, "ue8m0"), ("mixtral", 128, "float"), (DEFAULT_DRAFT, 64, "float")]
)
def test_transformers_fp8(tmp_path, name, size, scales):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    settings = partial(FineGrainedFP8Config, weight_block_size=(size, size), scale_fmt=scales)
    quantizer, (model, tokens), values = (
        FineGrainedFP8HfQuantizer(settings()),
        model_and_tokens(name, torch.bfloat16),
        {},
    )

    def write(key, weight):
        if not re.search(writers.LAYERS, key):
            return None
        parts = Fp8Quantize(quantizer).convert({key: weight})
        values[key] = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
        return parts, values[key]

    model.save_pretrained(tmp_path / "original")
    folder, _ = writers.rewrite(tmp_path / "original", tmp_path, settings().to_dict(), write)
    assert_agrees(folder, tokens, logits_of(widened_by_transformers(folder, settings(dequantize=True)), tokens), values)


def test_transformers_mxfp4(tmp_path):
    """transformers can write this format only on a GPU, so here it only reads it."""
    model, tokens = model_and_tokens("gpt_oss", torch.bfloat16)
    model.save_pretrained(tmp_path / "original")
    folder, _ = writers.rewrite(tmp_path / "original", tmp_path, {"quant_method": "mxfp4"}, writers.gpt_oss_experts)
    model = widened_by_transformers(folder, Mxfp4Config(dequantize=True))
    values = {key: stack.mT.flatten(0, 1) for key, stack in model.named_parameters() if stack.dim() == 3}
    assert_agrees(folder, tokens, logits_of(model, tokens), values)
