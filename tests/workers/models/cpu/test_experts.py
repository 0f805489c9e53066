"""The mixture of experts alone, against the same experts as plain linear layers."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.workers.models.architectures.moe import SparseMoE
from tandem.workers.models.cpu.formats.base import BAND_ROWS, pad_rows
from tandem.workers.models.cpu.jit.chip import host
from tandem.workers.models.cpu.jit.program import Program
from tandem.workers.models.cpu.jit.thread_pool import thread_pool_of
from tandem.workers.models.cpu.kernels import rowwise
from tandem.workers.models.cpu.packed_weight import PackedWeight
from tandem.workers.models.cpu.packer import INT4, INT8, Packer
from tandem.workers.models.ops import ExpertWeights, Routing
from tests.workers.models.schemes import SCHEMES, random_weight
from tests.workers.models.zoo import same_bits

EXPERTS, HIDDEN, INNER = 5, 270, 70
SHAPES = ((INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER))


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def floats(shape, seed):
    return (0.1 * randn(*shape, seed=seed)).bfloat16()


def four_bits(shape, seed):
    return random_weight(SCHEMES["Q4_0"], *shape, seed=seed)


def reordered(shape, seed):
    return replace(four_bits(shape, seed), input_order=randn(shape[1], seed=seed).argsort())


def mixed(shape, seed):
    """The formats differ between experts, and between one expert's gate and up."""
    return (floats, four_bits, four_bits, reordered)[seed % 4](shape, seed)


def experts_of(make):
    return [
        ExpertWeights(*(make(shape, 3 * expert + part) for part, shape in enumerate(SHAPES)))
        for expert in range(EXPERTS)
    ]


ROUTER = floats((EXPERTS, HIDDEN), 99)
FORMATS = {
    "floats": (floats, None),
    "int8": (floats, INT8),
    "int4": (floats, INT4),
    "act-order": (reordered, None),
    "mixed": (mixed, None),
}


def packer(precision=None, threads=1, tensors=None, **chip):
    return Packer(tensors, replace(host(), **chip), thread_pool_of(threads), precision)


