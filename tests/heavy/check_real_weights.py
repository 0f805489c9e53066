"""Fused architectures with real weights, against transformers in float32. It downloads 9 GB."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu.reference import exact_logits_at
from tandem.workers.checkpoint.hub import fetch
from tandem.workers.models.cpu.model import CpuModel
from tests.workers.harness import drive, make_engine, submit

QUESTION = [{"role": "user", "content": "/no_think Why is the sky blue? Answer in two sentences."}]
TOKENS = 32


@pytest.mark.parametrize("name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_the_greedy_answer_and_its_logprobs_are_those_of_transformers(name):
    engine = make_engine(name, "ngram", device="cpu", max_context=512)
    assert isinstance(engine.target, CpuModel)
    job, result = submit(engine, {"messages": QUESTION, "max_tokens": TOKENS, "logprobs": 0})
    drive(engine, {job.id: result})
    assert len(result.tokens) > TOKENS // 2
    del engine
    gc.collect()

    module = AutoModelForCausalLM.from_pretrained(
        fetch(name), dtype=torch.bfloat16, attn_implementation="eager", experts_implementation="eager"
    ).requires_grad_(False)
    text = [*job.prompt, *result.tokens[:-1]]
    logits = exact_logits_at(module, [text], [list(range(len(job.prompt) - 1, len(text)))])
    best = logits.log_softmax(1).max(1)
    error = (best.values - torch.tensor([each.logprob for each in result.choices[0].logprobs])).abs().max()
    print(f"{name}: {len(result.tokens)} tokens, logprobs within {error:.1e}: {result.text!r}")
    assert best.indices.tolist() == result.tokens
    assert error < 1e-3
