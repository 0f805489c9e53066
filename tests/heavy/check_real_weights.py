"""Fused architectures with real weights, against transformers in float32. It downloads 9 GB."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM

from tandem.workers.checkpoint.hub import fetch
from tandem.workers.models.cpu.model import CpuModel
from tests.workers.harness import drive, make_engine, submit

QUESTION = [{"role": "user", "content": "/no_think Why is the sky blue? Answer in two sentences."}]
TOKENS = 32


def in_float32(name):
    """Each module is widened only while it runs, which halves the memory and changes no number."""
    model = AutoModelForCausalLM.from_pretrained(
        fetch(name), dtype=torch.bfloat16, attn_implementation="eager", experts_implementation="eager"
    )

    def convert(dtype):
        def hook(module, *_):
            for weight in module.parameters(recurse=False):
                weight.data = weight.data.to(dtype)

        return hook

    for module in model.modules():
        module.register_forward_pre_hook(convert(torch.float32))
        module.register_forward_hook(convert(torch.bfloat16))
    assert all(buffer.dtype == torch.float32 for buffer in model.buffers())
    return model


@pytest.mark.parametrize("name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_the_greedy_answer_and_its_logprobs_are_those_of_transformers(name):
    engine = make_engine(name, "ngram", device="cpu", max_context=512)
    assert isinstance(engine.target, CpuModel)
    job, result = submit(engine, {"messages": QUESTION, "max_tokens": TOKENS, "logprobs": 0})
    drive(engine, {job.id: result})
    assert len(result.tokens) > TOKENS // 2
    del engine
    gc.collect()

    with torch.no_grad():
        ids = torch.tensor([[*job.prompt, *result.tokens[:-1]]])
        logits = in_float32(name)(ids, logits_to_keep=len(result.tokens), use_cache=False).logits[0]
    assert logits.dtype == torch.float32
    best = logits.log_softmax(1).max(1)
    error = (best.values - torch.tensor([each.logprob for each in result.choices[0].logprobs])).abs().max()
    print(f"{name}: {len(result.tokens)} tokens, logprobs within {error:.1e}: {result.text!r}")
    assert best.indices.tolist() == result.tokens
    assert error < 1e-3
