"""Compile kernels for one GPU architecture, through the launches that the product itself makes.

    python -m tests.workers.models.cuda.compile_kernels 89 [CASE...] [--json]

Triton is told that it has that GPU, and each launch stops short of running. Prints what was compiled.
This is a process of its own because Triton chooses between compiler and interpreter when it is imported.

A case is a generator. Up to its `yield` it does what start-up does, and after it what serving may.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget

from tandem.workers.checkpoint.gguf.blocks import BLOCK_TYPES
from tandem.workers.checkpoint.quantized import BlockQuantized, Blocks, Float8
from tandem.workers.models.architectures import architecture_of
from tandem.workers.models.base import Batch, Span
from tandem.workers.models.cuda import rowwise
from tandem.workers.models.cuda.kv_cache import KVCache
from tandem.workers.models.cuda.model import CudaModel
from tandem.workers.models.cuda.weights import moe
from tandem.workers.models.cuda.weights.kernels import TILES
from tandem.workers.models.cuda.weights.loader import CudaLoader
from tandem.workers.models.ops import AttentionLayer
from tandem.workers.processors.device.counts import TokenCounts
from tandem.workers.processors.device.histories import Histories, Sources
from tandem.workers.processors.device.penalty_kernel import KINDS, penalize
from tandem.workers.processors.history import History, View
from tandem.workers.sampling import cuda_kernels
from tandem.workers.sampling.sampler import Sampler
from tandem.workers.scheduling.block_pool import blocks_for
from tandem.workers.transfer import Download
from tests.workers.models.schemes import SCHEMES

META = torch.device("meta")
FORMATS = {name: SCHEMES[name] for name in ("zero points", "8 bits, zero points")} | {"FP8": None}
FORMATS |= {kind.name: block.scheme for kind, block in BLOCK_TYPES.items() if kind.name != "IQ4_NL"}  # it is a Q8_0
SMALL = {"vocab_size": 4000, "num_hidden_layers": 2, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


class NoWeights:
    def __contains__(self, key):
        return False

    def read(self, key, *shape):
        return empty(*shape)

    read_weight = read


def batch_of(*pieces):
    return Batch.pack([Span([0] * new, past, range(blocks_for(past + new)), new) for past, new in pieces])


def model(kind, dtype=torch.bfloat16, quantize=None, deterministic=False, **sizes):
    config = AutoConfig.for_model(kind, **SMALL | sizes)
    loader = CudaLoader(NoWeights(), META, dtype, quantize=quantize, deterministic=deterministic)
    built = CudaModel(architecture_of(config)(config, loader, 4096), 4096, META, dtype, deterministic=deterministic)
    built.allocate(256)
    graphs = built._graphs
    results = [graphs._run_static(layout) for layout in graphs.layouts]  # what a GPU runs before each capture
    built._compile_head(results[-1][0], graphs.layouts[-1])
    yield
    for pieces in ([(3000, 5)], [(17, 1)] * 33, [(0, 601), (9, 2)], [(0, 2100)]):
        built.forward(batch_of(*pieces))


def attention(size, heads, kv_heads, **settings):
    for deterministic in (False, True):
        layer = AttentionLayer(heads, kv_heads, size, 0.1, **settings)
        cache = KVCache([layer], META, torch.bfloat16, deterministic=deterministic)
        cache.allocate(2)
        cache.attend(0, empty(20, heads * size), cache.layout_of(batch_of((0, 20))))
    yield


def weight_in(scheme, outputs, inputs):
    def read(rows):
        count = len(range(outputs)[rows])
        codes = empty(count, inputs, dtype=torch.uint8)
        if scheme is None:
            return Blocks(codes, empty(count, -(-inputs // 128), dtype=torch.float32))
        scales = empty(count, -(-inputs // scheme.block), dtype=getattr(torch, scheme.scale_type))
        factors = empty(count, inputs // scheme.group, dtype=torch.int8)
        wanted = ((scheme.offsets, scales), (scheme.sub_scales, factors), (scheme.sub_offsets, factors))
        return Blocks(codes, scales, *(tensor if has else None for has, tensor in wanted))

    return BlockQuantized(scheme, (outputs, inputs), read) if scheme else Float8(128, (outputs, inputs), read)


def product(scheme, tiles=TILES):
    layer = CudaLoader(None, META, torch.bfloat16).pack([weight_in(scheme, 4096, 4096)], [empty(4096)])
    for tile in tiles:
        layer.multiply(empty(tile.rows, 4096))
    layer.multiply(empty(1024, 4096))
    layer.look_up(empty(1, dtype=torch.int32))
    yield


def stacked_experts():
    """As the transformers path launches gpt-oss's, but with one expert in another format."""
    stack = [[weight_in(FORMATS["MXFP4" if index else "zero points"], 5760, 2880)] for index in range(4)]
    layer = CudaLoader(None, META, torch.bfloat16).pack_stack(stack, empty(4, 5760))
    for rows in (1, 30, 2000):
        routes = moe.group(empty(rows, 2, dtype=torch.int32), 4)
        moe.combine(layer.multiply(empty(rows, 2880), routes=routes), empty(rows, 2), routes)
    yield


