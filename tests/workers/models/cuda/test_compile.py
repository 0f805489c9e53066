"""A few kernels for the GPU with the least room. tests/heavy/check_kernels.py has all of them, for three GPUs."""

import pytest

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from triton.runtime.interpreter import InterpretedFunction

from tests.workers.models.cuda.compile_kernels import CASES
from tests.workers.models.cuda.compiled import compile_for, faults_of, kernels_in


def test_every_kernel_is_launched_by_a_case_that_gets_compiled(request, monkeypatch):
    missing = kernels_in(request.config.rootpath)
    assert {"_attend_part", "_penalize"} < missing
    monkeypatch.setattr(InterpretedFunction, "run", lambda kernel, *_, **__: missing.discard(kernel.fn.__name__))
    for case in CASES.values():
        if missing:
            next(case())
    assert not missing, "add a case to compile_kernels.py"


def test_llama_a_quantized_product_and_the_sampler_compile_for_an_l4_without_a_fault(request, tmp_path):
    kernels = compile_for("L4", request.config.rootpath, tmp_path, "llama", "one product", "sampler")
    assert faults_of("L4", kernels) == []
    decoding, _ = sorted(kernel["registers"] for kernel in kernels if kernel["name"] == "_attend_part")
    assert decoding <= 128
