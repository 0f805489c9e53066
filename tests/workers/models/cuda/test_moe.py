import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from tandem.workers.models.cuda.weights import kernels, moe
from tandem.workers.models.cuda.weights.loader import CudaLoader
from tandem.workers.models.ops import ExpertWeights, Routing

pytestmark = pytest.mark.usefixtures("quiet_interpreter")

EXPERTS, HIDDEN, INNER = 3, 20, 18


@pytest.fixture
def weights(monkeypatch):
    """Tiles and steps are made small, so that there are several of each."""
    monkeypatch.setattr(kernels, "TILES", (kernels.Tile(16, 16, 1, 1),))
    monkeypatch.setattr(moe, "STEP", 16)
    torch.manual_seed(0)
    shapes = (EXPERTS, HIDDEN), (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
    return [0.3 * torch.randn(shape) for shape in shapes]


def experts_of(router, gate_up, down, routing, dtype=torch.float32):
    each = [ExpertWeights(*both.chunk(2), own) for both, own in zip(gate_up, down, strict=True)]
    return CudaLoader(None, torch.device("cpu"), dtype).pack_experts(router, each, routing)


def results_alone(gate_up, down, x):
    gates, ups = torch.einsum("rh,eih->rei", x, gate_up).chunk(2, 2)
    return torch.einsum("rei,ehi->reh", torch.nn.functional.silu(gates) * ups, down)


def test_a_row_gets_its_best_experts_and_a_row_of_nans_or_padding_disturbs_no_other(weights):
    (router, gate_up, down), x, slots = weights, torch.randn(27, HIDDEN), torch.arange(27, dtype=torch.int32)
    best = (x @ router.T).softmax(1).topk(2)
    assert best.indices.flatten().bincount().max() > 16 + 2
    shares = torch.zeros(27, EXPERTS).scatter(1, best.indices, best.values)
    expected = torch.einsum("re,reh->rh", shares, results_alone(gate_up, down, x))
    x[3], expected[3], slots[-1], expected[-1] = torch.nan, torch.nan, -1, 0
    torch.testing.assert_close(experts_of(*weights, Routing(2, False)).mix(x, slots), expected, equal_nan=True)


def test_of_experts_with_equal_logits_the_first_are_chosen(weights):
    (router, gate_up, down), x = weights, torch.randn(1, HIDDEN)
    actual = experts_of(0 * router, gate_up, down, Routing(2, True)).mix(x, torch.zeros(1, dtype=torch.int32))
    torch.testing.assert_close(actual, results_alone(gate_up, down, x)[:, :2].mean(1))


def test_a_float32_router_is_not_rounded_to_the_models_type(weights):
    (router, gate_up, down), x = weights, torch.ones(1, HIDDEN)
    router = torch.ones_like(router) + torch.tensor([[0.0], [0.0], [1e-5]])  # equal as float16
    layer = experts_of(router, gate_up, down, Routing(1, True), torch.float16)
    actual = layer.mix(x.half(), torch.zeros(1, dtype=torch.int32))
    torch.testing.assert_close(actual.float(), results_alone(gate_up, down, x)[:, 2], atol=0.02, rtol=0)
