"""What is refused on sight of a model's class in transformers, which is built here without any weights."""

import copy

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from tandem.workers.errors import one_line


def unsupported_class(config: PreTrainedConfig) -> str | None:
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return "transformers has no causal language model for it"
    try:
        with torch.device("meta"):
            module = AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager")  # type: ignore[no-untyped-call]
    except Exception as error:  # transformers has no one type for a model that it cannot build
        return f"transformers cannot build it from its config.json ({one_line(error)})"
    if not module._can_set_attn_implementation():
        if not getattr(config.get_text_config(), "num_attention_heads", None):
            return "it is recurrent, in a way that no kernel here computes"
        return "it does not use transformers' attention interface"
    causal = [part.is_causal for part in module.modules() if hasattr(part, "is_causal")]
    return "its attention is not causal" if causal and not any(causal) else None
