"""An architecture on a CPU, as one native program."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tandem.workers.models.base import Batch, ModelOutput
from tandem.workers.models.cpu.jit.memory import round_up, zeros
from tandem.workers.models.cpu.jit.program import Program
from tandem.workers.models.cpu.kernels.vector_math import FloatType
from tandem.workers.models.cpu.kv_cache import KVCache
from tandem.workers.models.cpu.ops import CpuOps
from tandem.workers.models.cpu.packer import Packer
from tandem.workers.models.ops import Architecture
from tandem.workers.models.support import check_batch


class CpuModel:
    device = torch.device("cpu")
    recurrent_state = None

    def __init__(
        self, architecture: Architecture, packer: Packer, max_context: int, kv_type: FloatType = FloatType.FLOAT32
    ) -> None:
        self.architecture = architecture
        self.vocab_size, self.max_context, self.part = architecture.vocab_size, max_context, architecture.part
        self.kv_cache = KVCache(architecture.attention_layers, packer.threads.size, kv_type)
        self.block_bytes, self.expert_share = self.kv_cache.block_bytes, architecture.expert_share
        self._program = Program(packer.chip, packer.threads)
        ops = CpuOps(self._program, self.kv_cache)
        hidden = architecture.forward(ops)
        self._logits = architecture.compute_logits(ops, hidden) if architecture.has_head else None
        if self._logits:
            del ops.row_bytes[self._logits.buffer]  # each pass gets new logits, which its caller keeps
        self._input, self._kept, self._kept_size = ops.input, ops.kept, ops.kept_size
        self._row_bytes, self.weight_bytes, self._mixtures = ops.row_bytes, ops.weight_bytes, ops.mixtures
        self._capacity = 0
        self._buffers: dict[str, NDArray[np.uint8]] = {}
        self._addresses: dict[str, int] = {}

    @property
    def bytes_read(self) -> int:
        """The weights that the last pass read. Of a mixture, more rows read more than one row's `weight_bytes`."""
        return self.weight_bytes + sum(experts.bytes_read - experts.nbytes for experts in self._mixtures)

    def allocate(self, blocks: int) -> None:
        self.kv_cache.allocate(blocks)

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.run(batch).logits

    def run(self, batch: Batch, hidden: torch.Tensor | None = None) -> ModelOutput:
        check_batch(batch, self.vocab_size, self.max_context, self.kv_cache.blocks)
        rows, wanted = len(batch.token_ids), len(batch.logit_rows)
        if rows > self._capacity:
            self._reserve(rows)
        arrays: dict[str, NDArray[Any]] = {"token_ids": batch.token_ids, "logit_rows": batch.logit_rows}
        logits = np.empty((wanted, self._logits.width) if self._logits else (0, self.vocab_size), np.float32)
        if self._logits:
            arrays[self._logits.buffer] = logits
        if self._input:
            if hidden is None or len(hidden) != rows:
                raise ValueError(f"this part of the model needs hidden states for its {rows} rows")
            arrays[self._input.buffer] = padded = np.zeros((rows, self._input.width), np.float32)
            padded[:, : hidden.shape[1]] = hidden.numpy()
        arrays |= {each.buffer: np.empty((rows, each.width), np.float32) for each in self._kept}
        parameters = self.kv_cache.parameters(batch) | self._addresses | {"rows": rows, "wanted": wanted}
        parameters |= {name: array.ctypes.data for name, array in arrays.items()}
        self._program.run(parameters, work=rows * self.weight_bytes // 2)
        kept = [arrays[each.buffer][:, : self._kept_size] for each in self._kept]
        return ModelOutput(
            torch.from_numpy(np.ascontiguousarray(logits[:, : self.vocab_size])),
            torch.from_numpy(np.stack(kept, 1)) if kept else None,
        )

    def _reserve(self, rows: int) -> None:
        self._capacity = round_up(rows, 64)
        self._buffers = {name: zeros(self._capacity * size, np.uint8) for name, size in self._row_bytes.items()}
        self._addresses = {name: buffer.ctypes.data for name, buffer in self._buffers.items()}
