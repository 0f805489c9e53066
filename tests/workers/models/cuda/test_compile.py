import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

KERNELS = {
    "_attend_part",
    "_merge_parts",
    "_add_rms_norm",
    "_rotate_and_store",
    "_act_and_mul",
    "_route",
    "_group",
    "_multiply_experts",
    "_combine",
    "_sum_by_digit",
    "_cut",
    "_noisy_argmax",
}
LEAST_SHARED_MEMORY = 99 * 1024  # of one program, on any supported GPU


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command = [sys.executable, "-m", "tests.workers.models.cuda.compile_kernels"]
    options = {"env": environment, "cwd": request.config.rootpath, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([*command, "80"], **options) as ampere,
        subprocess.Popen([*command, "90"], **options) as hopper,
    ):
        return {"sm_80": json.load(ampere.stdout), "sm_90": json.load(hopper.stdout)}


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_every_kernel_compiles_and_fits_a_multiprocessor(reports, target):
    kernels = reports[target]["kernels"]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel["target"].startswith(target)
        assert kernel["shared"] <= LEAST_SHARED_MEMORY, kernel
        assert kernel["spilled"] <= 64, kernel  # bytes of a thread
        assert kernel["tensor_cores"] == (kernel["name"] in ("_attend_part", "_multiply_experts"))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_no_batch_makes_a_kernel_compile_after_the_first(reports, target):
    assert reports[target]["late"] == 0
