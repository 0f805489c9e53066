"""Every Triton kernel, in every format and size of head, compiled for three GPUs."""

import pytest

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from tests.workers.models.cuda.compiled import GPUS, compile_for, faults_of, kernels_in


@pytest.mark.parametrize("gpu", GPUS)
def test_every_kernel_compiles_without_a_fault(request, tmp_path, gpu):
    kernels = compile_for(gpu, request.config.rootpath, tmp_path)
    print(f"{gpu}: {len(kernels)} compilations of {len({kernel['name'] for kernel in kernels})} kernels")
    assert {kernel["name"] for kernel in kernels} == kernels_in(request.config.rootpath)
    assert faults_of(gpu, kernels) == []
