import logging
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import tandem
from tandem.workers.checkpoint.base import open_checkpoint
from tandem.workers.checkpoint.gguf.blocks import BLOCK_TYPES
from tandem.workers.checkpoint.quantized import BlockQuantized
from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError
from tandem.workers.models import load
from tests.workers.checkpoint.gguf import files
from tests.workers.models import zoo

AS_STORED = [Type[name] for name in ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "MXFP4")]
GEMMA3 = zoo.GEMMA3 | {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 12}
FAMILIES = {name: zoo.LLAMAS[name] for name in zoo.LLAMAS if name.startswith("llama")} | {
    "heads that do not divide the width": ("mistral", {"hidden_size": 70}),
    "qwen2": ("qwen2", {}),
    "qwen3": zoo.LLAMAS["qwen3"],
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "granite": zoo.FUSED["granite"],
    "gemma3": ("gemma3_text", GEMMA3),
    "mixtral": ("mixtral", zoo.EXPERTS),
    "qwen3 with experts": ("qwen3_moe", zoo.EXPERTS | {"moe_intermediate_size": 37, "norm_topk_prob": True}),
    "granite with experts": ("granitemoe", zoo.EXPERTS | zoo.MULTIPLIERS | {"head_dim": None}),
}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose rows are whole blocks of every type."""
    return files.contents_of(zoo.write_model(tmp_path_factory.mktemp("wide"), "llama", WIDE))


def of_types(tensors, kinds):
    """Random weights, with the types taken in turn."""
    matrices = {name: each for name, each in tensors.items() if each.ndim == 2}
    chosen = {name: kinds[index % len(kinds)] for index, name in enumerate(matrices)}
    return tensors | {name: (kind, files.random_blocks(kind, *matrices[name].shape)) for name, kind in chosen.items()}


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_any_block_unpacks_to_the_values_of_the_gguf_package(kind):
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    stored = np.random.default_rng(0).integers(0, 256, (300, 512 // weights * size), np.uint8)
    weight = BlockQuantized(BLOCK_TYPES[kind].scheme, (300, 512), lambda rows: BLOCK_TYPES[kind].unpack(stored[rows]))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(weight.dequantize().numpy(), gguf.dequantize(stored, kind))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_gives_the_logits_of_the_model_that_it_was_made_from(family, tmp_path):
    folder, tokens = zoo.write_model(tmp_path, *FAMILIES[family]), zoo.some_tokens(40)
    path = files.write(tmp_path / "model.gguf", *files.contents_of(folder))
    assert files.relative_error(files.logits(path, tokens), zoo.own_logits(folder, tokens)) < 1e-4


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16], ids=lambda kind: kind.name)
def test_floats_keep_their_bits(contents, tmp_path, kind):
    metadata, tensors = contents[0], files.quantized(contents[1], kind)
    narrow = files.write(tmp_path / "narrow.gguf", metadata, tensors)
    weight = open_checkpoint(str(narrow)).weights().read_weight("lm_head.weight", *contents[1]["output.weight"].shape)
    assert weight.dtype == {Type.F16: torch.float16, Type.BF16: torch.bfloat16}[kind]
    full = files.write(tmp_path / "full.gguf", metadata, files.dequantized(tensors))
    assert files.relative_error(files.logits(narrow), files.logits(full)) < 1e-5


@pytest.mark.parametrize("kinds", [AS_STORED, [Type.Q2_K, Type.Q3_K, Type.IQ4_NL, Type.IQ4_XS, Type.IQ3_S, Type.TQ2_0]])
def test_any_mix_of_types_runs_with_the_values_of_the_gguf_package(wide, tmp_path, caplog, kinds):
    metadata, tensors = wide[0], of_types(wide[1], kinds)
    tensors["blk.0.attn_norm.weight"] = np.full(256, 0.1, np.float32)  # or rounding decides what is attended to
    full = files.write(tmp_path / "full.gguf", metadata, files.dequantized(tensors))
    with caplog.at_level(logging.WARNING, "tandem"):
        found = files.logits(files.write(tmp_path / "mixed.gguf", metadata, tensors))
    assert files.relative_error(found, files.logits(full)) < 0.03
    if kinds == AS_STORED:
        assert not caplog.messages
    else:
        [line] = caplog.messages
        assert all(part in line for part in ("Q3_K to 4 bits", "IQ4_XS to 8 bits", "IQ3_S to 16 bits", "times the"))


def test_any_rows_of_a_permuted_weight_can_be_read_alone(wide, tmp_path):
    tensors = of_types(wide[1], [Type.Q4_K])
    paths = [
        files.write(tmp_path / f"{i}.gguf", wide[0], t) for i, t in enumerate([tensors, files.dequantized(tensors)])
    ]
    key = "model.layers.0.self_attn.q_proj.weight"
    packed, full = (open_checkpoint(str(path)).weights().read_weight(key, 256, 256) for path in paths)
    for rows in (slice(0, 1), slice(31, 33), slice(50, 200), slice(255, 300)):
        assert torch.equal(packed.dequantize(rows), full[rows])


def test_quantized_experts_are_read_from_their_stack(tmp_path):
    sizes = {"hidden_size": 64, "head_dim": 16, "num_experts_per_tok": 4, "intermediate_size": 32}
    metadata, tensors = files.contents_of(zoo.write_model(tmp_path, "mixtral", zoo.EXPERTS | sizes))
    tensors |= files.quantized({name: each for name, each in tensors.items() if "exps" in name}, Type.Q8_0)
    packed = files.write(tmp_path / "packed.gguf", metadata, tensors)
    full = files.write(tmp_path / "full.gguf", metadata, files.dequantized(tensors))
    assert files.relative_error(files.logits(packed), files.logits(full)) < 0.03


def test_a_split_file_is_whole_whichever_part_is_named(contents, tiny_gguf, tmp_path):
    files.write(tmp_path / "tiny.gguf", *contents, split_max_tensors=8, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 4
    assert all(zoo.same_bits(files.logits(part), files.logits(tiny_gguf)) for part in parts[::2])
    parts[2].unlink()
    with pytest.raises(StartupError, match=r"No such file.*00003-of-00004"):
        open_checkpoint(str(parts[0]))
    with pytest.raises(StartupError, match="is one of 4 parts"):
        open_checkpoint(str(parts[0].rename(tmp_path / "renamed.gguf")))


def test_no_part_of_the_file_stays_mapped(contents, tmp_path):
    path = files.write(tmp_path / "q8.gguf", contents[0], files.quantized(contents[1], Type.Q8_0))
    model = load.load_model(str(path), EngineConfig(device="cpu"))
    assert model.vocab_size and str(path) not in [each.path for each in psutil.Process().memory_maps()]


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_memory_check_counts_the_bits_that_weights_have(contents, tmp_path, monkeypatch, quantize):
    path = files.write(tmp_path / "q4.gguf", contents[0], files.quantized(contents[1], Type.Q4_0))
    needed = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    monkeypatch.setattr(load, "free_ram", lambda: needed)
    assert files.logits(path, quantize=quantize, draft="none").isfinite().all()
    monkeypatch.setattr(load, "free_ram", lambda: needed - 1)
    with pytest.raises(StartupError, match="GB is free"):
        files.logits(path, quantize=quantize, draft="none")


def test_a_file_and_a_folder_pair_as_target_and_draft_either_way(tiny_model, tiny_draft, tiny_gguf, tmp_path):
    metadata, tensors = files.contents_of(Path(tiny_draft))
    draft = files.write(tmp_path / "draft.gguf", metadata, files.quantized(tensors, Type.Q8_0))
    answers = set()
    for pair in ((tiny_model, "none"), (tiny_model, draft), (tiny_gguf, tiny_draft)):
        with tandem.LLM(pair[0], draft=pair[1], threads=1, kv_cache_tokens=1024, kv_cache_dtype="float32") as llm:
            answer = llm.chat(
                [{"role": "user", "content": "the red fox"}], temperature=0, max_tokens=24, draft_tokens=3
            )
        assert (answer.usage.drafted_tokens > 0) == (pair[1] != "none")
        answers.add(answer.text)
    assert len(answers) == 1
