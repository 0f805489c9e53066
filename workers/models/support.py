"""What every path refuses: models that it cannot compute exactly, and batches that reach out of bounds."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from tandem.workers.checkpoint.folder import FolderCheckpoint
from tandem.workers.checkpoint.hf_types import PreTrainedConfig
from tandem.workers.checkpoint.quantization import method_of
from tandem.workers.errors import StartupError, quote
from tandem.workers.models.base import BLOCK_SIZE, Batch
from tandem.workers.models.recurrent.mixers import MIXERS

ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention")
STATELESS_LAYERS = ("mlp", "moe")
RECURRENT_LAYER = "linear_attention"
REFUSED_LAYERS = {
    RECURRENT_LAYER: "whose recurrence no kernel here computes",
    **dict.fromkeys(
        ("indexed_attention", "deepseek_sparse_attention"), "which attend only to the tokens that an indexer picks"
    ),
}
LENGTH_DEPENDENT_SCALINGS = ("dynamic", "longrope")


def read_config(name: str, folder: Path) -> PreTrainedConfig:
    config = FolderCheckpoint(name, folder).config
    check_config(name, config)
    return config


def check_config(name: str, config: PreTrainedConfig) -> None:
    if reason := _unsupported_feature(config):
        raise refusal(name, config, reason)
    method_of(name, config.to_dict())


def check_batch(batch: Batch, vocab_size: int, max_context: int, blocks: int) -> None:
    """Kernels check no bounds, so an index that is out of range must stop here."""
    reach = min(max_context, batch.block_tables.shape[1] * BLOCK_SIZE)
    token_ids = batch.token_ids
    if batch.pending is not None and token_ids.min() >= -batch.pending.shape[0]:
        token_ids = np.maximum(token_ids, 0)
    for name, values, limit in (
        ("token id", token_ids, vocab_size),
        ("position", batch.positions, reach),
        ("block", batch.block_tables, blocks),
        ("logit row", batch.logit_rows, len(batch.token_ids)),
    ):
        if values.dtype != np.int32 or not values.flags.c_contiguous:
            raise ValueError(f"each {name} must be an int32 of a contiguous array")
        if values.size and values.view(np.uint32).max() >= limit:
            offending = values.min() if values.min() < 0 else values.max()
            raise ValueError(f"{name} {offending} is outside 0 to {limit - 1}")


def with_pending(token_ids: Tensor, pending: Tensor) -> Tensor:
    """A batch's token ids on the device, with each negative one replaced by its token in `Batch.pending`."""
    return token_ids.where(token_ids >= 0, pending.index_select(0, (-1 - token_ids).clamp_min_(0)))


def refusal(name: str, config: PreTrainedConfig, reason: str) -> StartupError:
    return StartupError(f"model {quote(name)} ({config.model_type}) is not supported: {reason}; see docs/models.md")


def _unsupported_feature(config: PreTrainedConfig) -> str | None:
    text = config.get_text_config()
    if getattr(config, "is_encoder_decoder", False):
        return "it is an encoder-decoder model, not a causal one"
    if reason := _unsupported_layers(text):
        return reason
    for layer in text.per_layer_config if text.is_heterogeneous else [text]:
        heads, kv_heads = getattr(layer, "num_attention_heads", None), getattr(layer, "num_key_value_heads", None)
        if isinstance(heads, int) and isinstance(kv_heads, int) and heads % kv_heads:
            return f"its {heads} heads cannot share {kv_heads} key-value heads equally"
    rope: dict[str, Any] = getattr(text, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") in LENGTH_DEPENDENT_SCALINGS:
            return f"its rotary scaling {quote(parameters['rope_type'])} changes with the length of the sequence"
    return None


def _unsupported_layers(text: PreTrainedConfig) -> str | None:
    kinds = getattr(text, "layer_types", None) or ()
    known = {*ATTENTION_LAYERS, *STATELESS_LAYERS, *([RECURRENT_LAYER] if text.model_type in MIXERS else [])}
    if unknown := [kind for kind in kinds if kind not in known]:
        return f"it has layers of type {quote(unknown[0])}, {REFUSED_LAYERS.get(unknown[0], 'which cannot be paged')}"
    if kinds and not set(kinds) & set(ATTENTION_LAYERS):
        return "it has no attention layer"
    size = getattr(text, "attention_chunk_size", None)
    if (size or "chunked_attention" in kinds) and (text.model_type != "llama4_text" or not size or size % BLOCK_SIZE):
        return f"it has chunked attention, which runs only for Llama 4, with chunks of whole {BLOCK_SIZE}-token blocks"
    return None
