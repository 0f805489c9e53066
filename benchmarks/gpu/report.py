"""The benchmark from start to end. It prints as it goes, so a crash leaves all that came before."""

import time
from typing import Any

import torch
import transformers
import triton

from benchmarks.gpu.checks import Check, Logits, check_engine, check_experts, check_processors, check_sampler
from benchmarks.gpu.plans import Plan
from benchmarks.gpu.reference import HandedOver, generate_seconds, random_model
from benchmarks.gpu.timings import GREEDY, SAMPLED, pass_seconds, sampler_seconds, step_seconds
from tandem.testing.tiny_model import tiny_tokenizer
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.config import NO_DRAFT, EngineConfig
from tandem.workers.engine import SpeculativeEngine
from tandem.workers.frontend.preprocessor import Preprocessor
from tandem.workers.models.architectures.llama import Llama
from tandem.workers.models.cuda.backend import CudaBackend
from tandem.workers.models.cuda.model import CudaModel
from tandem.workers.models.cuda.weights.loader import CudaLoader
from tandem.workers.models.transformers_model import TransformersModel
from tandem.workers.processors.registry import Registry

ACCEPTANCES = (0.6, 0.8)
LEAST_BANDWIDTH, LEAST_GAIN, MOST_VERIFYING = 0.70, 2.0, 1.15


def run(plan: Plan, device: torch.device) -> int:
    start, on_gpu = time.perf_counter(), device.type == "cuda"
    where = torch.cuda.get_device_name(device) if on_gpu else "CPU, in Triton's interpreter: the timings mean nothing"
    say(f"{where}\ntorch {torch.__version__}, Triton {triton.__version__}, transformers {transformers.__version__}")
    say(f"Random weights in {plan.dtype}; prompts of {plan.prompt_tokens} tokens.\n\nChecks")
    target, draft, theirs, checks = _build(plan, device)
    engine = _assemble(plan, target, draft)
    checks.append(show(check_experts(plan, device)))
    checks += map(show, check_sampler(engine, plan))
    checks.append(show(check_processors(engine)))
    checks.append(show(check_engine(engine, plan)))

    say(f"\nGreedy, without speculation, in tokens/s\n{'streams':>8}{'Tandem':>10}{'generate':>10}{'ratio':>8}")
    ours = {}
    for streams in plan.streams:
        ours[streams] = step_seconds(engine, streams, 0, GREEDY, plan)
        rates = streams / ours[streams], streams / theirs[streams]
        say(f"{streams:8}{rates[0]:10.0f}{rates[1]:10.0f}{rates[0] / rates[1]:8.2f}")
    verifying = _costs(engine, draft, plan)
    _speed_ups(engine, plan)

    targets = []
    if on_gpu:
        say("\nTargets, for one stream")
        gpu = torch.cuda.get_device_properties(device)
        targets = speed_targets(gpu, weight_bytes(plan) / ours[1], theirs[1] / ours[1], verifying)
    met, right = (sum(check.passed for check in some) for some in (map(show, targets), checks))
    say(f"\n{right} of {len(checks)} checks passed, in {time.perf_counter() - start:.0f} s")
    return 1 if right < len(checks) else 3 if met < len(targets) else 0


def weight_bytes(plan: Plan) -> int:
    """What one pass of the target reads: all but the embedding table."""
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(plan.target)
    return plan.dtype.itemsize * module.num_parameters(exclude_embeddings=True)


def speed_targets(gpu: Any, bytes_per_second: float, gain: float, verifying: float) -> list[Check]:
    peak = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8  # two transfers a cycle; kHz and bits
    used = bytes_per_second / peak if peak else 0.0
    return [
        Check(f"{LEAST_BANDWIDTH:.0%} of bandwidth", used >= LEAST_BANDWIDTH, f"{used:.0%} of {peak / 1e9:.0f} GB/s"),
        Check(f"{LEAST_GAIN:g}x generate", gain >= LEAST_GAIN, f"{gain:.2f}x"),
        Check(f"5 tokens for {MOST_VERIFYING}x one", verifying <= MOST_VERIFYING, f"{verifying:.2f}x"),
    ]