def gelu():
    rowwise.gelu_mul(empty(1, 2 * 6912))
    yield


def sampler():
    with mock.patch.object(Download, "read", lambda self: torch.zeros_like(self._copy, device="cpu").numpy()):
        Sampler(META).keep_counts(1, 4)
    yield
    for rows, vocab in ((1, 128256), (16, 50257), (5, 4096)):
        logits, q = (empty(rows + 1, vocab, dtype=torch.float32)[1:] for _ in range(2))
        views = [View(History((0,), [0]), 1, [1] * rows)]
        histories = Histories(Sources(views, counts=TokenCounts(1, vocab, META)), [0] * rows, range(rows))
        for kind in KINDS:
            penalize(kind, logits, range(rows), histories, [1.5] * rows)
        cuda_kernels.truncate(logits, [2] * rows, [0.5] * rows, [-1.0] * rows)
        cuda_kernels.reject(logits, range(rows), [0] * rows, q, range(rows), [0.5] * rows)
        cuda_kernels.launch_score(logits, cuda_kernels.draw(logits, [2**64 - 1] * rows))


ODD = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
ODD |= {"head_dim": 80, "use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 0}
CAPPED = {"window": 512, "soft_cap": 50.0, "sinks": empty(64, dtype=torch.float32)}
CASES = {
    "qwen3_moe": partial(model, "qwen3_moe", head_dim=128, num_hidden_layers=1),
    "one product": partial(product, FORMATS["zero points"], TILES[:1]),
    "sampler": sampler,
    "llama": partial(model, "llama", **LLAMA_8B),
    "deterministic": partial(model, "llama", deterministic=True, **LLAMA_8B),
    "int4": partial(model, "llama", torch.float16, "int4", **LLAMA_8B | {"num_hidden_layers": 1}),
    "odd sizes": partial(model, "qwen3", torch.float16, **ODD),
    "no rotation": partial(model, "smollm3", no_rope_layers=[0, 0], **LLAMA_8B),
    "mixtral": partial(model, "mixtral", num_hidden_layers=1),
    "stacked experts": stacked_experts,
    "gelu": gelu,
    "heads of 64": partial(attention, 64, 64, 8, **CAPPED),
    "heads of 128": partial(attention, 128, 32, 8, first_position=1),
    "ungrouped heads": partial(attention, 128, 32, 32),
    "heads of 192": partial(attention, 192, 16, 16),
    "heads of 256": partial(attention, 256, 8, 2, **CAPPED),
    "heads of 512": partial(attention, 512, 8, 1, **CAPPED),
    **{name: partial(product, scheme) for name, scheme in FORMATS.items()},
}


def describe(kernel, case, is_late):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    ptx = kernel.asm["ptx"]
    return {
        "case": case,
        "name": kernel.name,
        "target": re.search(r"\.target (\w+)", ptx)[1],
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "tensor_cores": "mma" in ptx,
        # The loads that it leaves in flight while it computes.
        "in_flight": max(map(int, re.findall(r"cp\.async\.wait_group\s+(\d+)", ptx)), default=0),
        "late": is_late,
    }


def compile_cases(capability, names):
    reports, launch, stage = {}, triton.JITFunction.run, SimpleNamespace()

    def compile_only(self, *args, grid, warmup, **options):
        kernel = launch(self, *args, grid=grid, warmup=True, **options)
        if (stage.case, kernel.hash) not in reports:
            reports[stage.case, kernel.hash] = describe(kernel, stage.case, stage.is_late)

    triton.JITFunction.run = compile_only
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    for stage.case in names:
        stage.is_late = False
        for _ in CASES[stage.case]():
            stage.is_late = True
    return list(reports.values())


if __name__ == "__main__":
    capability, *names = (each for each in sys.argv[1:] if each != "--json")
    kernels = compile_cases(int(capability), names or CASES)
    if "--json" in sys.argv:
        print(json.dumps(kernels))
    else:
        for row in (kernels[0], *(kernel.values() for kernel in kernels)):
            print("".join(f"{cell!s:{20 if place < 2 else 13}}" for place, cell in enumerate(row)))
