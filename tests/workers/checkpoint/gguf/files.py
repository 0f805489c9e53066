"""GGUF files for tests, written by the gguf package from a folder, under the names that its own table gives."""

import json
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from tandem.workers.config import EngineConfig
from tandem.workers.models.load import load_model
from tests.workers.models import zoo

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
PERMUTED = ("llama", "smollm3", "granite", "granitemoe")
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def contents_of(folder):
    """The metadata and the float32 tensors that llama.cpp's converter makes of a folder."""
    config = AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    sizes = {key: getattr(config, name, None) for key, name in KEYS.items()}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    sizes["rope.freq_base"] = rope["rope_theta"]
    tensors = _tensors(folder, config, architecture)
    if rope["rope_type"] == "llama3":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        plain = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = np.float32(plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy())
    elif rope["rope_type"] != "default":
        sizes |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        sizes["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if architecture == "gemma3":
        sizes["attention.sliding_window"] = config.sliding_window
        sizes["rope.freq_base_swa"] = config.rope_parameters["sliding_attention"]["rope_theta"]
    metadata = {f"{architecture}.{key}": value for key, value in sizes.items() if value is not None}
    return {"general.architecture": architecture} | metadata | _vocabulary(folder, config.vocab_size), tensors


def _tensors(folder, config, architecture):
    [known] = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors, stacks = gguf.get_tensor_name_map(known, config.num_hidden_layers), {}, {}
    for key, tensor in load_file(f"{folder}/model.safetensors").items():
        values = tensor.float().numpy() + np.float32(architecture == "gemma3" and "norm" in key)
        if architecture in PERMUTED and re.search("[qk]_proj", key):
            heads = config.num_attention_heads if "q_proj" in key else config.num_key_value_heads
            values = values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if expert := re.search(r"layers\.(\d+)\..*experts\.(\d+)\.(\w+)", key):
            role = {"w1": "gate", "w2": "down", "w3": "up"}.get(expert[3], expert[3].removesuffix("_proj"))
            stacks.setdefault(f"blk.{expert[1]}.ffn_{role}_exps.weight", {})[int(expert[2])] = values
        elif stack := re.search(r"layers\.(\d+)\..*(input_linear|gate_up_proj)", key):
            for role, half in zip(("gate", "up"), np.split(values, 2, 1), strict=True):
                tensors[f"blk.{stack[1]}.ffn_{role}_exps.weight"] = half.copy()
        else:
            tensors[names.get_name(key, (".weight", ".bias"))] = values
    return tensors | {name: np.stack([each[i] for i in sorted(each)]) for name, each in stacks.items()}


def _vocabulary(folder, size):
    """The folder's byte-level tokenizer, or one that was made up."""
    from tandem.testing.tiny_model import CHAT_TEMPLATE

    model = {"vocab": {"<|end|>": 0, "<|start|>": 1, "a": 2, "b": 3, "ab": 4}, "merges": [["a", "b"]]}
    if (folder / "tokenizer.json").exists():
        model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens, missing = sorted(model["vocab"], key=model["vocab"].get), range(len(model["vocab"]), size)
    vocabulary = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens + [f"[PAD{index}]" for index in missing],
        "token_type": [3, 3] + [1] * (len(tokens) - 2) + [5] * len(missing),
        "merges": [" ".join(pair) for pair in model["merges"]],
        "eos_token_id": 0,
    }
    return {f"tokenizer.ggml.{k}": value for k, value in vocabulary.items()} | {
        "tokenizer.chat_template": CHAT_TEMPLATE
    }


def write(path, metadata, tensors, **splitting):
    """A tensor is an array, or its type and its bytes. A value of None is left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **splitting)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        if tensor is not None:
            kind, values = tensor if isinstance(tensor, tuple) else (None, tensor)
            writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(tensors, kind):
    return {name: (kind, gguf.quantize(each, kind)) if each.ndim > 1 else each for name, each in tensors.items()}


def random_blocks(kind, rows, inputs, seed=0):
    """Bytes of any type, since the package cannot quantize to all. Weights are at most 1 in size."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    random, kept = np.random.default_rng(seed), np.empty((0, size), np.uint8)
    while len(kept) < 64:
        blocks = random.integers(0, 256, (1024, size), np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
        kept = np.concatenate([kept, blocks[(largest > 0.01) & (largest < 1)]])
    return kept[random.integers(len(kept), size=rows * inputs // weights)].reshape(rows, -1)


def dequantized(tensors):
    return {name: gguf.dequantize(*each[::-1]) if isinstance(each, tuple) else each for name, each in tensors.items()}


def logits(path, tokens=None, **settings):
    model = load_model(str(path), EngineConfig(device="cpu", threads=1, kv_cache_dtype="float32", **settings))
    return zoo.logits_of(model, tokens or zoo.some_tokens(24))


def relative_error(found, expected):
    return float(torch.linalg.norm(found - expected) / torch.linalg.norm(expected))
