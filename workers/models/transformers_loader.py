"""A checkpoint as an instance of its own class in transformers."""

import copy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from tandem.workers.checkpoint.text_model import TEXT_NAMES
from tandem.workers.errors import StartupError, one_line, quote
from tandem.workers.models.support import refusal
from tandem.workers.models.transformers_llama4 import adapt_llama4


def load_module(name: str, folder: Path, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """The model in its own class, on the CPU. Its constants are float32 whatever its weights are."""
    try:
        module, report = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            key_mapping=TEXT_NAMES if config.get_text_config() is config else None,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
    except Exception as error:  # transformers has no one type for a model that it cannot build
        raise refusal(name, config, f"transformers cannot load it as a causal model ({one_line(error)})") from None
    if missing := sorted(report["missing_keys"]):
        raise StartupError(f"model {quote(name)} lacks the tensor {missing[0]}: its weights do not fit config.json")
    if config.model_type == "llama4_text":
        adapt_llama4(module)
    for part in module.modules():
        _restore_constants(module, part)
    return module.eval().requires_grad_(False)


def _restore_constants(model: PreTrainedModel, part: torch.nn.Module) -> None:
    """Compute again what was rounded to 16 bits when the model was built, such as Gemma's embedding scale."""
    buffers = {name: part._buffers[name] for name in part._non_persistent_buffers_set}
    rounded = {n: b.float() for n, b in buffers.items() if b is not None and b.is_floating_point() and b.itemsize < 4}
    if rounded:
        blank = copy.copy(part)  # without weights, so that initialising it cannot touch them
        blank._modules = {}
        blank._parameters = {
            n: p if p is None else torch.nn.Parameter(p.to("meta")) for n, p in part._parameters.items()
        }
        blank._buffers = {n: b if b is None else b.clone() for n, b in part._buffers.items()} | rounded
        model._init_weights(blank)
        part._buffers.update(rounded)
