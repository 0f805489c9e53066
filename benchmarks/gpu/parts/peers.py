"""Greedy decoding beside transformers' `generate` and vLLM, all timed in one way and with the GPU to themselves."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.gpu import peer
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.reference import module_with
from benchmarks.gpu.results import Result, at_least, figure, plural, skipped
from benchmarks.gpu.streams import GREEDY, succeed

LEAST_GAIN = 2.0  # over `generate`
# vLLM then sends no usage statistics, and its processes meet on loopback.
VLLM_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}

Rates = list[float]  # tokens a second, for each of the plan's numbers of streams


def workload(bench: Bench) -> peer.Workload:
    plan = bench.plan
    return peer.Workload(plan.streams, plan.target.vocab_size, plan.prompt_tokens, 2 * plan.steps, min(3, plan.rounds))


def our_rates(bench: Bench) -> Rates:
    engine = bench.engine(bench.model(bench.plan.target))

    def generate(prompts: list[list[int]], tokens: int) -> int:
        fields = GREEDY | {"max_tokens": tokens, "ignore_eos": True, "draft_tokens": 0}
        return sum(len(each.tokens) for each in succeed(engine, [fields | {"prompt_token_ids": p} for p in prompts]))

    return peer.rates(generate, workload(bench))


def transformers(bench: Bench) -> Iterator[Result]:
    ours = bench.shared(our_rates)
    bench.collect()
    module = module_with(bench.plan.target, bench.weights(bench.plan.target))

    def generate(prompts: list[list[int]], tokens: int) -> int:
        ids = torch.tensor(prompts, device=bench.device)
        options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return module.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu().numel() - ids.numel()

    theirs = peer.rates(generate, workload(bench))
    yield from _compare(
        bench, "generate", ours, theirs, lambda name, gain, *rest: at_least(name, gain, LEAST_GAIN, *rest)
    )


def vllm(bench: Bench) -> Iterator[Result]:
    """It makes its own random weights from the target's config."""
    if not (bench.vllm_python or (bench.on_gpu and find_spec("vllm"))):
        yield skipped("against vLLM", "it is not installed here, or this is a toy run; see --vllm-python")
        return
    ours, folder = bench.shared(our_rates), Path(tempfile.mkdtemp())
    bench.collect()
    settings = bench.plan.target.to_dict() | {"architectures": ["LlamaForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(settings))
    dtype, output = str(bench.plan.dtype).removeprefix("torch."), folder / "rates"
    command = [bench.vllm_python or sys.executable, peer.__file__, folder, dtype, json.dumps(workload(bench))]
    subprocess.run([*command, output], env=os.environ | VLLM_ENVIRONMENT, stdout=sys.stderr, check=True)
    found = json.loads(output.read_text())
    yield from _compare(bench, f"vLLM {found['version']}", ours, found["rates"], figure)


def _compare(bench: Bench, name: str, ours: Rates, theirs: Rates, result: Callable[..., Result]) -> Iterator[Result]:
    for count, own, other in zip(bench.plan.streams, ours, theirs, strict=True):
        detail = f"{own:.0f} against {other:.0f} tokens/s"
        yield result(f"against {name}, {plural(count, 'stream')}", own / other, "times as fast", detail)


CHECKS = (transformers, vllm)
