"""The seam between the engine and a model: a packed batch goes in, logits come out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from tandem.workers.limits import MAX_DRAFT_TOKENS
from tandem.workers.protocol import BLOCK_SIZE as BLOCK_SIZE

if TYPE_CHECKING:
    import torch

PENDING_ROWS = 1 + MAX_DRAFT_TOKENS  # that may follow a saved recurrent state: the last token, and its draft


@dataclass(frozen=True, slots=True)
class StatePlan:
    """Where a span's recurrent state comes from and goes. A state at position p has taken in p tokens.

    A state cannot be rolled back, so it is saved before the rows that may be. The last slot in `saves` also keeps the
    layers' inputs for the rows after its position, at most PENDING_ROWS of them. The next span may start at any of
    those rows: the recurrence alone is then run again over the ones before it.
    """

    position: int = 0
    source: int | None = None  # the slot with the state at `position`; None at the start of a sequence
    saves: Sequence[tuple[int, int]] = ()  # (position, slot), by position


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence. The keys and values of all before them are in the KV cache."""

    token_ids: Sequence[int]
    start: int  # the position of the first
    blocks: Sequence[int]  # position p lives in blocks[p // BLOCK_SIZE], at p % BLOCK_SIZE
    wanted: int  # how many of the last tokens need logits
    state: StatePlan = StatePlan()  # read only by a model with recurrent layers


@dataclass(frozen=True, slots=True)
class Batch:
    """Spans laid end to end, one row per token.

    A token that the device has drawn and the host has not read yet has a negative id: -1 - i stands for `pending[i]`.
    """

    token_ids: NDArray[np.int32]  # [rows]
    positions: NDArray[np.int32]  # [rows]
    starts: NDArray[np.int32]  # [spans + 1]: span i is rows starts[i] to starts[i + 1]
    block_tables: NDArray[np.int32]  # [spans, most blocks], padded with 0
    logit_rows: NDArray[np.int32]  # [wanted], ascending; may be empty
    states: Sequence[StatePlan] = ()  # [spans]
    pending: torch.Tensor | None = None  # int64 token ids on the model's device, never on a CPU

    @classmethod
    def pack(cls, spans: Sequence[Span], pending: torch.Tensor | None = None) -> Batch:
        starts = [0]
        tables = np.zeros((len(spans), max([len(span.blocks) for span in spans])), np.int32)
        token_ids: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        for index, span in enumerate(spans):
            token_ids += span.token_ids
            end = len(token_ids)
            positions += range(span.start, span.start + end - starts[-1])
            logit_rows += range(end - span.wanted, end)
            starts.append(end)
            tables[index, : len(span.blocks)] = span.blocks
        return cls(
            np.array(token_ids, np.int32),
            np.array(positions, np.int32),
            np.array(starts, np.int32),
            tables,
            np.array(logit_rows, np.int32),
            [span.state for span in spans],
        )._with(pending)

    def following(self, spans: NDArray[np.intp], token_ids: NDArray[np.int32], pending: torch.Tensor) -> Batch:
        """The next pass over some of these spans, by index: one more token for each. It has no `states`."""
        rows, positions = np.arange(len(spans) + 1, dtype=np.int32), self.positions[self.starts[spans + 1] - 1] + 1
        return Batch(token_ids, positions, rows, self.block_tables[spans], rows[:-1])._with(pending)

    def on_host(self) -> Batch:
        """The same batch with no negative ids. If it has any, this waits for the device."""
        if self.pending is None:
            return self
        token_ids, unread = self.token_ids.copy(), self.token_ids < 0
        token_ids[unread] = self.pending.cpu().numpy()[~token_ids[unread]]
        return replace(self, token_ids=token_ids, pending=None)

    def _with(self, pending: torch.Tensor | None) -> Batch:
        if pending is None:
            return self
        batch = replace(self, pending=pending)
        return batch.on_host() if pending.device.type == "cpu" else batch


@dataclass(frozen=True, slots=True)
class Part:
    """Which of a model's layers to load, and which of their hidden states each pass returns."""

    layers: range | None = None  # None is all. The embedding goes with the first, and the head with the last.
    # Ascending. Each gives the residual stream as it enters that layer, if loaded. One past the last is the final norm.
    aux_layers: tuple[int, ...] = ()


WHOLE = Part()


@dataclass(frozen=True, slots=True)
class ModelOutput:
    logits: torch.Tensor  # float32 [wanted, vocab]; no rows from a part without the head
    # [rows, kept, size]: those of the part's `aux_layers`, and then the output of a part without the head
    hidden_states: torch.Tensor | None = None


class RecurrentState(Protocol):
    """Numbered slots, each for the state of all recurrent layers at one position of one sequence."""

    slot_bytes: int

    def allocate(self, slots: int) -> None: ...


class Model(Protocol):
    """A causal model with a paged KV cache."""

    vocab_size: int  # columns of its logits
    max_context: int
    device: torch.device
    block_bytes: int  # keys and values of one block, over all layers
    expert_share: float  # of a layer's experts, that one row reads; 1 if the model is dense

    @property
    def recurrent_state(self) -> RecurrentState | None:
        """None if the KV cache is all that the model keeps of a sequence."""

    def allocate(self, blocks: int) -> None:
        """Make the KV cache. A slot that was never written, or is stale, must not reach a result."""

    def forward(self, batch: Batch) -> torch.Tensor:
        """Store each row's keys and values, and return float32 logits: [wanted, vocab].

        The caller owns the result. On CPU a row's bits depend on its sequence's tokens alone, never
        on the batch, the chunking, the blocks or the number of threads.
        """


class FusedModel(Model, Protocol):
    """One of our architectures, or a part of it."""

    part: Part

    def run(self, batch: Batch, hidden: torch.Tensor | None = None) -> ModelOutput:
        """`forward`, with hidden states. `hidden`, [rows, size], enters a part that lacks the embedding."""
