"""Our implementation of transformers' attention interface, and what it learns of a model's attention layers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedConfig

from tandem.workers.errors import quote
from tandem.workers.models.base import BLOCK_SIZE, Batch
from tandem.workers.models.ops import AttentionLayer

IMPLEMENTATION = "tandem"
# Arguments of transformers' attention functions that change the result in ways that no backend follows.
UNSUPPORTED_ARGUMENTS = ("position_bias", "alibi", "indices", "block_indices", "head_mask")

# (layer, query [rows, heads, size], key and value [rows, kv_heads, size]) -> [rows, heads, size]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
# (module, query, key, value, the options that the module passed) -> the same
Attention = Callable[[Any, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]


@dataclass
class AttentionCalls:
    """The calls of attention in one pass of a model, in order."""

    config: PreTrainedConfig
    layers: list[AttentionLayer] = field(default_factory=list)  # of the KV cache
    calls: list[tuple[int, int | None]] = field(default_factory=list)  # each one's layer, and its chunk size
    _stored: dict[Any, tuple[int, Tensor, Tensor]] = field(default_factory=dict)  # held, so no address is used again

    def record(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """A call with an earlier one's own keys, values and settings, as in Gemma 4's last layers, shares its layer."""
        kinds = getattr(self.config, "layer_types", None)
        kind = kinds[getattr(module, "layer_idx", len(self.calls))] if kinds else None
        layer = _describe(module, query, key, options, self.config, kind)
        settings = layer.heads, layer.scale, layer.window, layer.soft_cap, id(layer.sinks)
        identity = key.data_ptr(), value.data_ptr(), key.shape, settings
        index, *_ = self._stored.setdefault(identity, (len(self.layers), key, value))
        if index == len(self.layers):
            self.layers.append(layer)
        self.calls.append((index, self.config.attention_chunk_size if kind == "chunked_attention" else None))
        return query.new_zeros(*query.shape[:2], value.shape[-1])

    def paged(self, batch: Batch, attention: Callable[[Batch], Attend]) -> Attention:
        sizes, calls = {size for _, size in self.calls}, iter(self.calls)
        attends = {size: attention(_within_chunks(batch, size) if size else batch) for size in sizes}

        def attend(_module: Any, query: Tensor, key: Tensor, value: Tensor, _options: Any) -> Tensor:
            layer, chunk_size = next(calls)
            size = value.shape[-1]  # latent attention has narrower values than keys
            value = value if size == key.shape[-1] else torch.nn.functional.pad(value, (0, key.shape[-1] - size))
            return attends[chunk_size](layer, query, key, value)[..., :size]

        return attend


def _within_chunks(batch: Batch, size: int) -> Batch:
    """In chunked attention a token sees only its own chunk of `size` positions, so each is a sequence of its own."""
    chunks, positions = np.divmod(batch.positions, size)
    starts = np.union1d(batch.starts, np.flatnonzero(positions == 0)).astype(np.int32)
    spans = np.searchsorted(batch.starts, starts[:-1], "right") - 1
    columns = chunks[starts[:-1], None] * (size // BLOCK_SIZE) + np.arange(positions.max() // BLOCK_SIZE + 1)
    tables = batch.block_tables[spans[:, None], columns.clip(max=batch.block_tables.shape[1] - 1)]
    return Batch(batch.token_ids, positions, starts, np.ascontiguousarray(tables), batch.logit_rows)


def _describe(
    module: Any, query: Tensor, key: Tensor, options: dict[str, Any], config: PreTrainedConfig, kind: str | None
) -> AttentionLayer:
    for argument in UNSUPPORTED_ARGUMENTS:
        if options.get(argument) is not None:
            raise ValueError(f"its attention takes {quote(argument)}")
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise ValueError("its attention is not causal")
    # Some models state their window only through the mask, which they build from these settings.
    window = getattr(config, "sliding_window", None) if kind in (None, "sliding_attention") else None
    sinks = options.get("s_aux", options.get("sinks"))
    return AttentionLayer(
        heads=query.shape[1],
        kv_heads=key.shape[1],
        head_size=query.shape[2],
        scale=options.get("scaling") or query.shape[2] ** -0.5,
        window=options.get("sliding_window") or window or None,
        soft_cap=options.get("softcap"),
        sinks=None if sinks is None else sinks.detach().float().contiguous(),
    )


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Tensors come as [1, heads, rows, size], and go back as [1, rows, heads, size]."""
    if attention_mask is not None:
        raise ValueError("it builds an attention mask of its own")
    by_row = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return module.tandem_route.attention(module, *by_row, options)[None].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)
