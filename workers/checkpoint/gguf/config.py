"""From a GGUF file's metadata to the transformers configuration that describes the same computation."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tandem.workers.checkpoint.gguf.header import Damaged, Header, Unsupported
from tandem.workers.errors import explain, quote

# llama.cpp's name for each architecture, and transformers'. Mistral and Mixtral files say "llama".
MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "smollm3": "smollm3",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "gemma3": "gemma3_text",
}
MAX_CONTEXT = 2**22
GEMMA3_27B_LAYERS = 62

Size = Annotated[int, Field(gt=0, le=2**20)]
Positive = Annotated[float, Field(gt=0)]


class Hyperparameters(BaseModel):
    """The keys that start with the architecture's name, without it and with underscores for dots."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    block_count: Annotated[int, Field(gt=0, le=2**10)]
    context_length: Annotated[int, Field(gt=1, le=MAX_CONTEXT)]
    embedding_length: Size
    feed_forward_length: Size
    attention_head_count: Size
    attention_head_count_kv: Size | None = None
    attention_key_length: Size | None = None
    attention_value_length: Size | None = None
    attention_layer_norm_rms_epsilon: Positive
    attention_causal: bool = True
    attention_scale: float = 0
    attention_sliding_window: Annotated[int, Field(ge=0, le=MAX_CONTEXT)] = 0
    attention_sliding_window_pattern: Size | list[bool] = 6
    rope_dimension_count: Size | None = None
    rope_freq_base: Annotated[float, Field(gt=1)] = 10_000
    rope_freq_base_swa: Annotated[float, Field(gt=1)] = 10_000
    rope_scale_linear: Annotated[float, Field(ge=0)] = 0
    rope_scaling_type: Literal["none", "linear", "yarn", "longrope"] = "linear"
    rope_scaling_factor: Annotated[float, Field(ge=0)] = 0
    rope_scaling_original_context_length: Annotated[int, Field(ge=0)] = 0
    rope_scaling_finetuned: bool = True
    rope_scaling_attn_factor: Positive = 1
    rope_scaling_yarn_log_multiplier: float = 0
    rope_scaling_yarn_attn_factor: Positive | None = None
    rope_scaling_yarn_beta_fast: Positive | None = None
    rope_scaling_yarn_beta_slow: Positive | None = None
    expert_count: Annotated[int, Field(ge=0, le=2**10)] = 0
    expert_used_count: Annotated[int, Field(ge=0)] = 0
    expert_feed_forward_length: Size | None = None
    embedding_scale: Positive = 1
    residual_scale: Positive = 1
    logit_scale: Positive = 1
    final_logit_softcapping: Annotated[float, Field(ge=0)] = 0
    pooling_type: int = 0

    @property
    def head_size(self) -> int:
        return self.attention_key_length or self.embedding_length // self.attention_head_count


