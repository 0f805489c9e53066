"""The three penalties on a GPU, from `TokenCounts` and the draft tokens before each row: one launch for all rows."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from tandem.workers.processors.device.histories import Histories
from tandem.workers.transfer import upload

KINDS = ("repetition", "frequency", "presence")
_STEP, _FIELDS = tl.constexpr(2048), tl.constexpr(5)


def penalize(kind: str, logits: Tensor, rows: Sequence[int], histories: Histories, penalties: Sequence[float]) -> None:
    sources, owners = histories.sources, histories.owners
    assert sources.counts
    fields = np.empty((_FIELDS.value, len(rows)), np.int32)
    fields[:4] = rows, sources.slots(owners), owners, histories.aheads
    fields[4].view(np.float32)[:] = penalties
    table, drafts, on_device = sources.counts.table, sources.drafts, upload(fields, logits.device)
    pending = sources.pending.tokens if sources.pending else sources.counts.no_tokens
    vocab = table.shape[1]
    grid = len(rows), triton.cdiv(vocab, _STEP.value)
    _penalize[grid](logits, on_device, table, drafts, pending, logits.stride(0), vocab, drafts.shape[1], KIND=kind)


@triton.jit(do_not_specialize=["logits", "stride", "vocab", "width"])
def _penalize(
    logits: tl.tensor,
    fields: tl.tensor,
    counts: tl.tensor,
    drafts: tl.tensor,
    pending: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    width: tl.tensor,
    KIND: tl.constexpr,
) -> None:
    """It reads and writes only the logits that change."""
    own, rows = fields + tl.program_id(0), tl.num_programs(0)
    row, slot, owner = tl.load(own).to(tl.int64), tl.load(own + rows).to(tl.int64), tl.load(own + 2 * rows)
    penalty = tl.load(own + 4 * rows).to(tl.float32, bitcast=True)
    tokens = tl.program_id(1) * _STEP + tl.arange(0, _STEP)
    seen = tl.load(counts + slot * vocab + tokens, tokens < vocab, 0)
    for ahead in range(tl.load(own + 3 * rows)):
        token = tl.load(drafts + owner * width + ahead)
        if token < 0:
            token = tl.load(pending + (-1 - token)).to(tl.int32)
        seen += tl.where(tokens == token, 2, 0)
    if KIND != "repetition":
        seen >>= 1
    places, changes = logits + row * stride + tokens, (seen > 0) & (tokens < vocab)
    x = tl.load(places, changes, 0.0)
    if KIND == "repetition":
        x = tl.where(x < 0, x * penalty, x / penalty)
    elif KIND == "frequency":
        x -= seen.to(tl.float32) * penalty
    else:
        x -= penalty
    tl.store(places, x, changes)
