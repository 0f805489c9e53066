"""The whole target in a checkpoint's quantized format."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.plans import Plan
from benchmarks.gpu.reference import Logits
from benchmarks.gpu.results import Result
from benchmarks.gpu.streams import rates


def whole_model(form: str, bench: Bench) -> Iterator[Result]:
    plan, weights = bench.plan, bench.weights(bench.plan.target, form)
    bench.collect()
    logits, model = Logits(plan.target, weights, plan), bench.model(plan.target, weights)
    yield logits.check(form, logits.of(model))
    yield from rates(form, bench.engine(model), plan)


def checks(plan: Plan) -> dict[str, Callable[[Bench], Iterator[Result]]]:
    return {form: partial(whole_model, form) for form in plan.quantized}
