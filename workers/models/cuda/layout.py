"""A batch as the kernels read it: one array of int32, which reaches the device in one copy.

Attention's work is cut into items. An item is a tile (a few consecutive rows of one span) with one part of the keys
that the tile sees. Keys are dealt to a tile's parts in turn, a run at a time, from position 0. Long contexts get more
parts, so that a few sequences still keep the whole GPU reading.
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
ITEM_FIELDS = 5  # first row, rows (0 in padding), where its block table starts, part, parts
NO_SLOT = -1

Counts = NDArray[np.int64]


class Layout(NamedTuple):
    """Views of the array. A padding row is token 0 at position 0, stores nothing and attends to nothing."""

    token_ids: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]: block * BLOCK_SIZE + offset, or NO_SLOT
    logit_rows: Tensor  # [rows], of which the batch's wanted ones come first
    partials: Tensor  # [rows + 1]: row i has the partial results partials[i] to partials[i + 1], one per part
    items: Tensor  # [items * ITEM_FIELDS], those with the most rows first
    tables: Tensor  # the blocks that each span reaches, end to end


@dataclass(frozen=True, slots=True)
class Partition:
    """How attention's work is cut. With `fixed_parts`, a key's part depends on its position alone."""

    extra_items: int = 0  # beyond one per tile, shared among a batch's tiles by their keys
    fixed_parts: int = 0
    tile: int = TILE
    run: int = 128  # keys

    def parts(self, keys: Counts) -> Counts:
        """For tiles that see so many keys."""
        most = self.fixed_parts or np.minimum(1 + self.extra_items * keys // keys.sum(), MOST_PARTS)
        return np.minimum(most, (keys + self.run - 1) // self.run)

    def tiles(self, batch: Batch) -> Counts:
        """Of each span."""
        return (np.diff(batch.starts).astype(np.int64) + self.tile - 1) // self.tile

    def most_items(self, tiles: int) -> int:
        return tiles * (self.fixed_parts or 1) + self.extra_items

    def most_partials(self, rows: int) -> int:
        return rows * (self.fixed_parts or 1) + self.tile * self.extra_items


@dataclass(frozen=True, slots=True)
class PaddedShape:
    """The sizes that a batch is padded to."""

    rows: int
    tiles: int
    partition: Partition

    @classmethod
    def of(cls, batch: Batch, partition: Partition) -> Self:
        return cls(len(batch.token_ids), int(partition.tiles(batch).sum()), partition)

    @property
    def sizes(self) -> list[int]:
        """Of each view but the tables."""
        return [*[self.rows] * 4, self.rows + 1, self.partition.most_items(self.tiles) * ITEM_FIELDS]

    @property
    def bounds(self) -> list[int]:
        """Where each view starts. Triton compiles anew for a pointer that is not a multiple of 16 bytes."""
        return [0, *accumulate(-(-size // 4) * 4 for size in self.sizes)]

    def view(self, array: Tensor) -> Layout:
        *starts, tables = self.bounds
        views = [array[at : at + size] for at, size in zip(starts, self.sizes, strict=True)]
        return Layout._make([*views, array[tables:]])

    def fill(self, batch: Batch) -> NDArray[np.int32]:
        rows, starts, positions, tile = len(batch.token_ids), batch.starts, batch.positions, self.partition.tile
        reached = positions[starts[1:] - 1] // BLOCK_SIZE + 1
        tables, table_starts = _without_padding(batch.block_tables, reached), reached.cumsum() - reached
        blocks = tables[table_starts.repeat(np.diff(starts)) + positions // BLOCK_SIZE]
        slots = np.full(self.rows, NO_SLOT)
        slots[:rows] = blocks * BLOCK_SIZE + positions % BLOCK_SIZE

        spans, ranks = _expand(self.partition.tiles(batch))
        firsts = starts[spans] + ranks * tile
        counts = np.minimum(tile, starts[spans + 1] - firsts)
        parts = self.partition.parts(positions[firsts] + counts)
        order = np.argsort(-counts, kind="stable")
        places, part = _expand(parts[order])
        tiles = order[places]
        items = np.stack([firsts[tiles], counts[tiles], table_starts[spans[tiles]], part, parts[tiles]], 1)
        row_parts = np.zeros(self.rows + 1, np.int64)
        row_parts[1 : rows + 1] = parts.repeat(counts)

        bounds = self.bounds
        array = np.zeros(bounds[-1] + tables.size, np.int32)
        pieces = (batch.token_ids, positions, slots, batch.logit_rows, row_parts.cumsum(), items, tables)
        for at, piece in zip(bounds, pieces, strict=True):
            array[at : at + piece.size] = piece.ravel()
        return array


def _without_padding(tables: NDArray[np.int32], lengths: NDArray[np.int32]) -> NDArray[np.int32]:
    """The first `lengths` blocks of each table, end to end."""
    shifts = np.arange(len(tables)) * tables.shape[1] - (lengths.cumsum() - lengths)
    return tables.ravel().take(shifts.repeat(lengths) + np.arange(lengths.sum()))


def _expand(counts: Counts) -> tuple[Counts, Counts]:
    """For counts [2, 3]: the owners [0, 0, 1, 1, 1] and the ranks [0, 1, 0, 1, 2]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
