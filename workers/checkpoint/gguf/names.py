"""Which rows of which GGUF tensor stand for each tensor of the same model in transformers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tandem.workers.checkpoint.gguf.header import Damaged, StoredTensor, Unsupported
from tandem.workers.checkpoint.hf_types import PreTrainedConfig
from tandem.workers.errors import quote

ROPE_FACTORS = "rope_freqs.weight"  # what each rotary frequency is divided by: Llama 3's scaling, worked out
# In these, llama.cpp rotates neighbouring dimensions where transformers pairs the two halves of a head.
INTERLEAVED = ("llama", "mistral", "mixtral", "smollm3", "granite", "granitemoe")
QK_NORMS = ("qwen3", "qwen3_moe", "gemma3_text")
# The module that holds the experts, its router, and each expert's gate, up and down layers.
MIXTURES = {
    "qwen3_moe": ("mlp", "gate", "gate_proj", "up_proj", "down_proj"),
    "mixtral": ("block_sparse_moe", "gate", "w1", "w3", "w2"),
    "granitemoe": ("block_sparse_moe", "router.layer", "w1", "w3", "w2"),
}


@dataclass(frozen=True)
class View:
    tensor: StoredTensor
    shape: tuple[int, ...]
    first_row: int = 0
    head_size: int = 0  # if each head's rows are interleaved
    added: float = 0  # what the converter added to each value


class _Module(NamedTuple):
    stored: str
    name: str
    shape: tuple[int, ...]  # of its weight
    head_size: int = 0


def views_of(tensors: dict[str, StoredTensor], config: PreTrainedConfig) -> dict[str, View]:
    """By their names in transformers. The file must have every tensor of the model, in its shape, and no other."""
    left, views = dict(tensors), {}

    def take(name: str, *shape: int) -> StoredTensor:
        if name not in left:
            raise Damaged(f"it lacks the tensor {quote(name)}")
        if left[name].shape != shape:
            raise Damaged(f"its tensor {quote(name)} has the shape {left[name].shape}, but its metadata imply {shape}")
        return left.pop(name)

    for module in _modules(config):
        added = float(config.model_type == "gemma3_text" and len(module.shape) == 1)
        weight = View(take(f"{module.stored}.weight", *module.shape), module.shape, 0, module.head_size, added)
        views[f"{module.name}.weight"] = weight
        if len(module.shape) == 2 and (bias := f"{module.stored}.bias") in left:
            views[f"{module.name}.bias"] = replace(weight, tensor=take(bias, module.shape[0]), shape=module.shape[:1])
    for stored, name, shape in _experts(config):
        tensor = take(f"{stored}.weight", config.num_local_experts, *shape)
        views |= {name.format(index): View(tensor, shape, index * shape[0]) for index in range(tensor.shape[0])}
    if ROPE_FACTORS in left:
        views[ROPE_FACTORS] = View(take(ROPE_FACTORS, config.head_dim // 2), (config.head_dim // 2,))
    if left:
        raise Unsupported(f"its tensor {quote(next(iter(left)))} is no part of a {config.model_type} model")
    return views


def _modules(config: PreTrainedConfig) -> Iterator[_Module]:
    yield _Module("token_embd", "model.embed_tokens", (config.vocab_size, config.hidden_size))
    yield _Module("output_norm", "model.norm", (config.hidden_size,))
    if not config.tie_word_embeddings:
        yield _Module("output", "lm_head", (config.vocab_size, config.hidden_size))
    for index in range(config.num_hidden_layers):
        for module in _layer(config):
            yield module._replace(stored=f"blk.{index}.{module.stored}", name=f"model.layers.{index}.{module.name}")


def _layer(config: PreTrainedConfig) -> Iterator[_Module]:
    kind, hidden, inner, size = config.model_type, config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
    interleaved = size if kind in INTERLEAVED else 0
    yield _Module("attn_norm", "input_layernorm", (hidden,))
    yield _Module("attn_q", "self_attn.q_proj", (queries, hidden), interleaved)
    yield _Module("attn_k", "self_attn.k_proj", (keys, hidden), interleaved)
    yield _Module("attn_v", "self_attn.v_proj", (keys, hidden))
    yield _Module("attn_output", "self_attn.o_proj", (hidden, queries))
    if kind in QK_NORMS:
        yield _Module("attn_q_norm", "self_attn.q_norm", (size,))
        yield _Module("attn_k_norm", "self_attn.k_norm", (size,))
    if kind == "gemma3_text":
        yield _Module("post_attention_norm", "post_attention_layernorm", (hidden,))
        yield _Module("ffn_norm", "pre_feedforward_layernorm", (hidden,))
        yield _Module("post_ffw_norm", "post_feedforward_layernorm", (hidden,))
    else:
        yield _Module("ffn_norm", "post_attention_layernorm", (hidden,))
    if kind in MIXTURES:
        yield _Module("ffn_gate_inp", ".".join(MIXTURES[kind][:2]), (config.num_local_experts, hidden))
    else:
        yield _Module("ffn_gate", "mlp.gate_proj", (inner, hidden))
        yield _Module("ffn_up", "mlp.up_proj", (inner, hidden))
        yield _Module("ffn_down", "mlp.down_proj", (hidden, inner))


def _experts(config: PreTrainedConfig) -> Iterator[tuple[str, str, tuple[int, int]]]:
    """The file stacks a layer's experts: each stack, the name of one with {} for its index, and one's shape."""
    if config.model_type not in MIXTURES:
        return
    module, _, *names = MIXTURES[config.model_type]
    hidden, inner = config.hidden_size, getattr(config, "moe_intermediate_size", config.intermediate_size)
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    for index in range(config.num_hidden_layers):
        for (stored, shape), name in zip(shapes.items(), names, strict=True):
            yield f"blk.{index}.ffn_{stored}_exps", f"model.layers.{index}.{module}.experts.{{}}.{name}.weight", shape
