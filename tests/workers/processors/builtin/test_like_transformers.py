"""Greedy answers under a processor equal those of transformers' `generate` in float32, on a real model."""

import pytest
import torch

from tests.workers.harness import COUNT, LOOP, SMOL, ask, load_model_info
from tests.workers.processors.rows import named

TOKENS = 14
SHORT = "<|im_start|>user\nWhat is 2 + 2? Answer in one word.<|im_end|>\n<|im_start|>assistant\n"


def bad_words_ids(*texts):
    return {"bad_words_ids": [load_model_info(SMOL).tokenizer.encode(text) for text in texts]}


CASES = {
    "repetition_penalty": (LOOP, {"repetition_penalty": 1.6}, lambda: {"repetition_penalty": 1.6}),
    "a bad word": (LOOP, {"bad_words": ["fox"]}, lambda: bad_words_ids("fox", " fox")),
    "a bad phrase": (COUNT, {"bad_words": ["7, 8"]}, lambda: bad_words_ids("7, 8", " 7, 8")),
    "min_tokens": (SHORT, {"min_tokens": TOKENS}, lambda: {"min_new_tokens": TOKENS}),
    "no_repeat_ngram": (LOOP, {"processors": [named("no_repeat_ngram", size=2)]}, lambda: {"no_repeat_ngram_size": 2}),
}


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.mark.parametrize("case", CASES)
def test_a_greedy_answer_under_a_processor_equals_transformers(smol_engines, reference, case):
    prompt, fields, theirs = CASES[case]
    ids = torch.tensor([load_model_info(SMOL).tokenizer.encode(prompt)])
    generated = reference.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=TOKENS, **theirs()
    )
    expected = generated[0, ids.shape[1] :].tolist()
    assert ask(smol_engines["off"], prompt=prompt, max_tokens=TOKENS).tokens != expected, "it has no effect"
    for way, engine in smol_engines.items():
        assert ask(engine, prompt=prompt, max_tokens=TOKENS, draft_tokens=4, **fields).tokens == expected, way
