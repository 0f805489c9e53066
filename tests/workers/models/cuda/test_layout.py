import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tandem.workers.models.base import Batch, Span
from tandem.workers.models.cuda.layout import ITEM_FIELDS, MOST_PARTS, NO_SLOT, TILE, PaddedShape, Partition
from tandem.workers.scheduling.block_pool import blocks_for


@given(
    pieces=st.lists(st.tuples(st.integers(0, 130_000), st.integers(1, 40)), min_size=1, max_size=8),
    partition=st.builds(Partition, st.integers(0, 70)) | st.just(Partition(fixed_parts=8, tile=4, run=256)),
    padding=st.integers(0, 5),
)
def test_every_row_has_each_of_its_parts_once_and_all_fit_the_frame(pieces, partition, padding):
    batch = Batch.pack([Span([1] * new, past, range(blocks_for(past + new)), 1) for past, new in pieces])
    tight = PaddedShape.of(batch, partition)
    padded = PaddedShape(tight.rows + padding, tight.tiles + padding, partition)
    layout = padded.view(torch.from_numpy(padded.fill(batch)))
    partials, written = layout.partials.tolist(), []
    for first, count, _, part, parts in layout.items.view(-1, ITEM_FIELDS).tolist():
        assert count <= TILE and parts <= MOST_PARTS
        assert all(partials[row + 1] - partials[row] == parts for row in range(first, first + count))
        written += (partials[row] + part for row in range(first, first + count))
    assert sorted(written) == list(range(partials[-1]))
    assert partials[-1] <= partition.most_partials(padded.rows)
    assert (np.diff(partials) > 0).tolist() == [True] * tight.rows + [False] * padding
    assert layout.slots.tolist() == batch.positions.tolist() + [NO_SLOT] * padding
    assert all(view.storage_offset() % 4 == 0 for view in layout)


def test_one_long_context_does_not_lengthen_the_other_block_tables():
    spans = [Span([1], 32_767, range(2048), 1), *(Span([1], 20, [7, 3, 9], 1) for _ in range(199))]
    padded = PaddedShape.of(batch := Batch.pack(spans), Partition(33))
    layout = padded.view(array := torch.from_numpy(padded.fill(batch)))
    assert layout.tables.tolist() == [*range(2048), *[7, 3] * 199]
    assert array.nbytes < 20_000 < 1_600_000 < batch.block_tables.nbytes