def say(text: str) -> None:
    print(text, flush=True)


def show(check: Check) -> Check:
    say(f"  {'ok' if check.passed else 'FAILED':8}{check.name}: {check.detail}")
    return check


def _build(plan: Plan, device: torch.device) -> tuple[CudaModel, CudaModel, dict[int, float], list[Check]]:
    """Target and draft, the seconds of a step of `generate` by streams, and the checks of logits."""

    def take_over(module: transformers.PreTrainedModel) -> CudaModel:
        llama = Llama(module.config, CudaLoader(HandedOver(module), device, plan.dtype), plan.max_context)
        return CudaModel(llama, plan.max_context, device, plan.dtype)

    module = random_model(plan.target, plan.dtype, device)
    logits = Logits(module, plan)
    theirs = {streams: generate_seconds(module, streams, plan) for streams in plan.streams}
    target = take_over(module)
    checks = [show(logits.check("target", target))]

    module = random_model(plan.draft, plan.dtype, device)
    logits = Logits(module, plan)
    own_class = TransformersModel(
        "draft", module, CudaBackend(module, CudaLoader(None, device, plan.dtype)), plan.max_context
    )
    checks.append(show(logits.check("draft in transformers' own class", own_class)))
    draft = take_over(module)
    checks.append(show(logits.check("draft", draft)))

    module = random_model(plan.variant, plan.dtype, device)
    logits = Logits(module, plan)
    checks.append(show(logits.check("a Qwen3 with biases and a window", take_over(module))))
    return target, draft, theirs, checks


def _assemble(plan: Plan, target: CudaModel, draft: CudaModel) -> SpeculativeEngine:
    # Without n-grams, so that every proposal costs a pass of the draft.
    config = EngineConfig(model="random", draft=NO_DRAFT, kv_cache_tokens=plan.kv_cache_tokens)
    model_info = ModelInfo("random", tiny_tokenizer(), target.vocab_size, plan.max_context, (0,))
    engine = SpeculativeEngine()
    engine.assemble(config, Preprocessor(model_info, Registry(), plan.max_context), target, draft, seed=0, as_gpu=True)
    return engine


def _costs(engine: SpeculativeEngine, draft: CudaModel, plan: Plan) -> float:
    """Returns what verifying 5 tokens of one stream costs, over one token."""
    names = ["draft", *(f"k={k}" for k in (0, *plan.ks)), "greedy", "top-p"]
    say("\nCosts in ms: a draft step, the target's pass over k proposals, and the sampler for one token of each stream")
    say(f"{'streams':>8}" + "".join(f"{name:>9}" for name in names))
    passes = {}
    for streams in plan.streams:
        passes[streams] = {k: pass_seconds(engine.target, streams, k + 1, plan) for k in (0, *plan.ks)}
        sampling = [sampler_seconds(engine, streams, fields, plan) for fields in (GREEDY, SAMPLED)]
        costs = [pass_seconds(draft, streams, 1, plan), *passes[streams].values(), *sampling]
        say(f"{streams:8}" + "".join(f"{1e3 * cost:9.2f}" for cost in costs))
    return passes[1][4] / passes[1][0]


def _speed_ups(engine: SpeculativeEngine, plan: Plan) -> None:
    say("\nSpeed-up at an ASSUMED acceptance, worked out from whole steps at temperature 0.7 and top-p 0.9.")
    say("Random weights have no real acceptance, so these are not measured speed-ups.")
    say(f"{'streams':>8}{'k':>4}{'step ms':>10}" + "".join(f"{f'at {each}':>9}" for each in ACCEPTANCES))
    for streams in plan.streams:
        steps = {k: step_seconds(engine, streams, k, SAMPLED, plan) for k in (0, *plan.ks)}
        for k, seconds in steps.items():
            gains = (sum(chance**depth for depth in range(k + 1)) * steps[0] / seconds for chance in ACCEPTANCES)
            say(f"{streams:8}{k:4}{1e3 * seconds:10.2f}" + "".join(f"{gain:9.2f}" for gain in gains))
