"""It changes when a seeded answer or its logprobs do, and only then."""

import shutil

import pytest
import torch

import tandem
from tandem.testing.tiny_model import tiny_tokenizer
from tests.workers.models import zoo


def observe(model, **settings):
    with tandem.LLM(model, **{"draft": "none", "kv_cache_tokens": 256} | settings) as llm:
        answer = llm.chat("Hello", max_tokens=8, ignore_eos=True, seed=1, logprobs=0)
    return answer.system_fingerprint, answer.choices[0].logprobs


@pytest.fixture(scope="module")
def usual(tiny_model):
    return observe(tiny_model)


def test_the_path_the_draft_the_threads_and_the_sizes_change_neither(usual, tiny_model, tiny_draft, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    (copy / "README.md").write_text("A copy.")
    assert observe(copy, draft=tiny_draft, threads=1, step_tokens=3, max_context=128, kv_cache_dtype="float32") == usual


def test_the_weights_their_format_the_kv_cache_and_the_template_each_change_both(
    usual, tiny_model, tiny_draft, tmp_path
):
    (template := tmp_path / "template").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    changes = [{"quantize": "int8"}, {"quantize": "int4"}, {"kv_cache_dtype": "float16"}]
    others = [observe(tiny_model, **each) for each in (*changes, {"chat_template": str(template)})]
    fingerprints, answers = zip(usual, observe(tiny_draft), *others, strict=True)
    assert len(set(fingerprints)) == len(set(map(tuple, answers))) == 6


def test_the_release_changes_it(usual, tiny_model, monkeypatch):
    monkeypatch.setattr(tandem, "__version__", "9.9")
    assert observe(tiny_model)[0] != usual[0]


def test_the_kind_of_cpu_counts_only_where_torch_computes(usual, tiny_model, tmp_path, monkeypatch):
    (tokenizer := tiny_tokenizer()).save_pretrained(tmp_path)
    zoo.write_model(tmp_path, "gpt_neox", {"vocab_size": len(tokenizer)})
    before = observe(tmp_path)[0]
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    assert observe(tmp_path)[0] != before
    assert observe(tiny_model) == usual
