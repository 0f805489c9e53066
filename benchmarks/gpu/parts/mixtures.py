"""Mixtures of experts: fused, fused and quantized, and through a class in transformers."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn.functional import silu
from transformers import PreTrainedConfig

from benchmarks.gpu import probes
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.plans import Plan
from benchmarks.gpu.reference import Logits, row_errors
from benchmarks.gpu.results import Result, check, figure
from benchmarks.gpu.streams import GREEDY, Streams, rates
from tandem.workers.models.architectures.moe import SparseMoE
from tandem.workers.models.cuda.weights.loader import CudaLoader

LAYER = "model.layers.0"
QUANTILE = 0.25  # of a whole model's rows, some of which rounding sends to other experts, in transformers too
NEAR_TIE = 1e-3  # of two of a router's logits, which another order of additions may swap


def one_layer(form: str | None, bench: Bench) -> Iterator[Result]:
    """Every row, against the definition in float32."""
    plan, config, weights = bench.plan, bench.plan.mixture, bench.weights(bench.plan.mixture, form)
    layer = SparseMoE(config, CudaLoader(weights, bench.device, plan.dtype), LAYER, config.moe_intermediate_size)
    keys = (f"{LAYER}.mlp.{name}" for name in ("gate.weight", "experts.gate_up_proj", "experts.down_proj"))
    router, gate_up, down = (weights.read(key, *weights.shapes[key]).float() for key in keys)
    errors, top_k = [], config.num_experts_per_tok
    torch.manual_seed(0)
    for rows in (*plan.product_rows, sum(plan.chunks[0])):
        x = torch.randn(rows, config.hidden_size, device=bench.device).to(plan.dtype)
        ours = layer.experts.mix(x, torch.zeros(rows, dtype=torch.int32, device=bench.device))
        best, chosen = (x.float() @ router.T).topk(top_k + 1)
        shares = torch.zeros(rows, len(router), device=x.device).scatter(1, chosen[:, :-1], best[:, :-1].softmax(1))
        exact = torch.zeros_like(x, dtype=torch.float32)
        for share, both, own in zip(shares.T, gate_up, down, strict=True):
            gate, up = (x.float() @ both.T).chunk(2, 1)
            exact += share[:, None] * (silu(gate) * up) @ own.T
        errors.append(row_errors(ours, exact)[best[:, -2] - best[:, -1] > NEAR_TIE])
    error, most = torch.cat(errors).max().item(), 4 * torch.finfo(plan.dtype).eps
    detail = f"the worst row is off by {error:.1e}, and may be by {most:.1e}"
    yield check(f"a layer of experts in {form or 'floats'}", error <= most, detail)


def whole_model(name: str, config: PreTrainedConfig, form: str | None, bench: Bench) -> Iterator[Result]:
    plan, weights = bench.plan, bench.weights(config, form)
    bench.collect()
    bandwidth, logits, model = bench.bandwidth, Logits(config, weights, plan), bench.model(config, weights)
    yield logits.check(name, logits.of(model), QUANTILE)
    size, engine = weights.bytes_of_a_pass(model.expert_share), bench.engine(model)
    with Streams(engine, plan, 1, GREEDY) as stream:
        share = 100 * size / stream.step_seconds() / bandwidth
        yield figure(f"{name}, one stream reads its experts", share, "% of bandwidth")
        yield from stream.waits(name)
    yield from rates(name, engine, plan)


def registers(bench: Bench) -> Iterator[Result]:
    yield probes.spills("in mixtures", bench.device)


def checks(plan: Plan) -> dict[str, Callable[[Bench], Iterator[Result]]]:
    models = {
        "Qwen3-MoE": (plan.mixture, None),
        "Qwen3-MoE in AWQ": (plan.mixture, "AWQ"),
        "gpt-oss through transformers": (plan.unfused_mixture, None),
    }
    layers = {f"a layer in {form or 'floats'}": partial(one_layer, form) for form in (None, "MXFP4")}
    return (
        layers | {name: partial(whole_model, name, *each) for name, each in models.items()} | {"registers": registers}
    )
