"""Single weights: their values, their size, and what is refused."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.workers.checkpoint.weights import Weights
from tandem.workers.errors import StartupError
from tests.workers.checkpoint.quantization import writers
from tests.workers.checkpoint.quantization.writers import FORMATS, W4, groups_of


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def weights_of(folder, config, parts, **others):
    tensors = {f"layer{part}": tensor for part, tensor in parts.items() if tensor is not None}
    return Weights("tiny", writers.save(folder, tensors | others, {"quantization_config": config}))


def assert_same(weight, values, rows=slice(None)):
    assert torch.equal(weight.dequantize(rows), values[rows])


@pytest.mark.parametrize("name", FORMATS)
def test_any_rows_of_a_weight_have_their_stored_values(tmp_path, name):
    @settings(max_examples=12)
    @given(st.integers(1, 40), st.integers(1, 20), st.data())
    def check(words, steps, data):
        outputs, inputs = 8 * words, 32 * steps
        if name[0] in "WFbt":  # these formats have no need of whole words
            outputs, inputs = outputs - data.draw(st.integers(0, 7)), inputs - data.draw(st.integers(0, 30))
        parts, values = FORMATS[name].write(randn(outputs, inputs))
        weights = weights_of(tmp_path, FORMATS[name].config, parts)
        assert weights.shapes["layer.weight"] == (outputs, inputs)
        weight, start = weights.read_weight("layer.weight", outputs, inputs), data.draw(st.integers(0, outputs - 1))
        assert_same(weight, values)
        assert_same(weight, values, slice(start, data.draw(st.integers(start + 1, outputs))))

    check()


@pytest.mark.parametrize("name", FORMATS)
def test_a_weight_counts_as_its_parameters_and_about_its_stored_size(tmp_path, name):
    parts, _ = FORMATS[name].write(randn(256, 512))
    weights = weights_of(tmp_path, FORMATS[name].config, parts, norm=torch.ones(8, dtype=torch.bfloat16))
    assert weights.parameters == 256 * 512 + 8 + (".input_scale" in parts)
    assert weights.dtype == torch.bfloat16
    assert 0.95 < weights.stored_bytes / sum(part.nbytes for part in parts.values()) < 1.14


def test_a_version_1_zero_point_of_0_leaves_its_neighbours_alone(tmp_path):
    weight = randn(16, 64)
    weight[2:5] = weight[2:5].abs()
    parts, values = writers.gptq(weight, group=64)
    assert_same(weights_of(tmp_path, FORMATS["GPTQ 4"].config, parts).read_weight("layer.weight", 16, 64), values)


def test_gptq_settings_may_differ_by_layer(tmp_path):
    parts, values = writers.gptq(randn(16, 128), bits=8, group=32)
    dynamic = {"-:head": {}, "+:other": {"bits": 4}, "+:lay.*": {"bits": 8, "group_size": 32}}
    weights = weights_of(tmp_path, FORMATS["GPTQ 4"].config | {"dynamic": dynamic}, parts)
    assert_same(weights.read_weight("layer.weight", 16, 128), values)


@pytest.mark.parametrize("target", ["layer", "re:l.*r$"])
def test_of_two_groups_that_fit_a_layer_the_one_that_names_it_counts(tmp_path, target):
    parts, values = writers.compressed(randn(8, 192), 4, (1, 96))  # two scales a row, as groups of 128 would have
    config = groups_of("pack-quantized", ("Linear", W4 | {"group_size": 128}), (target, W4 | {"group_size": 96}))
    assert_same(weights_of(tmp_path, config, parts).read_weight("layer.weight", 8, 192), values)


def test_the_config_may_be_that_of_the_text_model(tmp_path):
    parts, values = writers.awq(randn(8, 64))
    tensors = {f"layer{part}": tensor for part, tensor in parts.items()}
    writers.save(tmp_path, tensors, {"text_config": {"quantization_config": FORMATS["AWQ"].config}})
    assert torch.equal(Weights("tiny", tmp_path).read("layer.weight", 8, 64), values)


def assert_refused(cause, action):
    with pytest.raises(StartupError, match=cause) as caught:
        action()
    assert "\n" not in str(caught.value)


def with_weights(**changes):
    return groups_of("pack-quantized", ("Linear", W4 | changes))


ROTATION = {"config_groups": {"R4": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "quant_method is 'bitsandbytes', and not one of awq"),
        ({"quant_method": "modelopt"}, "quant_method is 'modelopt'"),
        ("gptq", "quant_method is None"),
        ({"quant_method": "gptq", "bits": 3}, r"gptq: bits: .*4 or 8 \(got 3\)"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "group_size"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "got 'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:x": {"bits": 2}}}, "got 2"),
        ({"quant_method": "awq", "version": "gemv"}, "got 'gemv'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        (with_weights(num_bits=2), r"num_bits: .*4 or 8 \(got 2\)"),
        (with_weights(group_size=None), "needs a group_size"),
        (with_weights(type="float", symmetric=False), "cannot have zero points"),
        (with_weights(type="float", strategy="tensor_group") | {"format": "nvfp4-pack-quantized"}, "got 'nvfp4"),
        (with_weights() | {"format": "marlin-24"}, "got 'marlin-24'"),
        (with_weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.*sparse-24"),
        (with_weights() | {"transform_config": ROTATION}, "transform_config.*got 'input'"),
        (groups_of("pack-quantized", ("re:(", W4)), "no regular expression"),
    ],
)
def test_an_unsupported_config_is_refused_before_any_weight_is_opened(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    (tmp_path / "model.safetensors").write_text("not opened")
    assert_refused(f"unsupported quantization.*{cause}", lambda: Weights("tiny", tmp_path))


def first_is(value):
    def change(tensor):
        tensor = tensor.contiguous().clone()
        tensor.view(-1)[0] = value
        return tensor

    return change


ACT_ORDER = "W4A16 asymmetric act-order"


@pytest.mark.parametrize(
    ("name", "part", "change", "cause"),
    [
        ("AWQ", ".scales", None, "lacks the tensor layer.scales"),
        ("AWQ", ".qzeros", lambda t: t[1:], r"layer.qzeros of shape \(3, 2\), but .* implies \(4, 2\)"),
        ("AWQ", ".qweight", torch.flatten, r"layer.qweight of shape \(512,\)"),
        ("GPTQ 4", ".scales", torch.t, r"layer.scales of shape \(16, 4\)"),
        ("GPTQ 4", ".scales", first_is(torch.inf), "layer.scales with a scale that is not finite"),
        ("GPTQ 4", ".qweight", torch.Tensor.short, "layer.qweight as I16, but its quantization needs I32"),
        ("GPTQ 4", ".qweight", lambda t: t[:0], r"layer.qweight of shape \(0, 16\)"),
        ("GPTQ 4 act-order", ".g_idx", None, "lacks the tensor layer.g_idx"),
        ("GPTQ 4 act-order", ".g_idx", first_is(4), "group 4, which is outside 0 to 3"),
        ("GPTQ 4 act-order", ".g_idx", first_is(-1), "group -1, which is outside"),
        ("GPTQ 4", ".g_idx", first_is(1), "uneven groups: each must have 64 inputs"),
        (ACT_ORDER, ".weight_g_idx", lambda t: t[1:], "layer.weight_g_idx of shape"),
        (ACT_ORDER, ".weight_g_idx", None, "lacks the tensor layer.weight_g_idx"),
        (ACT_ORDER, ".weight_zero_point", None, "lacks the tensor layer.weight_zero_point"),
        ("W4A16", ".weight_packed", None, "lacks the tensor layer.weight_packed"),
        ("W4A16", ".weight_shape", lambda t: t * 2**40, "layer.weight_packed of shape"),
        ("W4A16", ".weight_shape", torch.neg, "layer.weight_shape with the shape"),
        ("W8A8", ".weight_scale", None, "lacks the tensor layer.weight_scale"),
        ("W8A8", ".weight", torch.Tensor.half, "as floats beside a scale"),
        ("W8A8", ".weight", lambda t: t.to(torch.float8_e4m3fn), "no config group has weights of type float"),
        ("MXFP4", ".weight_scale", first_is(255), "scale that is not finite"),
        ("block FP8", ".weight_scale_inv", None, "lacks the tensor layer.weight_scale_inv"),
        ("block FP8", ".weight_scale_inv", lambda t: t[:, :1], r"of shape \(1, 1\), but .* implies \(1, 2\)"),
        ("block FP8", ".weight", lambda t: t.to(torch.float8_e5m2), "as F8_E5M2, but its quantization needs F8_E4M3"),
    ],
)
def test_a_damaged_layer_is_refused_before_any_weight_is_read(tmp_path, name, part, change, cause):
    parts, _ = FORMATS[name].write(randn(16, 256))
    parts[part] = change and change(parts[part])
    assert_refused(cause, lambda: weights_of(tmp_path, FORMATS[name].config, parts))


def test_groups_that_no_kernel_has_are_refused(tmp_path):
    parts, _ = writers.gptq(randn(8, 64), group=16)
    config = FORMATS["GPTQ 4"].config | {"group_size": 16}
    assert_refused("a scale for each 16 inputs", lambda: weights_of(tmp_path, config, parts))


def test_packed_weights_without_a_config_are_refused(tmp_path):
    parts, _ = writers.awq(randn(8, 64))
    assert_refused("layer.qweight, which no quantization_config", lambda: weights_of(tmp_path, None, parts))


def test_an_fp8_nan_is_refused_as_it_is_read(tmp_path):
    parts, _ = FORMATS["tensor FP8"].write(randn(8, 64))
    parts[".weight"].view(torch.uint8)[3, 5] = 0xFF
    weights = weights_of(tmp_path, FORMATS["tensor FP8"].config, parts)
    assert_refused("layer.weight with a weight that is not a number", lambda: weights.read("layer.weight", 8, 64))
