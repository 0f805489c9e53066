import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from tandem.workers.models.cuda import moe
from tandem.workers.models.ops import Routing

pytestmark = pytest.mark.usefixtures("quiet_interpreter")

EXPERTS, HIDDEN, INNER = 3, 20, 18


@pytest.fixture
def weights(monkeypatch):
    """Tiles and steps are made small, so that there are several of each."""
    monkeypatch.setattr(moe, "TILE", 16)
    monkeypatch.setattr(moe, "STEP", 16)
    torch.manual_seed(0)
    shapes = (EXPERTS, HIDDEN), (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
    return [0.3 * torch.randn(shape) for shape in shapes]


def results_alone(gate_up, down, x):
    gates, ups = torch.einsum("rh,eih->rei", x, gate_up).chunk(2, 2)
    return torch.einsum("rei,ehi->reh", torch.nn.functional.silu(gates) * ups, down)


def test_a_row_gets_its_best_experts_and_a_row_of_nans_or_padding_disturbs_no_other(weights):
    (router, gate_up, down), x, slots = weights, torch.randn(27, HIDDEN), torch.arange(27, dtype=torch.int32)
    best = (x @ router.T).softmax(1).topk(2)
    assert best.indices.flatten().bincount().max() > moe.TILE + 2
    shares = torch.zeros(27, EXPERTS).scatter(1, best.indices, best.values)
    expected = torch.einsum("re,reh->rh", shares, results_alone(gate_up, down, x))
    x[3], expected[3], slots[-1], expected[-1] = torch.nan, torch.nan, -1, 0
    torch.testing.assert_close(moe.DenseExperts(*weights, Routing(2, False)).mix(x, slots), expected, equal_nan=True)


def test_of_experts_with_equal_logits_the_first_are_chosen(weights):
    (router, gate_up, down), x = weights, torch.randn(1, HIDDEN)
    actual = moe.DenseExperts(0 * router, gate_up, down, Routing(2, True)).mix(x, torch.zeros(1, dtype=torch.int32))
    torch.testing.assert_close(actual, results_alone(gate_up, down, x)[:, :2].mean(1))
