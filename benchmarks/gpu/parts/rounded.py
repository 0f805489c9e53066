"""The whole target, rounded by `--quantize` as it loads."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.plans import Plan
from benchmarks.gpu.reference import Logits
from benchmarks.gpu.results import Result
from benchmarks.gpu.streams import rates
from benchmarks.gpu.weights import RandomWeights
from tandem.workers.models.cuda.weights.rounding import PRECISIONS, rounded


class RoundedWeights:
    """The values that `--quantize` leaves of these weights."""

    def __init__(self, weights: RandomWeights, quantize: str) -> None:
        self._weights, self._precision = weights, PRECISIONS[quantize]
        self.dtype, self.device = weights.dtype, weights.device

    def __contains__(self, key: str) -> bool:
        return key in self._weights

    def read(self, key: str, *shape: int) -> Tensor:
        values = self._weights.read(key, *shape)
        bits = self._precision.layers if ".layers." in key else self._precision.tables
        return rounded(values, bits, self.device).dequantize() if len(shape) == 2 else values


def whole_model(quantize: str, bench: Bench) -> Iterator[Result]:
    plan = bench.plan
    bench.collect()
    logits = Logits(plan.target, RoundedWeights(bench.weights(plan.target), quantize), plan)
    model = bench.model(plan.target, quantize=quantize)
    yield logits.check(quantize, logits.of(model))
    yield from rates(quantize, bench.engine(model), plan)


def checks(plan: Plan) -> dict[str, Callable[[Bench], Iterator[Result]]]:
    return {quantize: partial(whole_model, quantize) for quantize in plan.rounded}
