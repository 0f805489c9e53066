"""An EAGLE-3 head's tensors under one set of names. Those that it leaves out come from its target's files."""

import re
from functools import cached_property

import torch
from torch import Tensor

from tandem.workers.checkpoint.base import StoredWeights
from tandem.workers.checkpoint.eagle import HeadConfig, unsupported
from tandem.workers.checkpoint.quantized import Weight

EMBEDDING, LM_HEAD = "embed_tokens.weight", "lm_head.weight"
COMPARED_ROWS = 1024
# The cosine of two embedding tables is near 1 for a fine-tuned or quantized copy, and near 0 for unrelated models.
LEAST_COSINE = 0.5


class HeadTensors:
    """Raises `StartupError` if the tensors show that the head is not this target's."""

    def __init__(self, head: HeadConfig, own: StoredWeights, target: StoredWeights) -> None:
        self._head, self._own, self._target = head, own, target
        self._names = {re.sub(r"^midlayer\.", "layers.0.", key.removeprefix("model.")): key for key in own.shapes}
        self._table_shape = head.layer.vocab_size, head.target_hidden_size
        self.is_proven = self._check_embedding()  # to be for this target, or for a model derived from it

    def __contains__(self, key: str) -> bool:
        return key in self._names

    def read(self, key: str, *shape: int) -> Tensor:
        return self._own.read(self._names.get(key, key), *shape)

    def read_weight(self, key: str, *shape: int) -> Weight:
        if key in self or key not in (EMBEDDING, LM_HEAD):
            return self._own.read_weight(self._names.get(key, key), *shape)
        table = self._targets(key) if key in self._target else self._targets(EMBEDDING)  # a tied pair is stored once
        if table is None or table.shape[1] != shape[1]:
            raise unsupported(self._head.name, f"it lacks {key}, and the target has none of that size")
        if key == EMBEDDING or self.target_ids is None:
            return table
        return _floats(table, slice(None))[self.target_ids]

    @cached_property
    def target_ids(self) -> Tensor | None:
        """The target's id for each of the head's. None if the head has the whole vocabulary."""
        head, size = self._head, self._head.draft_vocab_size
        if size == head.layer.vocab_size:
            return None
        ids = torch.arange(size) + self.read("d2t", size).long()
        if ids.min() < 0 or ids.max() >= head.layer.vocab_size or len(ids.unique()) < size:
            raise unsupported(head.name, f"its d2t does not name {size} distinct tokens below {head.layer.vocab_size}")
        return ids

    def has_targets_embedding(self) -> bool:
        """Whether the table that the target has loaded serves the head too."""
        if (theirs := self._targets(EMBEDDING)) is None or self._head.layer.hidden_size != theirs.shape[1]:
            return False
        if EMBEDDING not in self:
            return True
        own = self.read_weight(EMBEDDING, *theirs.shape)
        return all(torch.equal(_floats(own, rows), _floats(theirs, rows)) for rows in _chunks(len(own)))

    def _check_embedding(self) -> bool:
        """A head that did not train its embedding has a copy of its target's, which tells apart models of one shape.

        False if there is no such copy.
        """
        head, theirs = self._head, self._targets(EMBEDDING)
        if EMBEDDING not in self or theirs is None or head.options.embed_requires_grad:
            return False
        own = self.read_weight(EMBEDDING, head.layer.vocab_size, head.layer.hidden_size)
        if own.shape != theirs.shape:
            return False
        first_rows = (_floats(table, slice(COMPARED_ROWS)).flatten() for table in (own, theirs))
        if not (cosine := torch.cosine_similarity(next(first_rows), next(first_rows), 0).item()) >= LEAST_COSINE:
            raise head.mismatch(self._target.name, f"their embeddings are unrelated (cosine {cosine:.2f})")
        return True

    def _targets(self, key: str) -> Weight | None:
        stored = next((name for name in (key, f"model.{key}") if name in self._target), None)
        return self._target.read_weight(stored, *self._table_shape) if stored else None


def _chunks(count: int) -> list[slice]:
    return [slice(first, first + COMPARED_ROWS) for first in range(0, count, COMPARED_ROWS)]


def _floats(weight: Weight, rows: slice) -> Tensor:
    return weight[rows].float() if isinstance(weight, Tensor) else weight.dequantize(rows)
