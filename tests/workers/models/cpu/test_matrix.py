from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.workers.models.cpu.formats.lines import GROUP
from tandem.workers.models.cpu.jit.chip import Chip, host
from tandem.workers.models.cpu.jit.thread_pool import thread_pool_of
from tandem.workers.models.cpu.packed_weight import PackedWeight
from tandem.workers.models.cpu.packer import INT8, Packer

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SHAPES = {"rows": st.integers(0, 20), "columns": st.integers(1, 150), "depth": st.integers(1, 600)}


def pack(weight, chip=None, int8=False):
    return PackedWeight(weight, Packer({}, chip or host(), thread_pool_of(2), INT8 if int8 else None))


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=25)
@given(**SHAPES)
def test_packing_loses_nothing_at_any_size(dtype, rows, columns, depth):
    weight, x = randn(columns, depth).to(dtype), randn(rows, depth)
    packed = pack(weight)
    assert torch.equal(packed.look_up(torch.arange(columns)), weight.float())
    assert torch.equal(packed.multiply(torch.eye(depth)), weight.float().T)
    torch.testing.assert_close(packed.multiply(x), (x.double() @ weight.double().T).float(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=25)
@given(**SHAPES)
def test_int8_is_within_half_a_step_of_each_weight_and_multiplies_what_it_stores(dtype, rows, columns, depth):
    weight, x = (randn(columns, depth) * randn(depth).exp()).to(dtype), randn(rows, depth)
    packed = pack(weight, int8=True)
    stored = packed.look_up(torch.arange(columns))
    for rounded, exact in zip(stored.split(GROUP, 1), weight.float().split(GROUP, 1), strict=True):
        assert ((rounded - exact).abs() <= 0.505 / 127 * exact.abs().amax(1, keepdim=True)).all()
    assert ((packed.multiply(x) - x @ stored.T).abs() <= 1e-4 * stored.abs().sum(1)).all()


@pytest.mark.parametrize("size", [0.0, 1.0, -1e20])
def test_int8_survives_zeros_and_the_largest_sums(size):
    product = pack(torch.full((3, 512), size), int8=True).multiply(torch.full((2, 512), -3.0))
    torch.testing.assert_close(product, torch.full((2, 3), -3 * 512 * size), atol=0, rtol=5e-3)


def test_int8_does_not_hide_a_nan():
    x = randn(2, 100)
    x[1, 70] = torch.nan
    assert pack(randn(5, 100), int8=True).multiply(x).isnan().tolist() == [[False] * 5, [True] * 5]


def test_every_finite_float16_is_read_exactly_even_on_the_oldest_chips():
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    weight = values[values.isfinite()].view(-1, 64)
    for chip in (host(), Chip.of(host().triple, "generic", "")):
        assert torch.equal(pack(weight, chip).multiply(torch.eye(64)), weight.float().T)


def test_int8_has_the_same_bits_without_the_chips_own_dot_product():
    weight, x = randn(70, 300), randn(7, 300)
    plain = replace(host(), features="+fma" if host().has("fma") else "")
    assert torch.equal(pack(weight, plain, int8=True).multiply(x), pack(weight, int8=True).multiply(x))
