"""Logits against transformers' in float32, for both paths and both 16-bit types."""

from collections.abc import Iterator

import torch

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.parts.sampler import check_speculation
from benchmarks.gpu.reference import Logits, module_with
from benchmarks.gpu.results import Result, check
from benchmarks.gpu.streams import rates
from benchmarks.gpu.weights import RandomWeights
from tandem.workers.models.cuda.backend import CudaBackend
from tandem.workers.models.cuda.weights.loader import CudaLoader
from tandem.workers.models.transformers_model import TransformersModel


def target(bench: Bench) -> Iterator[Result]:
    config = bench.plan.target
    logits = Logits(config, bench.weights(config), bench.plan)
    ours = logits.of(bench.model(config))
    yield logits.check("the target", ours)
    rounded = (ours == ours.to(bench.plan.dtype)).float().mean().item()
    yield check("logits keep float32's precision", rounded < 0.1, f"{rounded:.2%} of them fit in 16 bits")


def draft(bench: Bench) -> Iterator[Result]:
    plan, weights = bench.plan, bench.weights(bench.plan.draft)
    logits = Logits(plan.draft, weights, plan)
    yield logits.check("the draft", logits.of(bench.model(plan.draft)))
    module = module_with(plan.draft, weights)
    backend = CudaBackend(module, CudaLoader(weights, bench.device, plan.dtype))
    own_class = TransformersModel("draft", module, backend, plan.max_context)
    yield logits.check("the draft through its class in transformers", logits.of(own_class))


def variant(bench: Bench) -> Iterator[Result]:
    config, weights = bench.plan.variant, bench.weights(bench.plan.variant)
    weights.shapes["lm_head.bias"] = (config.vocab_size,)
    logits = Logits(config, weights, bench.plan)
    yield logits.check("a Qwen3 with a window, and biases in its head too", logits.of(bench.model(config, weights)))


def float16(bench: Bench) -> Iterator[Result]:
    plan = bench.plan
    weights, small = (RandomWeights.of(each, torch.float16, bench.device) for each in (plan.target, plan.draft))
    bench.collect()
    logits, model = Logits(plan.target, weights, plan), bench.model(plan.target, weights)
    yield logits.check("the target in float16", logits.of(model))
    engine = bench.engine(model, bench.model(plan.draft, small))
    yield check_speculation("speculation in float16", engine, plan)
    yield from rates("float16", engine, plan)


CHECKS = (target, draft, variant, float16)