def config_values(header: Header) -> dict[str, Any]:
    """The arguments of `AutoConfig.for_model`."""
    architecture = _architecture(header.metadata)
    sizes = _hyperparameters(header.metadata, architecture)
    if not (embedding := header.tensors.get("token_embd.weight")):
        raise Damaged("it lacks the tensor 'token_embd.weight'")
    values = {
        "model_type": MODEL_TYPES[architecture],
        "vocab_size": embedding.rows,
        "hidden_size": sizes.embedding_length,
        "intermediate_size": sizes.feed_forward_length,
        "num_hidden_layers": sizes.block_count,
        "num_attention_heads": sizes.attention_head_count,
        "num_key_value_heads": sizes.attention_head_count_kv or sizes.attention_head_count,
        "head_dim": sizes.head_size,
        "max_position_embeddings": sizes.context_length,
        "rms_norm_eps": sizes.attention_layer_norm_rms_epsilon,
        "rope_parameters": _rope(sizes),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if architecture.startswith("granite"):
        values |= _granite(sizes)
    elif sizes.attention_scale:
        raise Unsupported(f"it sets an attention scale, which only Granite has ({sizes.attention_scale})")
    if architecture == "gemma3":
        values |= _gemma3(sizes)
    if sizes.expert_count or architecture.endswith("moe"):
        values |= _experts(sizes, architecture)
    if values["model_type"] == "llama" and sizes.embedding_length % sizes.attention_head_count:
        values |= {"model_type": "mistral", "sliding_window": None}  # the same model, and transformers allows it
    return values


def _architecture(metadata: dict[str, Any]) -> str:
    architecture, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    if kind == "adapter":
        raise Unsupported("it is a LoRA adapter, not a whole model: merge it into its base with llama-export-lora")
    if kind == "mmproj" or architecture == "clip":
        raise Unsupported("it is a projector for images or sound: name the language model's own file")
    if not isinstance(architecture, str):
        raise Damaged("it names no architecture")
    if architecture not in MODEL_TYPES:
        raise Unsupported(f"its architecture is {quote(architecture)}, and not one of {', '.join(MODEL_TYPES)}")
    return architecture


def _hyperparameters(metadata: dict[str, Any], architecture: str) -> Hyperparameters:
    prefix = f"{architecture}."
    own = {key[len(prefix) :].replace(".", "_"): value for key, value in metadata.items() if key.startswith(prefix)}
    for key in ("feed_forward_length", "attention_head_count", "attention_head_count_kv"):
        if isinstance(own.get(key), list):
            raise Unsupported(f"its {key} is given layer by layer")
    try:
        sizes = Hyperparameters.model_validate(own)
    except ValidationError as error:
        raise Damaged(explain(error, architecture)) from None
    if not sizes.attention_causal or sizes.pooling_type > 0:
        raise Unsupported("it is an embedding or ranking model, not a causal one")
    for size, what in ((sizes.attention_value_length, "values have"), (sizes.rope_dimension_count, "rotation has")):
        if size not in (None, sizes.head_size):
            raise Unsupported(f"its keys have {sizes.head_size} dimensions, and its {what} {size}")
    if sizes.head_size % 2 or not sizes.head_size:
        raise Unsupported(f"its heads have {sizes.head_size} dimensions, which cannot be rotated in pairs")
    return sizes


def _rope(sizes: Hyperparameters) -> dict[str, Any]:
    kind, factor = sizes.rope_scaling_type, sizes.rope_scaling_factor or sizes.rope_scale_linear or 1
    if kind == "longrope":
        raise Unsupported("its rotary scaling 'longrope' changes with the length of the sequence")
    if sizes.rope_scaling_attn_factor != 1 or sizes.rope_scaling_yarn_log_multiplier:
        raise Unsupported("its rotary scaling has an attn_factor or a yarn_log_multiplier")
    if kind == "none" or factor == 1:
        return {"rope_type": "default", "rope_theta": float(sizes.rope_freq_base)}
    rope = {"rope_type": kind, "rope_theta": float(sizes.rope_freq_base), "factor": factor}
    if kind == "yarn":
        yarn = {
            "original_max_position_embeddings": sizes.rope_scaling_original_context_length or sizes.context_length,
            "attention_factor": sizes.rope_scaling_yarn_attn_factor,
            "beta_fast": sizes.rope_scaling_yarn_beta_fast,
            "beta_slow": sizes.rope_scaling_yarn_beta_slow,
        }
        rope |= {key: value for key, value in yarn.items() if value}
    return rope


def _granite(sizes: Hyperparameters) -> dict[str, Any]:
    if not sizes.rope_scaling_finetuned:  # llama.cpp's mark for a Granite without positions
        raise Unsupported("it is a Granite without rotary positions")
    return {
        "attention_multiplier": sizes.attention_scale or sizes.head_size**-0.5,
        "embedding_multiplier": float(sizes.embedding_scale),
        "residual_multiplier": float(sizes.residual_scale),
        "logits_scaling": float(sizes.logit_scale),
    }


def _gemma3(sizes: Hyperparameters) -> dict[str, Any]:
    """The file does not hold the scale of the queries. Only the largest model's is not the size of a head."""
    pattern, layers = sizes.attention_sliding_window_pattern, sizes.block_count
    slides = [(layer + 1) % pattern > 0 for layer in range(layers)] if isinstance(pattern, int) else pattern
    if len(slides) != layers:
        raise Damaged(f"it has {layers} layers, and a sliding window pattern for {len(slides)}")
    window, width = sizes.attention_sliding_window, sizes.embedding_length // sizes.attention_head_count
    return {
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
        "sliding_window": window or sizes.context_length,
        "query_pre_attn_scalar": width if layers == GEMMA3_27B_LAYERS else sizes.head_size,
        "final_logit_softcapping": sizes.final_logit_softcapping or None,
        "rope_parameters": {
            "full_attention": _rope(sizes),
            "sliding_attention": {"rope_type": "default", "rope_theta": float(sizes.rope_freq_base_swa)},
        },
    }


def _experts(sizes: Hyperparameters, architecture: str) -> dict[str, Any]:
    count, used = sizes.expert_count, sizes.expert_used_count
    if not 0 < used <= count:
        raise Damaged(f"it uses {used} of {count} experts")
    values = {"num_experts_per_tok": used, "num_local_experts": count}
    if architecture == "qwen3moe":
        size = sizes.expert_feed_forward_length or sizes.feed_forward_length // used
        return values | {"moe_intermediate_size": size, "norm_topk_prob": True}
    if architecture == "llama":
        return values | {"model_type": "mixtral", "sliding_window": None}
    if architecture.startswith("granite"):
        return values | {"model_type": "granitemoe"}
    raise Unsupported(f"it has experts, and its architecture is {architecture}")
