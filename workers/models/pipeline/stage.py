"""One process's part of a split model: its layers, and their keys and values."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tandem.workers.checkpoint.fingerprint import fingerprint
from tandem.workers.config import EngineConfig
from tandem.workers.models.arithmetic import describe_arithmetic
from tandem.workers.models.base import BLOCK_SIZE, Batch, ModelOutput, Part
from tandem.workers.models.cuda.memory import needing_memory, spare_bytes
from tandem.workers.models.load import load_model
from tandem.workers.models.machine import free_ram
from tandem.workers.transfer import upload


class HiddenStates(NamedTuple):
    """What one stage gives the next, with every bit kept: those of the aux layers so far, and then its output."""

    data: NDArray[np.uint8]  # [rows, kept, bytes]; numpy has no bfloat16
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tensor.cpu().contiguous().view(torch.uint8).numpy(), tensor.dtype)

    def tensor(self) -> Tensor:
        return torch.tensor(self.data).view(self.dtype)  # a copy, since Ray's arrays are read-only


class Loaded(NamedTuple):
    block_bytes: int
    arithmetic: str


class Stage:
    """Its methods take and return only what can be pickled, apart from `run`."""

    def __init__(self, config: EngineConfig) -> None:
        self.device_name = ""  # known once it has loaded
        self.target: Any = None
        self._copy: Any = None
        self._config = config

    def fingerprint(self) -> str:
        return fingerprint(self._config.model)

    def load(self, part: Part) -> Loaded:
        config = self._config
        self.target = target = load_model(config.model, config, part=part)
        on_gpu = target.device.type == "cuda"
        self.device_name = f"cuda ({torch.cuda.get_device_properties(target.device).name})" if on_gpu else "cpu"
        return Loaded(target.block_bytes, describe_arithmetic(config, target))

    def load_copy(self) -> None:
        """The same layers of the self draft."""
        part = Part(self.target.part.layers)
        self._copy = load_model(self._config.model, self._config, self_draft=True, part=part)

    def free_bytes(self) -> int:
        """Of its own share of the device."""
        device, share = self.target.device, self._config.memory_share
        return spare_bytes(device, share) if device.type == "cuda" else int(share * free_ram())

    def allocate(self, blocks: int) -> None:
        with needing_memory(f"a KV cache of {blocks * BLOCK_SIZE} tokens", "lower --kv-cache-tokens or --memory-share"):
            self.target.allocate(blocks)
        if self._copy:
            self._copy.kv_cache.share(self.target.kv_cache)

    def run(self, batch: Batch, given: HiddenStates | None, self_draft: bool) -> ModelOutput:
        model = self._copy if self_draft else self.target
        with torch.no_grad():
            if given is None:
                return model.run(batch)
            hidden = given.tensor()
            output: ModelOutput = model.run(batch, hidden[:, -1].contiguous())
        if hidden.shape[1] == 1:
            return output
        own = [] if output.hidden_states is None else [output.hidden_states]
        return ModelOutput(output.logits, torch.cat([upload(hidden[:, :-1].contiguous(), model.device), *own], 1))

    def pass_on(self, batch: Batch, given: HiddenStates | None, self_draft: bool) -> HiddenStates:
        """`run`, in a stage before the last."""
        hidden = self.run(batch, given, self_draft).hidden_states
        assert hidden is not None
        return HiddenStates.of(hidden)
