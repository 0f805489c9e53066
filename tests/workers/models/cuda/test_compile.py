"""A few kernels for the GPU with the least room. tests/heavy/check_kernels.py has all of them, for three GPUs."""

import pytest

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from tests.workers.models.cuda.compiled import compile_for, faults_of


def test_llama_a_quantized_product_and_the_sampler_compile_for_an_l4_without_a_fault(request, tmp_path):
    kernels = compile_for("L4", request.config.rootpath, tmp_path, "llama", "one product", "sampler")
    assert faults_of("L4", kernels) == []
    decoding, _ = sorted(kernel["registers"] for kernel in kernels if kernel["name"] == "_attend_part")
    assert decoding <= 128
