"""Any causal model, through its own class in transformers. The same code serves every device.

The batch goes in as one packed row without a mask or a cache. The model's attention layers call `_attention`, which
hands their queries, keys and values to a backend that owns the paged KV cache.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol

import torch
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from tandem.workers.errors import one_line, quote
from tandem.workers.models.base import Batch, Span
from tandem.workers.models.ops import AttentionLayer
from tandem.workers.models.support import check_batch, refusal

IMPLEMENTATION = "tandem"
PROBE_TOKENS = 9
# Arguments of transformers' attention functions that change the result in ways that no backend follows.
UNSUPPORTED_ARGUMENTS = ("position_bias", "alibi", "indices", "block_indices", "head_mask")

# (layer, query [rows, heads, size], key and value [rows, kv_heads, size]) -> [rows, heads, size]
Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Cache(Protocol):
    blocks: int
    block_bytes: int

    def allocate(self, blocks: int) -> None: ...


class Backend(Protocol):
    """A device's part: the KV cache, attention over it, and any change to torch's arithmetic."""

    device: torch.device
    tolerance: float  # how far rounding alone may move the logits, relative to their standard deviation

    def make_kv_cache(self, layers: Sequence[AttentionLayer]) -> Cache: ...

    def torch_mode(self) -> AbstractContextManager[Any]:
        """Entered around each call of the model."""

    def attention(self, batch: Batch) -> Attend:
        """A function that stores a layer's keys and values for this batch, and attends."""


@dataclass(slots=True)
class _Route:
    """Where attention goes during a call. Each layer holds it: not every model passes keyword arguments down."""

    to: Callable[..., torch.Tensor] | None = None


class TransformersModel:
    recurrent_state = None

    def __init__(self, name: str, module: PreTrainedModel, backend: Backend, max_context: int) -> None:
        self._module, self._backend = module, backend
        self.device, self.max_context = backend.device, max_context
        self._route = _Route()
        for part in module.modules():
            part.tandem_route = self._route
        try:
            self._probe()
        except Exception as error:  # whatever a model's own code raises on a call that it was not written for
            raise refusal(name, module.config, one_line(error)) from error
        self.block_bytes = self.kv_cache.block_bytes

    def allocate(self, blocks: int) -> None:
        self.kv_cache.allocate(blocks)

    def forward(self, batch: Batch) -> torch.Tensor:
        check_batch(batch, self.vocab_size, self.max_context, self.kv_cache.blocks)
        attend, layers = self._backend.attention(batch), count()

        def paged(_module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _: Any) -> torch.Tensor:
            size = value.shape[-1]  # latent attention has narrower values than keys
            value = value if size == key.shape[-1] else torch.nn.functional.pad(value, (0, key.shape[-1] - size))
            return attend(next(layers), query, key, value)[..., :size]

        return self._call(batch, paged)

    def _call(self, batch: Batch, attention: Callable[..., torch.Tensor] | None = None) -> torch.Tensor:
        self._route.to = attention
        ids, positions, rows = (
            torch.from_numpy(array).to(self.device, torch.int64)
            for array in (batch.token_ids, batch.positions, batch.logit_rows)
        )
        with torch.no_grad(), self._backend.torch_mode():
            output = self._module(ids[None], position_ids=positions[None], use_cache=False, logits_to_keep=rows)
        logits = output.logits[0]
        return (logits if len(logits) == len(rows) else logits[rows]).float().contiguous()

    def _probe(self) -> None:
        """Learn the layers from a call, and check on a few tokens that paging gives the model's own logits."""
        limit = self._module.config.get_text_config().vocab_size
        tokens = [(7 + 31 * index) % limit for index in range(min(PROBE_TOKENS, self.max_context))]
        whole = Batch.pack([Span(tokens, 0, [0], len(tokens))])
        expected = self._call(whole)
        self.vocab_size = expected.shape[1]
        if not expected.isfinite().all():
            raise ValueError("its logits are not finite, or it reads a linear layer's weight in a way of its own")
        layers: list[AttentionLayer] = []

        def record(module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: Any) -> Any:
            layers.append(_describe(module, query, key, options, self._module.config.get_text_config(), len(layers)))
            return query.new_zeros(*query.shape[:2], value.shape[-1])

        self._module.set_attn_implementation(IMPLEMENTATION)
        self._call(whole, record)
        if not layers:
            raise ValueError("its layers do not use transformers' attention interface")
        self.kv_cache = self._backend.make_kv_cache(layers)
        self.allocate(2)
        half = len(tokens) // 2
        self.forward(Batch.pack([Span(tokens[:half], 0, [0], 1)]))
        spans = [Span(tokens[::-1], 0, [1], 0), Span(tokens[half:], half, [0], len(tokens) - half)]
        error = (self.forward(Batch.pack(spans)) - expected[half:]).std() / expected[half:].std()
        if not error <= self._backend.tolerance:
            raise ValueError("its logits depend on more than its positions and its past keys and values")
        self.allocate(0)


def _describe(
    module: Any, query: torch.Tensor, key: torch.Tensor, options: dict[str, Any], config: PreTrainedConfig, index: int
) -> AttentionLayer:
    for argument in UNSUPPORTED_ARGUMENTS:
        if options.get(argument) is not None:
            raise ValueError(f"its attention takes {quote(argument)}")
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise ValueError("its attention is not causal")
    # Some models state their window only through the mask, which they build from these settings.
    kinds = getattr(config, "layer_types", None)
    window = getattr(config, "sliding_window", None) if not kinds or kinds[index] == "sliding_attention" else None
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
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Tensors come as [1, heads, rows, size], and go back as [1, rows, heads, size]."""
    if attention_mask is not None:
        raise ValueError("it builds an attention mask of its own")
    by_row = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return module.tandem_route.to(module, *by_row, options)[None].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)
