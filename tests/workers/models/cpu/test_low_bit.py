from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.workers.checkpoint.quantized import Scheme
from tandem.workers.models.cpu.formats.rounding import rounded
from tandem.workers.models.cpu.jit.chip import host
from tandem.workers.models.cpu.jit.thread_pool import thread_pool_of
from tandem.workers.models.cpu.packed_weight import PackedWeight
from tandem.workers.models.cpu.packer import Packer
from tests.workers.models.schemes import SCHEMES, random_weight


def pack(weight, chip=None):
    return PackedWeight(weight, Packer({}, chip or host(), thread_pool_of(2)))


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def in_8_bits(x, group):
    groups = torch.nn.functional.pad(x, (0, -x.shape[1] % group)).unflatten(1, (-1, group))
    scale = groups.abs().amax(2, keepdim=True) / 127 + 1e-30
    return ((groups * (1 / scale)).round() * scale).flatten(1)[:, : x.shape[1]]


@pytest.mark.parametrize("name", SCHEMES)
@settings(max_examples=12)
@given(rows=st.integers(1, 20), columns=st.integers(1, 150), depth=st.integers(1, 600))
def test_a_weight_is_stored_exactly_and_multiplies_each_row_alone_in_8_bits(name, rows, columns, depth):
    weight, x = random_weight(SCHEMES[name], columns, depth), randn(rows, depth) * randn(depth).exp()
    packed, values = pack(weight), weight.dequantize()
    assert torch.equal(packed.look_up(torch.arange(columns)), values)
    product, inputs = packed.multiply(x), in_8_bits(x, weight.scheme.group).double()
    assert ((product - inputs @ values.double().T).abs() <= 2e-6 * values.abs().max() * x.abs().sum(1, True)).all()
    assert torch.equal(product, torch.cat([packed.multiply(row[None]) for row in x]))


@pytest.mark.parametrize("name", ["Q4_K", "Q5_0", "Q6_K", "Q8_0", "MXFP4"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_and_inputs_do_not_overflow(name, sign):
    weight = random_weight(SCHEMES[name], 8, 256, codes=7 if name == "MXFP4" else 2 ** SCHEMES[name].bits - 1)
    values = weight.dequantize()
    product = pack(weight).multiply(torch.full((1, 256), float(sign)))[0]
    assert ((product - sign * values.sum(1)).abs() <= 1e-5 * values.abs().sum(1)).all()


@pytest.mark.parametrize(("name", "lanes"), [("Q4_K", 16), ("Q8_0", 4), ("MXFP4", 4)])
def test_the_bits_are_the_same_without_the_chips_own_instructions(name, lanes):
    weight, x = random_weight(SCHEMES[name], 70, 300), randn(7, 300)
    plain = replace(host(), features="+fma" if host().has("fma") else "", name="generic", lanes=lanes, registers=16)
    assert torch.equal(pack(weight, plain).multiply(x), pack(weight).multiply(x))


def test_a_nan_spoils_only_its_own_row():
    x = randn(2, 100)
    x[1, 70] = torch.nan
    assert pack(random_weight(SCHEMES["Q4_0"], 5, 100)).multiply(x).isnan().tolist() == [[False] * 5, [True] * 5]


def test_columns_stored_in_another_order_meet_their_own_inputs():
    order, x = torch.randperm(300, generator=torch.Generator().manual_seed(0)), randn(5, 300)
    weight = random_weight(SCHEMES["zero points"], 40, 300)
    reordered = replace(weight, input_order=order)
    assert torch.equal(reordered.dequantize()[:, order], weight.dequantize())
    assert torch.equal(pack(reordered).multiply(x), pack(weight).multiply(x[:, order]))


@pytest.mark.parametrize("bits", [4, 6])
def test_rounding_loses_less_than_scaling_by_the_largest_weight(bits):
    weight, zero = (randn(64, 512) * randn(512).mul(0.3).exp() / 50).bfloat16(), 2 ** (bits - 1)
    blocks = weight.float().view(-1, 32)
    scale = (blocks.gather(1, blocks.abs().argmax(1, True)) / -zero).half().float()
    plain = ((blocks / scale).round().clamp(-zero, zero - 1) * scale).view(weight.shape)
    ours = rounded(weight, bits, host(), thread_pool_of(2))
    assert ours.scheme == Scheme(bits, zero)
    assert (ours.dequantize() - weight).square().sum() < 0.95 * (plain - weight).square().sum()


def test_rounding_keeps_zeros_and_a_nan():
    weight = torch.zeros(2, 40)
    weight[1, 35] = torch.nan
    values = rounded(weight, 4, host(), thread_pool_of(1)).dequantize()
    assert not values[0].any() and values[1, 35].isnan()
