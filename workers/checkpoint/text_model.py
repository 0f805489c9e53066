"""The text model inside a multimodal checkpoint, as if it had been saved alone. Nothing else in it is read."""

import copy
import json
import re
from collections.abc import Collection
from pathlib import Path

from tandem.workers.checkpoint.hf_types import PreTrainedConfig

# On text alone, these compute exactly what their text model does. Not all do: PaliGemma's prompt is not causal.
MULTIMODAL = ("gemma3", "gemma4", "llama4", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl")
TEXT_NAMES = {
    r"^model\.language_model\.": "model.",
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
}


def text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    if config.model_type not in MULTIMODAL:
        return config
    text = _as_qwen3(config.text_config) if config.model_type == "qwen3_vl" else copy.deepcopy(config.text_config)
    for shared in ("tie_word_embeddings", "quantization_config"):
        if (value := getattr(config, shared, None)) is not None:
            setattr(text, shared, value)
    return text


def text_names(folder: Path, stored: Collection[str]) -> dict[str, str]:
    """The stored name of each of the text model's tensors, by the name that it has alone."""
    if json.loads((folder / "config.json").read_bytes()).get("model_type") not in MULTIMODAL:
        return {key: key for key in stored}
    renamed = {re.sub(old, new, key): key for key in stored for old, new in TEXT_NAMES.items() if re.match(old, key)}
    return renamed | {key: key for key in stored if not renamed or key.startswith("lm_head.")}


def _as_qwen3(text: PreTrainedConfig) -> PreTrainedConfig:
    """Qwen3-VL rotates by time, height and width. For text all three are the position, which makes it Qwen3."""
    from transformers import Qwen3Config

    settings = text.to_dict()
    del settings["model_type"]
    settings["rope_parameters"] = {k: v for k, v in settings["rope_parameters"].items() if not k.startswith("mrope")}
    return Qwen3Config(**settings)
