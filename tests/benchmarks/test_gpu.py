import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from benchmarks.gpu.checks import MOST_SIGMAS, chi_square_sigmas
from benchmarks.gpu.plans import REAL
from benchmarks.gpu.report import speed_targets

ABSENT = ("ray", "grpc", "numba", "llvmlite", "fastapi", "uvicorn", "pydantic_settings", "scipy", "accelerate")
WITHOUT_THEM = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({ABSENT}))
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


def test_the_toy_benchmark_passes_without_the_servers_or_the_cpu_paths_packages(request):
    command = [sys.executable, "-c", WITHOUT_THEM, "--toy"]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "11 of 11 checks passed" in done.stdout
    assert "ASSUMED acceptance" in done.stdout


def test_the_check_of_a_distribution_passes_a_right_sampler_and_fails_a_slightly_warm_one():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, dtype=torch.float64, generator=generator)
    right, warm = ((logits / heat).softmax(0).multinomial(REAL.draws, True, generator=generator) for heat in (1, 1.1))
    assert chi_square_sigmas(right, logits.softmax(0)) < MOST_SIGMAS < chi_square_sigmas(warm, logits.softmax(0))


def test_speed_is_held_against_the_gpus_own_peak():
    h100 = SimpleNamespace(memory_clock_rate=2_619_000, memory_bus_width=5120)
    met, missed = speed_targets(h100, 2.4e12, 2.1, 1.1), speed_targets(h100, 2.3e12, 1.9, 1.2)
    assert [check.passed for check in met + missed] == [True] * 3 + [False] * 3
    assert met[0].detail == "72% of 3352 GB/s"
