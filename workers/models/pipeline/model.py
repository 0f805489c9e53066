"""A split model as its engine sees it.

The engine is in the process of the last stage, so only hidden states travel, and never logits. `launch` sends a batch
through the earlier stages, and waiting for it runs the last. Meanwhile the earlier ones work on later batches.
"""

import logging
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError
from tandem.workers.models.base import Batch, ModelOutput, Part
from tandem.workers.models.pipeline.split import split_batch, stage_layers
from tandem.workers.models.pipeline.stage import Loaded, Stage
from tandem.workers.models.runner import Wait

log = logging.getLogger(__name__)

MICRO_BATCH_ROWS = {"cpu": 32, "cuda": 512}  # a pass of this many is bound by arithmetic, so a cut here costs nothing
MICRO_BATCHES_PER_STAGE = 2


class EarlierStages(Protocol):
    """The `Stage`s before the last, each in a process of its own. Each runs its calls in the order they were made."""

    def call(self, index: int, method: str, *arguments: Any) -> Any:
        """Start a call, and return a handle. A handle among the arguments stands for its call's result."""

    def result(self, handle: Any) -> Any:
        """Wait for the call. What it raised, or a call whose result it took, is raised here."""


class SplitModel:
    """A `Model`, and its own `Runner`."""

    recurrent_state = None

    def __init__(self, config: EngineConfig, earlier: EarlierStages | None, aux_layers: tuple[int, ...] = ()) -> None:
        self.depth = config.pipeline_parallel_size
        if earlier is None:
            raise StartupError(f"pipeline_parallel_size: stages need a server, as `tandem serve` (got {self.depth})")
        ranges = stage_layers(config)
        log.info("its stages have the layers %s", ", ".join(f"{each[0]} to {each[-1]}" for each in ranges))
        self._earlier, self._last = earlier, Stage(config)
        if len(set(fingerprints := self._on_all("fingerprint"))) > 1:
            raise StartupError(f"the model's files differ between its stages: their fingerprints are {fingerprints}")
        self._loaded: list[Loaded] = self._on_all("load", lambda index: [Part(ranges[index], aux_layers)])
        self.arithmetic = "; ".join(dict.fromkeys(loaded.arithmetic for loaded in self._loaded))
        last = self._last.target
        self.vocab_size, self.max_context, self.device = last.vocab_size, last.max_context, last.device
        self.block_bytes, self.expert_share = last.block_bytes, last.expert_share
        self.kv_cache = last.kv_cache  # type: ignore[attr-defined]  # a draft head takes its type

    def load_copy(self) -> "SplitCopy":
        self._on_all("load_copy")
        return SplitCopy(self)

    def spare_blocks(self, reserved: float = 0.0) -> float:
        """That the free memory of each earlier stage could hold, less `reserved` bytes."""
        free = self._on_all("free_bytes")
        return min((free[index] - reserved) / self._loaded[index].block_bytes for index in range(self.depth - 1))

    def allocate(self, blocks: int) -> None:
        self._on_all("allocate", lambda _: [blocks])

    def forward(self, batch: Batch) -> Tensor:
        return self.launch(batch)().logits

    def launch(self, batch: Batch, *, self_draft: bool = False) -> Wait:
        count = min(len(batch.token_ids) // MICRO_BATCH_ROWS[self.device.type], MICRO_BATCHES_PER_STAGE * self.depth)
        sent = [(each, self._send(each, self_draft)) for each in split_batch(batch.on_host(), count)]
        return lambda: _join([self._last.run(each, self._earlier.result(handle), self_draft) for each, handle in sent])

    def _send(self, batch: Batch, self_draft: bool) -> Any:
        handle = None
        for index in range(self.depth - 1):
            handle = self._earlier.call(index, "pass_on", batch, handle, self_draft)
        return handle

    def _on_all(self, method: str, arguments: Callable[[int], list[Any]] = lambda _: []) -> list[Any]:
        """Call a method of every stage at once."""
        handles = [self._earlier.call(index, method, *arguments(index)) for index in range(self.depth - 1)]
        own = getattr(self._last, method)(*arguments(self.depth - 1))
        return [*map(self._earlier.result, handles), own]


class SplitCopy:
    """The self draft of a split model. Each stage has the copy of its own layers, over its own KV cache."""

    block_bytes = 0
    recurrent_state = None

    def __init__(self, target: SplitModel) -> None:
        self._target = target
        self.vocab_size, self.max_context, self.device = target.vocab_size, target.max_context, target.device
        self.expert_share = target.expert_share

    def allocate(self, blocks: int) -> None:
        """The target's has done it."""

    def forward(self, batch: Batch) -> Tensor:
        return self._target.launch(batch, self_draft=True)().logits


def _join(outputs: list[ModelOutput]) -> ModelOutput:
    if len(outputs) == 1:
        return outputs[0]
    hidden = [output.hidden_states for output in outputs if output.hidden_states is not None]
    return ModelOutput(torch.cat([output.logits for output in outputs]), torch.cat(hidden) if hidden else None)
