"""Every weight format's product and look-up, against the values that the checkpoint defines."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from tandem.workers.checkpoint.gguf.blocks import BLOCK_TYPES
from tandem.workers.checkpoint.quantized import Blocks, Float8
from tandem.workers.models.cpu.formats.rounding import rounded as rounded_on_cpu
from tandem.workers.models.cpu.jit.chip import host
from tandem.workers.models.cpu.jit.thread_pool import thread_pool_of
from tandem.workers.models.cuda.weights import kernels, linear, matrix, moe
from tandem.workers.models.cuda.weights.loader import CudaLoader
from tandem.workers.models.cuda.weights.rounding import rounded
from tests.workers.models.cuda.models import CPU
from tests.workers.models.schemes import SCHEMES, random_weight

pytestmark = pytest.mark.usefixtures("quiet_interpreter")

ALL = SCHEMES | {kind.name: block.scheme for kind, block in BLOCK_TYPES.items() if block.scheme not in SCHEMES.values()}
LOADER = CudaLoader(None, CPU, torch.float32)


def weight_in(name, outputs, inputs, seed=0, shuffled=False):
    generator = torch.Generator().manual_seed(seed)
    if name == "floats":
        return 0.1 * torch.randn(outputs, inputs, generator=generator)
    if name == "FP8":  # every finite code
        codes = (torch.arange(outputs * inputs) % 254).view(outputs, inputs)
        codes, scales = (codes + (codes > 126)).byte(), torch.rand(outputs, -(-inputs // 32), generator=generator) / 999
        return Float8(32, (outputs, inputs), lambda rows: Blocks(codes[rows], scales[rows]))
    order = torch.randperm(inputs, generator=generator) if shuffled else None
    return replace(random_weight(ALL[name], outputs, inputs, seed=seed), input_order=order)


def values_of(*weights):
    return torch.cat([each if isinstance(each, torch.Tensor) else each.dequantize() for each in weights])


def assert_product(actual, x, values, bias=0):
    torch.testing.assert_close(actual.double(), x.double() @ values.double().T + bias, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("name", [*ALL, "FP8"])
def test_a_format_has_exactly_its_stored_values_in_about_their_stored_size(name, monkeypatch):
    monkeypatch.setattr(matrix, "CHUNK_WEIGHTS", 1000)
    weight, x = weight_in(name, 7, 300), torch.randn(2, 300, generator=torch.Generator().manual_seed(0))
    layer = LOADER.pack([weight], [None])
    assert torch.equal(kernels.widen(layer.matrices[0], torch.float32), weight.dequantize())
    assert_product(layer.multiply(x), x, weight.dequantize())
    assert layer.nbytes <= weight.nbytes * 1.1  # 300 inputs are padded to 320


@pytest.mark.parametrize("rows", [0, 1, 17, 130])
def test_parts_in_different_formats_and_orders_fill_their_own_columns(rows, monkeypatch):
    monkeypatch.setattr(kernels, "FEWEST_SPLIT_STEPS", 1)
    weights = [weight_in("Q4_0", 40, 140), weight_in("Q4_0", 30, 140, 1), weight_in("floats", 5, 140)]
    weights.append(weight_in("Q4_0", 9, 140, 2, shuffled=True))
    bias, x = torch.arange(30.0), torch.randn(rows, 140, generator=torch.Generator().manual_seed(0))
    layer = LOADER.pack(weights, [None, bias, None, None])
    assert [each.outputs for each in layer.matrices] == [70, 5, 9]
    assert_product(layer.multiply(x), x, values_of(*weights), torch.nn.functional.pad(bias, (40, 14)))


def test_a_table_with_act_order_is_looked_up_and_is_widened_for_many_rows(monkeypatch):
    weight, x = weight_in("zero points", 70, 96, shuffled=True), torch.randn(linear.WIDENED_ROWS, 96)
    layer, ids = LOADER.pack([weight], [bias := torch.arange(70.0)]), torch.tensor([69, 0, 69])
    assert torch.equal(layer.look_up(ids), weight.dequantize()[ids])
    monkeypatch.delattr(kernels, "multiply")
    assert_product(layer.multiply(x), x, weight.dequantize(), bias)


@pytest.mark.parametrize("inputs", [3, 6])  # one for each row, or for each pair
def test_experts_may_differ_in_format_and_order(inputs):
    kinds = [("Q4_0", True), ("FP8", False), ("Q4_0", False), ("Q4_0", True)]
    stack = [[weight_in(name, 5, 64, seed, shuffled)] for seed, (name, shuffled) in enumerate(kinds)]
    chosen, x, bias = (
        torch.tensor([[3, 0], [1, 2], [0, 1]], dtype=torch.int32),
        torch.randn(inputs, 64),
        torch.randn(4, 5),
    )
    layer = LOADER.pack_stack(stack, bias)
    assert len(layer.matrices) == 2
    actual = layer.multiply(x, routes=moe.group(chosen, 4))
    for pair, expert in enumerate(chosen.flatten().tolist()):
        assert_product(actual[pair], x[pair * inputs // 6], values_of(*stack[expert]), bias[expert])


@pytest.mark.parametrize("bits", [4, 6, 8])
def test_rounding_on_the_device_loses_what_it_does_on_a_cpu(bits):
    weight = torch.randn(40, 100, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1, 0] = 0, torch.nan
    ours, theirs = rounded(weight, bits, CPU), rounded_on_cpu(weight, bits, host(), thread_pool_of(1))
    errors = [(each.dequantize() - weight)[2:].norm().item() for each in (ours, theirs)]
    assert errors[0] == pytest.approx(errors[1], rel=0.01)
    assert not ours.dequantize()[0].any() and ours.dequantize()[1, 0].isnan()
    assert rounded(ours, 8, CPU) is ours
