"""The interpreter shows that the order of every sum is fixed. A card's own bits are tested when it starts."""

from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError
from tandem.workers.models.base import Batch, Part, Span
from tandem.workers.models.cuda import equal_bits, graphs, kv_cache
from tandem.workers.models.cuda.attention import attend
from tandem.workers.models.cuda.layout import PaddedShape, Partition
from tandem.workers.models.cuda.weights import kernels
from tandem.workers.models.cuda.weights.linear import PackedLinear
from tandem.workers.models.load import load_model
from tandem.workers.models.ops import AttentionLayer
from tests.workers.models.cuda.models import load, save_random

pytestmark = pytest.mark.usefixtures("quiet_interpreter")

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 16, "vocab_size": 20}


@pytest.fixture(autouse=True)
def small_trial(monkeypatch):
    def in_order(self, a, b, total, *_):
        """As a tensor core does, whatever the tile. numpy's own product picks its order by the shape."""
        products = a.data.T[:, :, None].astype(np.float32) * b.data[:, None].astype(np.float32)
        return TensorHandle(np.add.reduce(np.concatenate([total.data[None], products])), total.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", in_order)
    monkeypatch.setattr(graphs, "SIZES", (1, 2))
    monkeypatch.setattr(equal_bits, "TOKENS", 4)
    monkeypatch.setattr(equal_bits, "CHUNKS", (1,))
    monkeypatch.setattr(kernels, "TILES", (kernels.Tile(2, 64, 4, 1), kernels.Tile(16, 128, 8, 1)))
    monkeypatch.setattr(kernels, "FEWEST_SPLIT_STEPS", 1)


@pytest.mark.parametrize("window", [None, 90])
def test_a_rows_attention_is_the_same_alone_in_a_chunk_and_beside_a_longer_context(window):
    torch.manual_seed(0)
    layer, (keys, values) = AttentionLayer(4, 1, 16, 0.4, window), torch.randn(2, 1024, 1, 16)
    queries = torch.randn(1024, 64)

    def attended(partition, *pieces):
        batch = Batch.pack([Span([0] * new, past, range(64), 0) for past, new in pieces])
        padded = PaddedShape.of(batch, partition)
        layout = padded.view(torch.from_numpy(padded.fill(batch)))
        out = attend(queries[batch.positions.tolist()], keys, values, layout, layer, partition)
        return out[batch.positions.tolist().index(319)]

    def is_invariant(partition):
        alone, *others = (attended(partition, *each) for each in ([(319, 1)], [(317, 6)], [(1000, 1), (319, 2)]))
        return all(torch.equal(alone, other) for other in others)

    assert is_invariant(Partition(fixed_parts=3, tile=4, run=64))
    assert not is_invariant(Partition(2, run=64))


@pytest.mark.parametrize(
    ("kind", "shape", "settings"),
    [
        ("llama", {"intermediate_size": 130}, {"quantize": "int4"}),
        (
            "mixtral",
            {"num_local_experts": 2, "intermediate_size": 8, "num_hidden_layers": 2},
            {"part": Part(range(1, 2))},
        ),
    ],
)
def test_a_deterministic_model_passes_its_own_test(kind, shape, settings, tmp_path):
    save_random(tmp_path, kind, **SMALL | shape)
    model = load(tmp_path, deterministic=True, **settings)
    assert model.kv_cache.blocks == 0 and model.kv_cache.partition.fixed_parts == kv_cache.FIXED_PARTS


def test_a_device_whose_sums_follow_the_batch_is_refused(tmp_path, monkeypatch):
    save_random(tmp_path, "llama", **SMALL, intermediate_size=130)
    multiply = PackedLinear.multiply
    monkeypatch.setattr(
        PackedLinear, "multiply", lambda self, *args: multiply(replace(self, deterministic=False), *args)
    )
    with pytest.raises(StartupError, match=r"deterministic is not possible on this device: .* by up to \d.*between"):
        load(tmp_path, deterministic=True)


def test_a_model_that_runs_through_transformers_is_refused_by_name(tmp_path):
    save_random(tmp_path, "gpt2", num_key_value_heads=2)
    with pytest.raises(StartupError, match=r"deterministic is not possible for model .*gpt2.*transformers"):
        load_model(str(tmp_path), EngineConfig(device="cuda", deterministic=True))
