import json
import os
import subprocess
import sys
import tempfile

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from benchmarks.gpu import peer, probes, weights
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.parts import PARTS, loading, logits
from benchmarks.gpu.parts.sampler import MOST_SIGMAS, chi_square_sigmas
from benchmarks.gpu.plans import REAL, TOY
from benchmarks.gpu.results import Status
from benchmarks.gpu.weights import RandomWeights, schemes
from benchmarks.support.fake_gpu import GPU, FakeGpu
from tandem.workers.models.architectures.llama import Llama
from tandem.workers.models.cuda import graphs
from tandem.workers.transfer import Download

CPU = torch.device("cpu")
ABSENT = ("ray", "grpc", "numba", "llvmlite", "fastapi", "uvicorn", "pydantic_settings", "scipy", "accelerate")
WITHOUT_THEM = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT}))
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""
# It has only what the benchmark calls.
STAND_IN_FOR_VLLM = """
import json, os, time
from types import SimpleNamespace as SamplingParams

__version__ = "0.0"

class LLM:
    def __init__(self, model, **options):
        assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
        assert json.load(open(f"{model}/config.json"))["architectures"] == ["LlamaForCausalLM"]

    def generate(self, prompts, sampling, use_tqdm):
        time.sleep(0.01 * sampling.max_tokens)
        return [SamplingParams(outputs=[SamplingParams(token_ids=[0] * sampling.max_tokens)]) for _ in prompts]
"""
AIMS = {
    "one stream reads the weights": "at least 75",
    "the device is busy, 2 streams, 1 draft token": "at least 90",
    "a frequency penalty, 2 streams": "at most 1",
    "equal bits, 2 streams": "at most 25",
}


def test_the_toy_benchmark_passes_without_the_servers_or_the_cpu_paths_packages(request, tmp_path):
    (tmp_path / "vllm.py").write_text(STAND_IN_FOR_VLLM)
    options = ["--toy", "--json", tmp_path / "gpu.json", "--vllm-python", sys.executable]
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_THEM, *options],
        cwd=request.config.rootpath,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    parts = json.loads((tmp_path / "gpu.json").read_text())["parts"]
    results = {result["name"]: result for part in parts.values() for result in part["results"]}
    assert list(parts) == list(PARTS)
    assert {name: (results[name]["aim"], results[name]["status"]) for name in AIMS} == {
        name: (aim, "measured") for name, aim in AIMS.items()
    }
    assert "against vLLM 0.0, 2 streams" in results
    assert all("spill" in name for name, result in results.items() if result["status"] == "skipped")


@pytest.mark.usefixtures("quiet_interpreter")
def test_the_check_of_logits_fails_a_model_that_ignores_its_window(monkeypatch):
    monkeypatch.setattr(Llama, "window", lambda *_: None)
    assert [result.status for result in logits.variant(Bench(TOY, CPU))] == [Status.FAILED]


def test_the_check_of_a_distribution_passes_a_right_sampler_and_fails_a_slightly_warm_one():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, dtype=torch.float64, generator=generator)
    right, warm = ((logits / heat).softmax(0).multinomial(REAL.draws, True, generator=generator) for heat in (1, 1.1))
    assert chi_square_sigmas(right, logits.softmax(0)) < MOST_SIGMAS < chi_square_sigmas(warm, logits.softmax(0))


def test_a_pass_reads_the_published_sizes():
    def gigabytes(config, expert_share=1.0):
        return RandomWeights.of(config, REAL.dtype, CPU).bytes_of_a_pass(expert_share) / 1e9

    assert gigabytes(REAL.target) == pytest.approx(2 * (8.030 - 0.525), abs=0.01)  # without the embedding
    assert gigabytes(REAL.draft) == pytest.approx(2 * 1.236, abs=0.01)  # whose embedding is its head
    active, table = 3.353, 0.311  # of Qwen3-30B-A3B, which has four times the layers
    assert gigabytes(REAL.mixture, 8 / 128) == pytest.approx(2 * ((active - 2 * table) / 4 + table), abs=0.01)


@pytest.mark.parametrize("form", ["FP8", *schemes()])
def test_random_quantized_weights_have_the_size_of_the_others_and_are_the_same_each_time(form):
    key, shape = "up_proj.weight", (64, 512)
    first, second = (RandomWeights({key: shape}, 0.02, torch.float16, CPU, form).read(key, *shape) for _ in range(2))
    assert torch.equal(first, second)
    assert abs(first.mean()) < 0.002 and 0.015 < first.std() < 0.03


def test_kernels_that_overlap_count_once_as_busy_time():
    assert probes.covered([(10, 12), (0, 4), (1, 2), (3, 6)]) == 8


def test_only_a_download_that_has_not_arrived_counts_as_a_wait(monkeypatch):
    def work():
        first, second = (Download(torch.ones(1, device=GPU)) for _ in range(2))
        second.read(), first.read(), Download(torch.ones(1, device=GPU)).read()

    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    with FakeGpu().installed(monkeypatch):
        assert probes.count_waits(work, GPU) == 2


@pytest.mark.usefixtures("quiet_interpreter")
def test_a_gpu_worker_starts_from_the_files_that_the_benchmark_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(weights, "SHARD_BYTES", 1000)
    monkeypatch.setattr(graphs, "SIZES", (1,))
    target, draft = loading.folders(Bench(TOY, CPU))
    with FakeGpu().installed(monkeypatch):
        engine = loading.start_worker(Bench(TOY, GPU), target, draft, **TOY.settings)
    assert len(os.listdir(target)) > 6
    assert (engine.stats().device, engine.drafter.proposers[-1].name) == ("cuda (Fake)", "draft model")


def test_a_peers_rate_leaves_out_its_prompts(monkeypatch):
    now = 0.0

    def generate(prompts, tokens):
        nonlocal now
        now += 3 * len(prompts) + 0.02 * tokens
        return len(prompts) * tokens

    monkeypatch.setattr(peer.time, "perf_counter", lambda: now)
    assert peer.rates(generate, peer.Workload((1, 8), 100, 4, 10, 2)) == pytest.approx([50, 400])
