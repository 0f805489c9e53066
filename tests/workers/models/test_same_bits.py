"""Every chip that runs these tests proves that it computes the same bits as every other.

A change of arithmetic changes the digests, and with them users' seeded answers. Copy the new ones from the failure.
"""

import hashlib
import zlib

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from tandem.workers.models.architectures import architecture_of
from tandem.workers.models.cpu.jit.chip import host
from tandem.workers.models.cpu.jit.thread_pool import thread_pool_of
from tandem.workers.models.cpu.kernels.vector_math import FloatType
from tandem.workers.models.cpu.model import CpuModel
from tandem.workers.models.cpu.packer import PRECISIONS, Packer
from tandem.workers.processors.chain import Chain
from tandem.workers.request import Request
from tandem.workers.sampling.sampler import Row, Sampler
from tests.workers.models import zoo
from tests.workers.models.schemes import SCHEMES, random_weight

DIGESTS = {
    "float32": "b6062f492ad41cf1",
    "float16": "35e3ea03e4d83afd",
    "bfloat16": "ea0bd871ad82aa24",
    "int8": "5201c2777ab40d3b",
    "int4": "04da1da49cd49130",
    "Q4_0": "7c0447c9ea7e7e7d",
    "Q4_1": "7ffc29dffb915061",
    "Q5_0": "ebf18088a49e51a5",
    "Q8_0": "671b78fb2d22e086",
    "Q4_K": "5cec1dc28ef7ddbf",
    "Q5_K": "bb16e3d95b053ac5",
    "Q6_K": "b641d6101b9231be",
    "zero points": "2c4d43b9c83b330b",
    "8 bits, zero points": "0e9e7fa558b1f2f9",
    "MXFP4": "88660a8e85d87410",
}
SHAPE = zoo.SIZES | {"head_dim": 20, "intermediate_size": 290}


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

    def read_weight(self, key, outputs, inputs):
        if self.name in SCHEMES:
            return random_weight(SCHEMES[self.name], outputs, inputs, seed=zlib.crc32(key.encode()))
        return self.read(key, outputs, inputs)


def digest_of(name, chip):
    kind, settings = {"bfloat16": zoo.LLAMAS["llama llama3"], "float16": zoo.LLAMAS["llama yarn"]}.get(
        name, ("qwen3", {})
    )
    config = AutoConfig.for_model(kind, **SHAPE | settings)
    packer = Packer(IntegerDraws(name), chip, thread_pool_of(2), PRECISIONS.get(name))
    kv_type = FloatType.FLOAT32 if "float" in name or name == "int8" else FloatType.FLOAT16
    model = CpuModel(architecture_of(config)(config, packer, zoo.CONTEXT), packer, zoo.CONTEXT, kv_type)
    logits = zoo.logits_of(model, [7 * position % zoo.VOCAB for position in range(50)])
    assert logits.isfinite().all() and logits.std() > 0.1
    sampler, request = Sampler(model.device), Request(prompt="a", seed=7, temperature=0.9, top_k=50, top_p=0.9)
    rows, processed = [Row(request, 0, position, Chain([]), None) for position in range(len(logits))], logits.clone()
    sampler.process_logits(rows, processed)
    results = (logits, sampler.log_softmax(logits), sampler.draw(rows, processed))
    return hashlib.sha256(b"".join(result.numpy().tobytes() for result in results)).hexdigest()[:16]


@pytest.mark.skipif(host().is_x86 and not host().has("fma"), reason="without FMA a product is rounded twice")
@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "int8", "int4", *SCHEMES])
def test_logits_logprobs_and_samples_have_the_recorded_bits(name):
    assert digest_of(name, host()) == DIGESTS[name]
