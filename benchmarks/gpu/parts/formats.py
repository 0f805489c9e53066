"""Each quantized format's product, for a weight of the target's MLP, against the values that the format defines."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.gpu import probes
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.plans import Plan
from benchmarks.gpu.reference import row_errors
from benchmarks.gpu.results import Result, check, figure
from benchmarks.gpu.weights import RandomWeights, schemes
from tandem.workers.models.cuda.weights.loader import CudaLoader

KEY = "gate_up_proj.weight"
LAYERS = 4  # copies that are multiplied in turn, since one would stay in the card's cache


def products(form: str, bench: Bench) -> Iterator[Result]:
    plan, device = bench.plan, bench.device
    shape = 2 * plan.target.intermediate_size, plan.target.hidden_size
    weights = RandomWeights({KEY: shape}, plan.target.initializer_range, plan.dtype, device, form)
    weight, values = weights.read_weight(KEY, *shape), weights.read(KEY, *shape)
    layers = [CudaLoader(weights, device, plan.dtype).pack([weight], [None]) for _ in range(LAYERS)]
    inputs = [torch.randn(rows, shape[1], device=device).to(plan.dtype) for rows in plan.product_rows]
    error = torch.cat([row_errors(layers[0].multiply(x), x.float() @ values.T) for x in inputs]).max().item()
    most = torch.finfo(plan.dtype).eps  # the weights and the results are each rounded once
    yield check(f"{form}, products", error <= most, f"the worst row is off by {error:.1e}, and may be by {most:.1e}")
    seconds = probes.device_seconds(lambda: [layer.multiply(inputs[0]) for layer in layers], plan.steps, device)
    yield figure(f"{form}, one row", 100 * LAYERS * weight.nbytes / seconds / bench.bandwidth, "% of bandwidth")


def registers(bench: Bench) -> Iterator[Result]:
    yield probes.spills("in all formats", bench.device)


def checks(plan: Plan) -> dict[str, Callable[[Bench], Iterator[Result]]]:
    return {form: partial(products, form) for form in plan.formats or ["FP8", *schemes()]} | {"registers": registers}
