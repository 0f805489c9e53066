"""Compile every kernel for one GPU architecture, through the launches that the product itself makes.

    python -m tests.workers.models.cuda.compile_kernels 80

Triton is told that it has that GPU, and each launch stops short of running. Prints what was compiled, as JSON.
This is a process of its own because Triton chooses between compiler and interpreter when it is imported.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget

from tandem.workers.models.architectures import architecture_of
from tandem.workers.models.base import Batch, Span
from tandem.workers.models.cuda import rowwise
from tandem.workers.models.cuda.kv_cache import KVCache
from tandem.workers.models.cuda.model import CudaModel
from tandem.workers.models.cuda.ops import CudaLoader
from tandem.workers.models.ops import AttentionLayer
from tandem.workers.sampling import cuda_kernels
from tandem.workers.scheduling.block_pool import blocks_for

META = torch.device("meta")


class NoWeights:
    def __contains__(self, key):
        return False

    def read(self, key, *shape):
        return torch.empty(shape, device=META)

    read_weight = read


def batch_of(*pieces):
    return Batch.pack([Span([0] * new, past, range(blocks_for(past + new)), 1) for past, new in pieces])


def llama(width, inner, heads, kv_heads, size, *, norms, window, dtype):
    config = AutoConfig.for_model(
        "qwen3" if norms else "llama",
        vocab_size=1000,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=2,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=size,
        **({"use_sliding_window": True, "sliding_window": window, "max_window_layers": 0} if window else {}),
    )
    return build(config, dtype)


def build(config, dtype):
    model = CudaModel(architecture_of(config)(config, CudaLoader(NoWeights(), META, dtype), 4096), 4096, META, dtype)
    model.allocate(256)
    return model


def sample(rows, vocab):
    logits = torch.empty(rows, vocab, device=META)
    cuda_kernels.truncate(logits, [2] * rows, [0.5] * rows, [-1.0] * rows)
    cuda_kernels.draw(logits, [2**64 - 1] * rows)


def describe(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "target": re.search(r"\.target (\w+)", kernel.asm["ptx"])[1],
    }


def main(capability):
    compiled, launch = {}, triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = launch(self, *args, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    large = llama(4096, 14336, 32, 8, 128, norms=False, window=None, dtype=torch.bfloat16)
    odd = llama(896, 4864, 14, 2, 80, norms=True, window=1024, dtype=torch.float16)
    sizes = {"vocab_size": 1000, "hidden_size": 4096, "num_hidden_layers": 1, "head_dim": 128}
    mixture = build(AutoConfig.for_model("qwen3_moe", num_key_value_heads=8, **sizes), torch.bfloat16)
    sizes |= {"intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8, "pad_token_id": 0}
    unrotated = build(AutoConfig.for_model("smollm3", no_rope_layers=[0], **sizes), torch.bfloat16)
    for model in (large, odd, mixture, unrotated):
        model.forward(batch_of((0, 1)))
    rowwise.gelu_mul(torch.empty(1, 2 * 6912, dtype=torch.bfloat16, device=META))
    sample(1, 4)
    for size in (256, 512):
        layer = AttentionLayer(8, 4, size, 0.1, 512, 50.0, torch.empty(8, device=META))
        cache = KVCache([layer], META, torch.bfloat16)
        cache.allocate(1)
        cache.attend(0, torch.empty(1, 8 * size, dtype=torch.bfloat16, device=META), cache.layout_of(batch_of((0, 1))))
    at_start = len(compiled)
    for pieces in ([(3000, 5)], [(17, 1)] * 33, [(0, 601), (9, 2)]):
        large.forward(batch_of(*pieces))
        mixture.forward(batch_of(*pieces))
    for rows, vocab in ((1, 128256), (16, 50257), (5, 4096)):
        sample(rows, vocab)
    print(json.dumps({"kernels": [describe(each) for each in compiled.values()], "late": len(compiled) - at_start}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
