"""An EAGLE-3 head as a draft model.

After each pass of the target, `store` reduces the target's hidden states to one state for each token, and keeps it in
the token's slot of a paged array. The head's row for a token reads the state of the token before. So a slot of its KV
cache depends on no later token, and it shares blocks and catches up on a sequence as any draft model does.

A row that gives logits leaves the head's own state in its slot, for the next draft token to read. The target has yet to
compute that token, and overwrites the slot when it does.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tandem.workers.models.base import BLOCK_SIZE, Batch, FusedModel, ModelOutput
from tandem.workers.models.ops import RMSNorm
from tandem.workers.models.runner import Runner, Wait
from tandem.workers.transfer import upload


@dataclass(frozen=True, slots=True)
class Projection:
    """From the target's hidden states, [rows, layers, target's size], to the head's, [rows, size]."""

    fc: Callable[[Tensor], Tensor]
    size: int
    norm: RMSNorm | None = None
    norms_each_layer: bool = False  # else one norm covers all layers

    def __call__(self, hidden_states: Tensor) -> Tensor:
        if self.norm:
            hidden_states = _rms_norm(hidden_states if self.norms_each_layer else hidden_states.flatten(1), self.norm)
        return self.fc(hidden_states.flatten(1))


class EagleHead:
    recurrent_state = None
    expert_share = 1.0

    def __init__(
        self,
        decoder: FusedModel,
        projection: Projection,
        target_ids: Tensor | None,
        output_norm: RMSNorm | None,
        dtypes: tuple[torch.dtype, torch.dtype],
    ) -> None:
        """`target_ids` has the target's id for each of the decoder's logits, unless they are the same.

        `dtypes` are those of the stored states, and of the decoder's input.
        """
        self._decoder, self._projection, self._output_norm = decoder, projection, output_norm
        self.vocab_size, self.max_context, self.device = decoder.vocab_size, decoder.max_context, decoder.device
        self._target_ids = None if target_ids is None else target_ids.to(self.device)
        stored, self._input_dtype = dtypes
        self._states = torch.empty((0, projection.size), dtype=stored, device=self.device)  # [slots, size]
        self.block_bytes = decoder.block_bytes + BLOCK_SIZE * projection.size * stored.itemsize

    def allocate(self, blocks: int) -> None:
        self._states = self._states.new_empty((0, self._projection.size))  # so that the decoder's cache finds room
        self._decoder.allocate(blocks)
        self._states = self._states.new_empty((blocks * BLOCK_SIZE, self._projection.size))

    def store(self, batch: Batch, hidden_states: Tensor) -> None:
        """Take in a pass of the target."""
        states = self._projection(hidden_states.to(self.device, self._input_dtype))
        self._states.index_copy_(0, upload(_slots(batch, batch.positions), self.device), states.to(self._states.dtype))

    def forward(self, batch: Batch) -> Tensor:
        """Logits over the target's vocabulary, which are -inf outside the head's.

        A span may want logits only for its last row, at a position that the target has not computed.
        """
        rows, wanted = len(batch.positions), batch.logit_rows
        indices = _slots(batch, np.maximum(batch.positions - 1, 0)), wanted, _slots(batch, batch.positions)[wanted]
        sources, last_rows, places = upload(np.concatenate(indices), self.device).split([rows, *[len(wanted)] * 2])
        output = self._decoder.run(batch, self._states.index_select(0, sources).to(self._input_dtype))
        assert output.hidden_states is not None
        states = output.hidden_states[:, 0].index_select(0, last_rows)
        if self._output_norm:
            states = _rms_norm(states, self._output_norm)
        self._states.index_copy_(0, places, states.to(self._states.dtype))
        if (ids := self._target_ids) is None:
            return output.logits
        logits = output.logits.new_full((len(wanted), self.vocab_size), -torch.inf)
        return logits.index_copy_(1, ids, output.logits[:, : len(ids)])


class StoringRunner:
    """A target's runner that gives each pass's hidden states to a head."""

    def __init__(self, runner: Runner, head: EagleHead) -> None:
        self._runner, self._head, self.depth = runner, head, runner.depth

    def launch(self, batch: Batch) -> Wait:
        wait = self._runner.launch(batch)

        def stored() -> ModelOutput:
            output = wait()
            assert output.hidden_states is not None
            self._head.store(batch, output.hidden_states)
            return ModelOutput(output.logits)

        if self.depth > 1:
            return stored
        output = stored()  # queued right behind the pass, whose hidden states the next pass overwrites
        return lambda: output


def _slots(batch: Batch, positions: NDArray[np.int32]) -> NDArray[np.int64]:
    """For each row, the slot of that position in the row's sequence."""
    spans = np.arange(len(batch.block_tables)).repeat(np.diff(batch.starts))
    return batch.block_tables[spans, positions // BLOCK_SIZE].astype(np.int64) * BLOCK_SIZE + positions % BLOCK_SIZE


def _rms_norm(x: Tensor, norm: RMSNorm) -> Tensor:
    """Over the last dimension. `norm` has a weight for each number of a row."""
    normed = torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=norm.epsilon)
    return (normed * norm.weight.view(x.shape[1:])).to(x.dtype)
