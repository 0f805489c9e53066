"""A batch as the kernels read it: one array of int32, which reaches the device in one copy.

Attention's work is cut into items. An item is a tile (a few consecutive rows of one span) with one part of the keys
that the tile sees. Long contexts get more parts, so that a few sequences still keep the whole GPU reading.
All of that is data: a kernel's launch depends on the `PaddedShape` alone, which is what a CUDA graph needs.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tandem.workers.models.base import BLOCK_SIZE, Batch

TILE = 16  # most rows of an item
MOST_PARTS = 32
PART_KEYS = 128  # a tile gets no further part for fewer keys
ITEM_FIELDS = 5  # first row, rows (0 in padding), where its block table starts, part, parts
NO_SLOT = -1


class Layout(NamedTuple):
    """Views of the array. A padding row is token 0 at position 0, stores nothing and attends to nothing."""

    token_ids: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]: block * BLOCK_SIZE + offset, or NO_SLOT
    logit_rows: Tensor  # [rows], of which the batch's wanted ones come first
    partials: Tensor  # [rows + 1]: row i has the partial results partials[i] to partials[i + 1], one per part
    items: Tensor  # [items * ITEM_FIELDS]
    tables: Tensor  # the block tables, end to end


@dataclass(frozen=True, slots=True)
class PaddedShape:
    """The sizes that a batch is padded to."""

    rows: int
    tiles: int
    extra_items: int  # items beyond one per tile

    @classmethod
    def of(cls, batch: Batch, extra_items: int) -> Self:
        return cls(len(batch.token_ids), int(_tile_counts(batch).sum()), extra_items)

    @property
    def sizes(self) -> list[int]:
        """Of each view but the tables."""
        return [*[self.rows] * 4, self.rows + 1, (self.tiles + self.extra_items) * ITEM_FIELDS]

    @property
    def bounds(self) -> list[int]:
        """Where each view starts. Triton compiles anew for a pointer that is not a multiple of 16 bytes."""
        return [0, *accumulate(-(-size // 4) * 4 for size in self.sizes)]

    def view(self, array: Tensor) -> Layout:
        *starts, tables = self.bounds
        views = [array[at : at + size] for at, size in zip(starts, self.sizes, strict=True)]
        return Layout._make([*views, array[tables:]])

    def fill(self, batch: Batch) -> NDArray[np.int32]:
        rows, lengths = len(batch.token_ids), np.diff(batch.starts)
        tables = batch.block_tables[:, : int(batch.positions.max()) // BLOCK_SIZE + 1]
        blocks = tables[np.arange(len(lengths)).repeat(lengths), batch.positions // BLOCK_SIZE]
        slots = np.full(self.rows, NO_SLOT)
        slots[:rows] = blocks * BLOCK_SIZE + batch.positions % BLOCK_SIZE

        spans, ranks = _expand(_tile_counts(batch))
        firsts = batch.starts[spans] + ranks * TILE
        counts = np.minimum(TILE, batch.starts[spans + 1] - firsts)
        keys = batch.positions[firsts] + counts
        parts = 1 + np.minimum(
            np.minimum(self.extra_items * keys // keys.sum(), (keys - 1) // PART_KEYS), MOST_PARTS - 1
        )
        tiles, part = _expand(parts)
        items = np.stack([firsts[tiles], counts[tiles], spans[tiles] * tables.shape[1], part, parts[tiles]], 1)
        row_parts = np.zeros(self.rows + 1, np.int64)
        row_parts[1 : rows + 1] = parts.repeat(counts)

        bounds = self.bounds
        array = np.zeros(bounds[-1] + tables.size, np.int32)
        pieces = (batch.token_ids, batch.positions, slots, batch.logit_rows, row_parts.cumsum(), items, tables)
        for at, piece in zip(bounds, pieces, strict=True):
            array[at : at + piece.size] = piece.ravel()
        return array


def _tile_counts(batch: Batch) -> NDArray[np.int64]:
    return (np.diff(batch.starts).astype(np.int64) + TILE - 1) // TILE


def _expand(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For counts [2, 3]: the owners [0, 0, 1, 1, 1] and the ranks [0, 1, 0, 1, 2]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
