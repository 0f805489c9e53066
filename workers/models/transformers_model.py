"""Any causal model, through its own class in transformers. The same code serves every device.

The batch goes in as one packed row without a mask or a cache. The model's attention layers hand their queries, keys and
values to a backend that owns the paged KV cache, and its recurrent layers hand their inputs to `StateSlots`.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from transformers import PreTrainedModel
from transformers.utils import logging

from tandem.workers.checkpoint.model_info import expert_share_of
from tandem.workers.errors import one_line
from tandem.workers.models.base import WHOLE, Batch, ModelOutput, Part, Span, StatePlan
from tandem.workers.models.ops import AttentionLayer
from tandem.workers.models.recurrent.mixers import Mixer, mixers_of
from tandem.workers.models.recurrent.scan_layout import ScanLayout
from tandem.workers.models.recurrent.state import RecurrentLayer, Scan, StateSlots
from tandem.workers.models.support import check_batch, refusal, with_pending
from tandem.workers.models.transformers_attention import IMPLEMENTATION, Attend, Attention, AttentionCalls
from tandem.workers.transfer import upload

PROBE_TOKENS = 9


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

    def scan(self, layer: RecurrentLayer) -> Scan: ...


@dataclass(slots=True)
class _Route:
    """What the layers need during a call. Each holds it: not every model passes keyword arguments down."""

    attention: Attention | None = None
    layout: ScanLayout | None = None


class TransformersModel:
    def __init__(
        self, name: str, module: PreTrainedModel, backend: Backend, max_context: int, part: Part = WHOLE
    ) -> None:
        """It always has all its layers, so `part` only asks for hidden states."""
        self._module, self._backend, self.part = module, backend, part
        self._kept: list[torch.Tensor] = []  # by the last call
        self.device, self.max_context = backend.device, max_context
        self.recurrent_state: StateSlots | None = None
        self._attention = AttentionCalls(module.config.get_text_config())
        self._route = _Route()
        for each in module.modules():
            each.tandem_route = self._route
        try:
            self._keep_hidden_states()
            self._probe()
        except Exception as error:  # whatever a model's own code raises on a call that it was not written for
            raise refusal(name, module.config, one_line(error)) from error
        self.block_bytes, self.expert_share = self.kv_cache.block_bytes, expert_share_of(module.config)

    def allocate(self, blocks: int) -> None:
        self.kv_cache.allocate(blocks)

    def forward(self, batch: Batch) -> torch.Tensor:
        check_batch(batch, self.vocab_size, self.max_context, self.kv_cache.blocks)
        if state := self.recurrent_state:
            self._route.layout = ScanLayout.of(batch, state.taps, state.slots, self.device)
        return self._call(batch, self._attention.paged(batch, self._backend.attention))

    def run(self, batch: Batch, hidden: None = None) -> ModelOutput:
        logits = self.forward(batch)
        return ModelOutput(logits, torch.stack(self._kept, 1) if self._kept else None)

    def _keep_hidden_states(self) -> None:
        """The class's own `output_hidden_states` would keep all layers', and has the last only after its norm."""
        if not self.part.aux_layers:
            return
        text = self._module.config.get_text_config()
        lists = (each for each in self._module.modules() if isinstance(each, torch.nn.ModuleList))
        if not (layers := next((each for each in lists if len(each) == text.num_hidden_layers), None)):
            raise ValueError("it has no list of layers from which a draft head could read hidden states")

        def keep(values: Any) -> None:
            hidden = values[0] if isinstance(values, tuple) else values
            if hidden.dim() != 3 or hidden.shape[2] != text.hidden_size:
                raise ValueError("its layers pass on more than the one hidden state that a draft head reads")
            self._kept.append(hidden[0].clone())

        for index in self.part.aux_layers:
            if index < len(layers):
                layers[index].register_forward_pre_hook(
                    lambda _, args, kwargs: keep(args or kwargs["hidden_states"]), with_kwargs=True
                )
            else:
                layers[-1].register_forward_hook(lambda _, args, output: keep(output))

    def _call(self, batch: Batch, attention: Attention | None = None) -> torch.Tensor:
        self._route.attention, self._kept = attention, []
        ids, positions, rows = (
            upload(array, self.device, torch.int64) for array in (batch.token_ids, batch.positions, batch.logit_rows)
        )
        if batch.pending is not None:
            ids = with_pending(ids, batch.pending)
        with torch.no_grad(), self._backend.torch_mode():
            output = self._module(ids[None], position_ids=positions[None], use_cache=False, logits_to_keep=rows)
        logits = output.logits[0]
        return (logits if len(logits) == len(rows) else logits[rows]).float().contiguous()

    def _probe(self) -> None:
        """Learn the layers from a call, and check on a few tokens that paging gives the model's own logits."""
        limit = self._module.config.get_text_config().vocab_size
        tokens = [(7 + 31 * index) % limit for index in range(min(PROBE_TOKENS, self.max_context))]
        whole = Batch.pack([Span(tokens, 0, [0], len(tokens))])
        with _without_warnings():  # that the class's own recurrence is slow, which runs only here
            expected = self._call(whole)
        self.vocab_size = expected.shape[1]
        if not expected.isfinite().all():
            raise ValueError("its logits are not finite, or it reads a linear layer's weight in a way of its own")
        self._module.set_attn_implementation(IMPLEMENTATION)
        self._call(whole, self._attention.record)
        if not self._attention.layers:
            raise ValueError("its layers do not use transformers' attention interface")
        self.kv_cache = self._backend.make_kv_cache(self._attention.layers)
        self._replace_recurrent_layers()
        self._allocate_both(2)
        half = len(tokens) // 2
        self.forward(Batch.pack([Span(tokens[:half], 0, [0], 1, StatePlan(saves=[(1, 0)]))]))
        spans = [Span(tokens[::-1], 0, [1], 0), Span(tokens[half:], half, [0], len(tokens) - half, StatePlan(1, 0))]
        error = (self.forward(Batch.pack(spans)) - expected[half:]).std() / expected[half:].std()
        if not error <= self._backend.tolerance:
            raise ValueError("its logits depend on more than its positions and its past keys and values")
        self._allocate_both(0)

    def _allocate_both(self, count: int) -> None:
        self.allocate(count)
        if self.recurrent_state:
            self.recurrent_state.allocate(count)

    def _replace_recurrent_layers(self) -> None:
        mixers = mixers_of(self._module)
        if layers := [mixer.describe() for mixer in mixers]:
            self.recurrent_state = StateSlots(layers, list(map(self._backend.scan, layers)), self.device)
        for index, mixer in enumerate(mixers):
            mixer.module.forward = partial(self._run_mixer, mixer, index)

    def _run_mixer(self, mixer: Mixer, index: int, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        state, layout = self.recurrent_state, self._route.layout
        assert state
        assert layout
        return mixer.forward(hidden_states, partial(state.run, index, layout=layout))


@contextmanager
def _without_warnings() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
