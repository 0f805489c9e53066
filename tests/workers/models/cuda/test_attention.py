import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from tandem.workers.models.base import BLOCK_SIZE, Batch, Span
from tandem.workers.models.cuda.attention import _launches, attend
from tandem.workers.models.cuda.layout import PaddedShape, Partition
from tandem.workers.models.ops import AttentionLayer
from tandem.workers.scheduling.block_pool import blocks_for

pytestmark = pytest.mark.usefixtures("quiet_interpreter")


def reference(query, keys, values, layer):
    """The last rows of one sequence, from the definition, in float64."""
    keys, values = (each.double().repeat_interleave(layer.heads // layer.kv_heads, 1) for each in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query.double(), keys) * layer.scale
    if layer.soft_cap:
        scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
    ago = torch.arange(len(keys))[-len(query) :, None] - torch.arange(len(keys))
    scores[:, (ago < 0) | (ago >= (layer.window or len(keys)))] = -torch.inf
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(keys)], values).flatten(1)


def check(pieces, layer, *, partition=None, padding=0, dtype=torch.float32, cache=None, first_block=1):
    """`pieces` are (tokens in the cache, new tokens). Blocks are shuffled, and every slot that is not theirs is NaN."""
    torch.manual_seed(0)
    partition = partition or Partition(3)
    needed = sum(blocks_for(past + new) for past, new in pieces)
    free = (first_block + torch.randperm(needed)).tolist()
    if cache is None:
        cache = torch.full((2, (needed + 1) * BLOCK_SIZE, layer.kv_heads, layer.head_size), torch.nan, dtype=dtype)
    spans, queries, expected = [], [], []
    for past, new in pieces:
        blocks = [free.pop() for _ in range(blocks_for(past + new))]
        slots = [blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(past + new)]
        cache[:, slots] = stored = torch.randn(2, past + new, layer.kv_heads, layer.head_size).to(dtype)
        queries.append(torch.randn(new, layer.heads, layer.head_size).to(dtype))
        expected.append(reference(queries[-1], *stored, layer))
        spans.append(Span([0] * new, past, blocks, 0))
    batch = Batch.pack(spans)
    tight = PaddedShape.of(batch, partition)
    padded = PaddedShape(tight.rows + padding, tight.tiles + padding, partition)
    layout = padded.view(torch.from_numpy(padded.fill(batch)))
    rows = torch.nn.functional.pad(torch.cat(queries).flatten(1), (0, 8, 0, padding), value=torch.nan)
    got = attend(rows, *cache, layout, layer, partition)
    tolerance = 2e-5 if dtype == torch.float32 else 3e-3
    torch.testing.assert_close(got[: tight.rows].double(), torch.cat(expected), atol=tolerance, rtol=0)
    assert not got[tight.rows :].any()
    return layout


@settings(max_examples=12)
@given(
    pieces=st.lists(st.tuples(st.integers(0, 300), st.sampled_from([1, 1, 2, 5, 17])), min_size=1, max_size=3),
    window=st.none() | st.integers(1, 200),
    padding=st.integers(0, 2),
    fixed=st.booleans(),
)
def test_any_ragged_batch_gets_the_reference_attention(pieces, window, padding, fixed):
    partition = Partition(fixed_parts=2, tile=4, run=64) if fixed else None
    check(pieces, AttentionLayer(4, 1, 16, 0.4, window), partition=partition, padding=padding)


@pytest.mark.parametrize("window", [None, 1, 16, 17, 64])
def test_spans_and_windows_may_start_and_end_at_the_edge_of_a_block(window):
    check(
        [(0, 1), (15, 1), (16, 1), (15, 2), (63, 1), (64, 1), (48, 17), (128, 1)], AttentionLayer(1, 1, 16, 0.4, window)
    )


@pytest.mark.parametrize(
    ("count", "kv_count", "size"), [(2, 2, 8), (6, 2, 80), (7, 1, 128), (71, 1, 16), (3, 1, 256), (2, 1, 512)]
)
def test_any_grouping_and_size_of_heads_works(count, kv_count, size):
    check([(70, 1 if count > 8 else 11)], AttentionLayer(count, kv_count, size, size**-0.5), dtype=torch.float16)


def test_scores_are_capped_and_sinks_take_their_share():
    check(
        [(0, 3), (300, 2)], AttentionLayer(2, 1, 16, 2.0, 140, soft_cap=3.0, sinks=torch.tensor([4.0, -1.0])), padding=1
    )


@pytest.mark.parametrize("window", [None, 70])
def test_a_long_context_is_split_among_many_programs_and_merged(window):
    layout = check([(4200, 2), (3, 1)], AttentionLayer(2, 1, 16, 0.4, window), partition=Partition(40))
    assert np.diff(layout.partials).tolist() == [32, 32, 1]


def test_only_items_with_many_rows_get_many_lanes_and_a_graph_has_room_for_them():
    assert _launches(1, 4, 4, 64, Partition(3)) == [(16, range(1, 5), 4)]
    assert _launches(200, 203, 4, 64, Partition(3)) == [(64, range(5, 17), 43), (16, range(1, 5), 203)]
    check([(0, 1), (300, 5), (9, 4), (0, 5)], AttentionLayer(4, 1, 16, 0.4))


def test_a_pool_of_more_than_two_billion_elements_is_addressed_rightly(tmp_path):
    first = 2**31 // (BLOCK_SIZE * 16)
    shape = (2, (first + 2) * BLOCK_SIZE, 1, 16)
    cache = torch.from_numpy(np.memmap(tmp_path / "sparse", np.float16, "w+", shape=shape))
    (tmp_path / "sparse").unlink()
    check([(20, 2)], AttentionLayer(1, 1, 16, 0.4), dtype=torch.float16, cache=cache, first_block=first)
