"""How the sampler's kernels cut a row into parts, so that a lone row keeps many multiprocessors busy."""

import triton
import triton.language as tl

PART_TOKENS = 4096  # a row gets no further part for fewer
MOST_PARTS = 32

PARTS, STEP = tl.constexpr(MOST_PARTS), tl.constexpr(512)


def grid_of(rows: int, vocab: int) -> tuple[int, int]:
    return rows, min(MOST_PARTS, -(-vocab // PART_TOKENS))


@triton.jit
def own_part(vocab: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first token of this program's part, and the end."""
    share = tl.cdiv(vocab, tl.num_programs(1))
    return tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, vocab)
