"""The test that a deterministic model passes on its own card before it serves.

The kernels fix the order of every sum, but a card's instructions decide the bits. So one text is computed in every way
that serving can: at once, in chunks, token by token, before draft tokens, in other blocks, and among other sequences
in every size of graph.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from tandem.workers.errors import StartupError
from tandem.workers.models.base import BLOCK_SIZE, Batch, Span
from tandem.workers.models.cuda import graphs
from tandem.workers.models.cuda.kv_cache import FIXED_PARTS, FIXED_RUN
from tandem.workers.models.cuda.model import CudaModel

TOKENS = (FIXED_PARTS + 1) * FIXED_RUN + 37  # so that one part of attention has a second run of keys
CHUNKS = (1, 2, 13, 47, 190, 3, 515, 1)  # and then the rest
HIDDEN_ROWS = 61  # a part without the embedding is given one of so many random rows for each token


def check_equal_bits(model: CudaModel, hidden_size: int) -> None:
    """Raise `StartupError` unless all those ways give the same bits. It leaves the model without a KV cache."""
    trial = _Trial(model, hidden_size)
    for way, actual, expected in trial.comparisons():
        if not expected.isfinite().all():
            raise StartupError("deterministic cannot be tested: the model's results hold NaN or infinity")
        if not torch.equal(actual.view(torch.int32), expected.view(torch.int32)):
            where = (
                torch.cuda.get_device_properties(model.device).name if model.device.type == "cuda" else "this device"
            )
            raise StartupError(
                f"deterministic is not possible on {where}: a token's result changed, by up to "
                f"{float((actual - expected).abs().max()):.1e}, {way}; start without it, or see docs/gpu.md"
            )
    model.release()


class _Trial:
    def __init__(self, model: CudaModel, hidden_size: int) -> None:
        self._model, self._chance = model, random.Random(0)
        self._text = self._tokens(min(TOKENS, model.max_context))
        self._table = None
        if model.part.layers and model.part.layers[0]:
            self._table = torch.randn(HIDDEN_ROWS, hidden_size, generator=torch.Generator().manual_seed(0))
        self._blocks = -(-len(self._text) // BLOCK_SIZE)
        self._sizes = [*graphs.SIZES, graphs.SIZES[-1] + 1]  # the last runs without a graph
        model.allocate(2 * self._blocks + self._sizes[-1] // min(BLOCK_SIZE, model.max_context) + 2)

    def comparisons(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        text, count = self._text, len(self._text)
        first, second = range(self._blocks), range(2 * self._blocks - 1, self._blocks - 1, -1)
        ends, end = [], 0
        for size in CHUNKS:
            if (end := end + size) < count:
                ends.append(end)
        chunked = [self._run([Span(text[a:b], a, first, 1)])[0] for a, b in pairwise([0, *ends, count])]
        # Each of these starts anew and computes its own keys and values, which the later passes then read.
        for end, expected in zip([*ends, count], chunked, strict=True):
            yield (
                f"between a prompt of {end} tokens and its chunks",
                self._run([Span(text[:end], 0, second, 1)])[0],
                expected,
            )
        for end, expected in zip([*ends, count], chunked, strict=True):
            yield f"between a prompt and decoding at position {end - 1}", self._decode(end - 1, second), expected
        last = ends[-1] - 1
        drafted = Span([text[last], *self._tokens(min(4, count - last - 1))], last, first, min(5, count - last))
        yield "when draft tokens followed it", self._run([drafted])[0], chunked[-2]
        for rows in self._sizes:
            yield f"in a batch of {rows} rows", self._decode(count - 1, second, rows - 1), chunked[-1]

    def _decode(self, position: int, blocks: Sequence[int], other_rows: int = 0) -> Tensor:
        """The text's token at that position, at a random place among other sequences' rows."""
        size, others = min(BLOCK_SIZE, self._model.max_context), []
        for block, start in enumerate(range(0, other_rows, size), 2 * self._blocks):
            tokens = self._tokens(min(size, other_rows - start))
            others.append(Span(tokens, 0, [block], len(tokens) if start < 256 else 1))
        place = self._chance.randint(0, len(others))
        spans = [*others[:place], Span(self._text[position : position + 1], position, blocks, 1), *others[place:]]
        return self._run(spans)[sum(span.wanted for span in others[:place])]

    def _run(self, spans: list[Span]) -> Tensor:
        """For each wanted row, all that the pass gives: its logits and its hidden states."""
        batch = Batch.pack(spans)
        hidden = None if self._table is None else self._table[torch.from_numpy(batch.token_ids % HIDDEN_ROWS)]
        output = self._model.run(batch, hidden)
        results = [output.logits] if len(output.logits) else []
        if output.hidden_states is not None:
            results.append(output.hidden_states[batch.logit_rows.tolist()].flatten(1).float())
        return torch.cat(results, 1)

    def _tokens(self, count: int) -> list[int]:
        return self._chance.choices(range(self._model.vocab_size), k=count)
