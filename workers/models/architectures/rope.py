"""Rotary position embeddings, from a transformers configuration."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tandem.workers.checkpoint.hf_types import PreTrainedConfig


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def is_supported(config: PreTrainedConfig, layer_type: str | None = None) -> bool:
    """Whether the whole head is rotated, by angles that do not depend on the sequence's length."""
    rope = _parameters(config, layer_type)
    whole = rope.get("partial_rotary_factor", 1) == 1 and head_size(config) % 2 == 0
    return whole and rope.get("rope_type") in ("default", "linear", "llama3", "yarn")


def cos_sin_cache(config: PreTrainedConfig, positions: int, layer_type: str | None = None) -> torch.Tensor:
    """[positions, head_size]: each position's cosines, then its sines, of angles rounded as in transformers."""
    rope, size = _parameters(config, layer_type), head_size(config)
    with _ExactPowers():
        if rope["rope_type"] == "default":
            frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
        else:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
    if divisors := getattr(config, "rope_frequency_factors", None):  # how a GGUF file states Llama 3's scaling
        frequencies = frequencies / torch.tensor(divisors)
    angles = (torch.arange(positions).float()[:, None] * frequencies.float()).double()
    return torch.cat([angles.cos().float(), angles.sin().float()], 1) * scale


class _ExactPowers(TorchFunctionMode):
    """torch's float32 powers, cosines and sines differ from chip to chip. Those rounded from float64 do not."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__rpow__":
            return func(args[0].double(), args[1]).float()
        return func(*args, **(kwargs or {}))


def _parameters(config: PreTrainedConfig, layer_type: str | None) -> dict[str, Any]:
    """`layer_type` is for a model that has a set of them for each type of layer."""
    return config.rope_parameters[layer_type] if layer_type else config.rope_parameters
