"""A model's class in transformers, built from its config alone, and what is refused on sight of it."""

import copy

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from tandem.workers.errors import one_line
from tandem.workers.models.support import refusal


def build_without_weights(name: str, config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """The model on the meta device, or `StartupError`."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise refusal(name, config, "transformers has no causal language model for it")
    try:
        with torch.device("meta"):
            module = AutoModelForCausalLM.from_config(
                copy.deepcopy(config),
                dtype=dtype,
                trust_remote_code=False,
                attn_implementation="eager",
                experts_implementation="eager",
            )
    except Exception as error:  # transformers has no one type for a model that it cannot build
        raise refusal(name, config, f"transformers cannot build it from its config ({one_line(error)})") from None
    if reason := _unsupported_attention(module):
        raise refusal(name, config, reason)
    return module


def _unsupported_attention(module: PreTrainedModel) -> str | None:
    if not module._can_set_attn_implementation():
        if not getattr(module.config.get_text_config(), "num_attention_heads", None):
            return "it is recurrent, in a way that no kernel here computes"
        return "it does not use transformers' attention interface"
    causal = [part.is_causal for part in module.modules() if hasattr(part, "is_causal")]
    return "its attention is not causal" if causal and not any(causal) else None