def mix(packer, experts, x):
    """Every buffer starts as NaN, so that a read of what was not written shows."""
    program, source = Program(packer.chip, packer.threads), pad_rows(x, experts.width).numpy()

    def write(inputs, buffer):
        program.add(rowwise.copy, inputs, units="rows", source=source, width=experts.width, x=buffer, rows="rows")

    experts.add_mixture(program, write, rows="rows", out="out")
    buffers = {name: torch.full((len(x) * size // 4 + 1,), torch.nan) for name, size in experts.row_bytes.items()}
    buffers["out"] = torch.zeros(source.shape)
    program.run({name: each.data_ptr() for name, each in buffers.items()} | {"rows": len(x)}, work=2**40)
    assert all(each[-1].isnan() for name, each in buffers.items() if name != "out"), "a buffer is too small"
    return buffers["out"][:, :HIDDEN]


def results_alone(packer, weights, x):
    """[rows, experts, hidden]."""
    results = []
    for gate, up, down in ([PackedWeight(part, packer) for part in expert] for expert in weights):
        results.append(down.multiply(torch.nn.functional.silu(gate.multiply(x)) * up.multiply(x)))
    return torch.stack(results, 1)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("routing", [Routing(2, True), Routing(3, False)])
def test_a_row_gets_the_weighted_sum_of_its_best_experts_by_an_unrounded_router(name, routing):
    (make, precision), x = FORMATS[name], randn(40, HIDDEN)
    own, weights = packer(precision), experts_of(make)
    best = (x @ ROUTER.float().T).softmax(1).topk(routing.top_k)
    shares = best.values / best.values.sum(1, True) if routing.renormalize else best.values
    expected = torch.einsum(
        "re,reh->rh", torch.zeros(40, EXPERTS).scatter(1, best.indices, shares), results_alone(own, weights, x)
    )
    errors = (mix(own, own.pack_experts(ROUTER, weights, routing), x) - expected).abs().amax(1) / expected.abs().max()
    # torch's silu differs in the last bit, which now and then rounds an input of 8 bits the other way.
    assert errors.quantile(0.9) < 2e-5 and errors.max() < 2e-3


@pytest.mark.parametrize("name", FORMATS)
def test_a_rows_bits_depend_on_no_other_row_nor_on_the_threads(name):
    (make, precision), x = FORMATS[name], randn(BAND_ROWS + 9, HIDDEN)
    packers = [packer(precision, threads) for threads in (1, 3)]
    # Each expert has more rows than a band.
    layers = [(own, own.pack_experts(ROUTER, experts_of(make), Routing(4, True))) for own in packers]
    x = torch.cat([x, -x])
    expected = mix(*layers[0], x)

    @settings(max_examples=20)
    @given(st.sampled_from(layers), st.lists(st.integers(0, len(x) - 1), max_size=20))
    def check(layer, rows):
        assert same_bits(mix(*layer, x[rows]).contiguous(), expected[rows])

    check()


@pytest.mark.parametrize(("name", "lanes"), [("floats", 16), ("int8", 4)])
def test_the_bits_do_not_depend_on_the_width_of_a_vector(name, lanes):
    (make, precision), x = FORMATS[name], randn(19, HIDDEN)
    packers = packer(precision), packer(precision, lanes=8 if lanes == host().lanes else lanes, registers=32)
    results = [mix(own, own.pack_experts(ROUTER, experts_of(make), Routing(2, False)), x) for own in packers]
    assert torch.equal(*results)


def test_of_experts_with_equal_logits_the_first_are_chosen():
    own, weights, x = packer(), experts_of(floats), randn(3, HIDDEN).abs()
    router = torch.tensor([-2, -1, -3, -1, -1]).bfloat16()[:, None].expand(-1, HIDDEN)
    expected = results_alone(own, weights, x)[:, [1, 3]].mean(1)
    torch.testing.assert_close(mix(own, own.pack_experts(router, weights, Routing(2, True)), x), expected)


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(value):
    own, x = packer(), randn(3, HIDDEN)
    experts = own.pack_experts(ROUTER, experts_of(floats), Routing(EXPERTS, True))
    expected, x[1, 7] = mix(own, experts, x), value
    actual = mix(own, experts, x)
    assert actual[1].isnan().all() and torch.equal(actual[[0, 2]], expected[[0, 2]])


def test_a_pass_reads_only_the_experts_that_its_rows_chose():
    own, x = packer(), randn(30, HIDDEN)
    experts = own.pack_experts(ROUTER, experts_of(floats), Routing(2, True))
    chosen, read = (x @ ROUTER.float().T).topk(2).indices, {}
    for rows in (0, 1, 2, 3, 30):
        mix(own, experts, x[:rows])
        read[len(chosen[:rows].unique())] = experts.bytes_read
    size = (read[2] - read[0]) // 2
    assert size >= 3 * 2 * HIDDEN * INNER and read[2] == experts.nbytes and EXPERTS in read
    assert read == {count: read[0] + count * size for count in read}


def test_a_quantized_stack_is_cut_into_experts_without_a_loss():
    class Tensors(dict):
        def read_weight(self, key, *shape):
            return self[key]

    gate_up, down = reordered((EXPERTS * 2 * INNER, HIDDEN), 1), four_bits((EXPERTS * HIDDEN, INNER), 2)
    stored = {"a.mlp.gate.weight": ROUTER, "a.mlp.experts.gate_up_proj": gate_up, "a.mlp.experts.down_proj": down}
    config = SimpleNamespace(num_local_experts=EXPERTS, num_experts_per_tok=EXPERTS, hidden_size=HIDDEN)
    own, x = packer(tensors=Tensors(stored)), randn(9, HIDDEN)
    experts = SparseMoE(config, own, "a", INNER).experts
    gates, ups = PackedWeight(gate_up, own).multiply(x).view(-1, EXPERTS, 2, INNER).unbind(2)
    inputs, whole = (torch.nn.functional.silu(gates) * ups).unbind(1), PackedWeight(down, own)
    results = torch.stack([whole.multiply(each).view(-1, EXPERTS, HIDDEN)[:, at] for at, each in enumerate(inputs)], 1)
    expected = torch.einsum("re,reh->rh", (x @ ROUTER.float().T).softmax(1), results)
    assert ((mix(own, experts, x) - expected).abs().amax(1) / expected.abs().max()).median() < 2e-5
    assert experts.nbytes < own.pack_experts(ROUTER, experts_of(floats), Routing(EXPERTS, True)).nbytes / 2
