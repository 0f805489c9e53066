"""Every chip that runs these tests proves that it computes the same bits as every other.

A change of arithmetic changes the digests, and with them users' seeded answers. Copy the new ones from the failure.
"""

import hashlib
import math
import zlib

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from tandem.workers.checkpoint.quantized import Blocks, Float8
from tandem.workers.models.architectures import architecture_of
from tandem.workers.models.cpu.jit.chip import host
from tandem.workers.models.cpu.jit.thread_pool import thread_pool_of
from tandem.workers.models.cpu.kernels.vector_math import FloatType
from tandem.workers.models.cpu.model import CpuModel
from tandem.workers.models.cpu.packer import PRECISIONS, Packer
from tandem.workers.processors.chain import Chain
from tandem.workers.request import Request
from tandem.workers.sampling.rows import Row
from tandem.workers.sampling.sampler import Sampler
from tests.workers.models import zoo
from tests.workers.models.schemes import SCHEMES, random_weight

DIGESTS = {
    "float32": "c2f5f413ec20f9f8",
    "float16": "4fd27ccfa2b7171c",
    "bfloat16": "1775aacf0610db00",
    "int8": "2be8af72fd09fb64",
    "int4": "9af11945155938f3",
    "Q4_0": "ac0a75454c42d676",
    "Q4_1": "f12df292fa83847e",
    "Q5_0": "81f6a4ae4df715db",
    "Q8_0": "493df9962fdf5e5f",
    "Q4_K": "bbbf308604302458",
    "Q5_K": "9d738d1e7c5dbf95",
    "Q6_K": "1f46c60283adb129",
    "zero points": "71e9124c388dfce9",
    "8 bits, zero points": "e49068cbd10d50c6",
    "MXFP4": "7d6462743cd36434",
    "FP8": "009bd161f11d7862",
    "experts": "9b8d18cda21e6534",
    "Gemma 3": "2070bed2d38788c4",
}
SHAPE = zoo.SIZES | {"head_dim": 20, "intermediate_size": 290}
FAMILIES = {
    "bfloat16": zoo.LLAMAS["llama llama3"],
    "float16": zoo.LLAMAS["llama yarn"],
    "experts": ("mixtral", zoo.EXPERTS),
    "Gemma 3": ("gemma3_text", {}),
}


class IntegerDraws:
    """Weights made from random integers: torch's own random floats differ from chip to chip."""

    def __init__(self, name):
        self.name = name

    def __contains__(self, key):
        return key.endswith(".weight")

    def read(self, key, *shape):
        draws = torch.from_numpy(np.random.RandomState(zlib.crc32(key.encode())).randint(-2000, 2001, shape))
        dtype = getattr(torch, self.name) if "float" in self.name else torch.bfloat16
        return (draws / 8192 + (len(shape) == 1)).to(dtype)

    def read_weight(self, key, *shape):
        outputs, inputs = math.prod(shape[:-1]), shape[-1]
        if self.name in SCHEMES:
            return random_weight(SCHEMES[self.name], outputs, inputs, seed=zlib.crc32(key.encode()))
        if self.name == "FP8":
            values = self.read(key, outputs, inputs)
            codes, scales = values.to(torch.float8_e4m3fn).view(torch.uint8), values[:, ::32].float() + 1
            return Float8(32, (outputs, inputs), lambda rows: Blocks(codes[rows], scales[rows]))
        return self.read(key, outputs, inputs)


def digest_of(name, chip):
    kind, settings = FAMILIES.get(name, ("qwen3", {}))
    config = AutoConfig.for_model(kind, **SHAPE | settings)
    packer = Packer(IntegerDraws(name), chip, thread_pool_of(2), PRECISIONS.get(name))
    kv_type = FloatType.FLOAT32 if "float" in name or name == "int8" else FloatType.FLOAT16
    model = CpuModel(architecture_of(config)(config, packer, zoo.CONTEXT), packer, zoo.CONTEXT, kv_type)
    logits = zoo.logits_of(model, [7 * position % zoo.VOCAB for position in range(50)])
    assert logits.isfinite().all() and logits.std() > 0.1
    sampler, request = Sampler(model.device), Request(prompt="a", seed=7, temperature=0.9, top_k=50, top_p=0.9)
    rows = sampler.rows([Row(request, 0, position, Chain([])) for position in range(len(logits))])
    processed = logits.clone()
    sampler.process_logits(rows, processed)
    tokens = sampler.draw(rows, processed)
    results = (logits.numpy(), sampler.score(logits, tokens), tokens.numpy())
    return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()[:16]


@pytest.mark.skipif(host().is_x86 and not host().has("fma"), reason="without FMA a product is rounded twice")
@pytest.mark.parametrize(
    "name", ["float32", "float16", "bfloat16", "int8", "int4", *SCHEMES, "FP8", "experts", "Gemma 3"]
)
def test_logits_logprobs_and_samples_have_the_recorded_bits(name):
    assert digest_of(name, host()) == DIGESTS[name]
