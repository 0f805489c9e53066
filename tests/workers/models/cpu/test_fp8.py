import hashlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.workers.checkpoint.quantized import Blocks, Float8
from tandem.workers.models.cpu.formats import fp8
from tandem.workers.models.cpu.jit.chip import host
from tests.workers.models.cpu.test_low_bit import pack, randn

FINITE = np.array([code for code in range(256) if code & 0x7F != 0x7F], np.uint8)


def random_weight(block, outputs, inputs):
    """The same on every machine."""
    random = np.random.RandomState(0)
    codes = torch.from_numpy(random.choice(FINITE, (outputs, inputs)))
    scales = torch.from_numpy(random.randint(1, 2**24, (outputs, -(-inputs // block))) * 2.0**-34).float()
    return Float8(block, (outputs, inputs), lambda rows: Blocks(codes[rows], scales[rows]))


def plain(lanes):
    return replace(host(), features="+fma" if host().has("fma") else "", name="generic", lanes=lanes, registers=16)


@pytest.mark.parametrize("block", [32, 128, 256])
@settings(max_examples=15)
@given(rows=st.integers(1, 20), columns=st.integers(1, 150), depth=st.integers(1, 700))
def test_a_weight_is_stored_exactly_and_multiplies_each_row_alone(block, rows, columns, depth):
    weight, x = random_weight(block, columns, depth), randn(rows, depth)
    packed, values = pack(weight), weight.dequantize()
    assert torch.equal(packed.look_up(torch.arange(columns)), values)
    product = packed.multiply(x)
    assert ((product - x.double() @ values.double().T).abs() <= 2e-6 * (x.abs() @ values.abs().T)).all()
    assert torch.equal(product, torch.cat([packed.multiply(row[None]) for row in x]))


@pytest.mark.parametrize("chip", [host(), plain(4)], ids=["host", "plain"])
def test_every_code_is_widened_exactly(chip):
    codes = torch.from_numpy(FINITE)[:, None]
    weight = Float8(128, codes.shape, lambda rows: Blocks(codes[rows], torch.ones(codes.shape)[rows]))
    assert torch.equal(pack(weight, chip).multiply(torch.ones(1, 1)).T, codes.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("chip", [host(), plain(4), replace(host(), lanes=16, registers=32)], ids=["host", "4", "16"])
def test_the_bits_are_the_same_on_every_chip(chip):
    x = torch.from_numpy(np.random.RandomState(1).randint(-(2**23), 2**23, (7, 600)) * 2.0**-23).float()
    product = pack(random_weight(128, 70, 600), chip).multiply(x)
    assert hashlib.sha256(product.numpy().tobytes()).hexdigest()[:16] == "9afee99a5a69111c"


def test_a_weight_is_packed_a_few_rows_at_a_time_into_about_a_byte_each(monkeypatch):
    monkeypatch.setattr(fp8, "PACK_WEIGHTS", 64 * 1024)
    whole, read = random_weight(128, 512, 1024), []
    packed = pack(replace(whole, read=lambda rows: read.append(rows.stop - rows.start) or whole.read(rows)))
    assert read == [64] * 8
    assert whole.nbytes <= packed.matrix.nbytes < 1.05 * 512 * 1024
    assert torch.equal(packed.look_up(torch.arange(512)), whole.dequantize())
