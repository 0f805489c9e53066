"""The Llama family's architecture, read from a transformers configuration. It knows of no device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from tandem.workers.checkpoint.weights import Weights

FAMILY = ("llama", "mistral", "qwen2", "qwen3")
FIXED_SCALINGS = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True, eq=False)
class Llama:
    vocab_size: int
    width: int
    inner: int  # width of the gated network
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    tied: bool  # the head is the embedding table, unless the checkpoint has one of its own
    head_norms: bool  # queries and keys pass an RMS norm per head
    windows: tuple[int | None, ...]  # per layer: tokens that a query sees, itself included
    frequencies: torch.Tensor  # [head_size / 2]: radians per position
    amplitude: float  # of the rotation

    @classmethod
    def read(cls, config: PreTrainedConfig) -> Llama | None:
        """None for any model that these fields do not describe exactly."""
        if config.model_type not in FAMILY or config.hidden_act != "silu":
            return None
        rope = config.rope_parameters
        if rope.get("rope_type") not in FIXED_SCALINGS or rope.get("partial_rotary_factor", 1) != 1:
            return None
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        if head_size % 2:
            return None
        if rope["rope_type"] == "default":
            frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size)
            amplitude = 1.0
        else:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        return cls(
            vocab_size=config.vocab_size,
            width=config.hidden_size,
            inner=config.intermediate_size,
            layers=config.num_hidden_layers,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads or config.num_attention_heads,
            head_size=head_size,
            epsilon=float(config.rms_norm_eps),
            tied=bool(config.tie_word_embeddings),
            head_norms=config.model_type == "qwen3",
            windows=_windows(config),
            frequencies=frequencies,
            amplitude=amplitude,
        )

    def table_names(self, weights: Weights) -> tuple[str, str]:
        """The layers that hold the embedding and the head. A tied pair may be stored under either name, or both."""
        names = ("model.embed_tokens", "lm_head")
        stored = [name for name in names if f"{name}.weight" in weights]
        if not self.tied or not stored:
            return names
        first, last = (weights.read(f"{name}.weight", self.vocab_size, self.width) for name in (stored[0], stored[-1]))
        return (stored[0], stored[0]) if len(stored) == 1 or torch.equal(first, last) else names

    def turns(self, positions: int) -> torch.Tensor:
        """[positions, head_size]: each position's cosines, then its sines, rounded as transformers rounds them."""
        angles = torch.arange(positions).float()[:, None] * self.frequencies.float()
        return torch.cat([angles.cos(), angles.sin()], 1) * self.amplitude


def _windows(config: PreTrainedConfig) -> tuple[int | None, ...]:
    if config.model_type in ("qwen2", "qwen3"):
        return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)
    return (config.sliding_window if config.model_type == "mistral" else None,) * config.num_hidden_layers
