"""Rotary position embeddings, from a transformers configuration."""

import torch

from tandem.workers.checkpoint.hf_types import PreTrainedConfig


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def is_supported(config: PreTrainedConfig) -> bool:
    """Whether the whole head is rotated, by angles that do not depend on the sequence's length."""
    rope = config.rope_parameters
    whole = rope.get("partial_rotary_factor", 1) == 1 and head_size(config) % 2 == 0
    return whole and rope.get("rope_type") in ("default", "linear", "llama3", "yarn")


def cos_sin_cache(config: PreTrainedConfig, positions: int) -> torch.Tensor:
    """[positions, head_size]: each position's cosines, then its sines, rounded as transformers rounds them."""
    rope, size = config.rope_parameters, head_size(config)
    if rope["rope_type"] == "default":
        frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    angles = torch.arange(positions).float()[:, None] * frequencies.float()
    return torch.cat([angles.cos(), angles.sin()], 1) * scale
