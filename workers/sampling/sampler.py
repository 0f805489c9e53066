"""The one pipeline from logits to a token, for draft and target alike. On a GPU none of it waits for the device."""

import math
import random
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from tandem.workers.processors.chain import Faults, launch
from tandem.workers.processors.device.counts import TokenCounts
from tandem.workers.processors.device.histories import Histories, Sources
from tandem.workers.processors.device.pending import Pending
from tandem.workers.processors.history import History, View
from tandem.workers.sampling.logprobs import Scores
from tandem.workers.sampling.noise import next_key
from tandem.workers.sampling.rows import Row, Rows


def _kernels(on_gpu: bool) -> ModuleType:
    """Imported late: each module needs a compiler, numba or Triton, that the other's machine may lack."""
    if on_gpu:
        from tandem.workers.sampling import cuda_kernels

        return cuda_kernels
    from tandem.workers.sampling import cpu_kernels

    return cpu_kernels


class Sampler:
    def __init__(self, device: torch.device, seed: int | None = None, *, as_gpu: bool = False) -> None:
        """`seed` fixes the randomness of unseeded requests, and `as_gpu` takes a GPU's kernels on CPU, for tests."""
        self.on_gpu = as_gpu or device.type != "cpu"
        self._device, self._random = device, random.Random(seed)
        self._kernels = _kernels(self.on_gpu)
        self.counts: TokenCounts | None = None
        row = torch.zeros(1, 4, device=device)  # compiles the kernels now, not in a request's step
        self._kernels.truncate(row, [2], [0.5], [-1.0])
        self.rejection_sample(row, [0], [0], row.softmax(1), [0])
        self.score(row, self._kernels.draw(row, [0]))

    def keep_counts(self, sequences: int, vocab_size: int) -> None:
        """Take a GPU's memory for the penalties of so many sequences. Until then, the host counts their tokens."""
        if self.on_gpu:
            from tandem.workers.processors.device.penalty_kernel import KINDS, penalize

            self.counts = TokenCounts(sequences, vocab_size, self._device)
            sources = Sources([View(History((0,), [0]), 1)], counts=self.counts)
            for kind in KINDS:
                penalize(kind, torch.zeros(1, vocab_size, device=self._device), [0], Histories(sources, [0], [0]), [1])

    def rows(self, rows: Sequence[Row], pending: Pending | None = None) -> Rows:
        """The batch that the other methods take. `pending` holds the draft tokens that have negative ids."""
        return Rows(rows, pending, self.counts)

    def process_logits(self, rows: Rows, logits: Tensor) -> Faults:
        """Apply processors, temperature, top-k, top-p and min-p to `logits`, [rows, vocab], in place.

        What is drawn from a row that failed means nothing.
        """
        lasts, settings = rows.lasts, rows.settings
        faults = launch([lasts[owner].chain for owner in rows.owners], rows.histories, logits, on_gpu=self.on_gpu)
        if faults.known and not self.on_gpu:
            logits[list(faults.known)] = 0
        scales, top_k, top_p, floor, noisy, _ = zip(*[settings[owner] for owner in rows.owners], strict=True)
        if any(noisy):
            self._kernels.scale(logits, scales)
            if any(top_k) or min(top_p) < 1 or max(floor) > -math.inf:
                self._kernels.truncate(logits, top_k, top_p, floor)
        return faults

    def draw(self, rows: Rows, logits: Tensor) -> Tensor:
        """One token for each processed row, [rows]; -1 where the model's logits were not numbers."""
        keys, settings, bits = list[int | None](), rows.settings, self._random.getrandbits
        for owner, ahead in zip(rows.owners, rows.aheads, strict=True):
            own = settings[owner]
            if not own.noisy:
                keys.append(None)
            else:
                keys.append(bits(64) if own.key is None else next_key(own.key, rows.position(owner, ahead)))
        return self._kernels.draw(logits, keys)

    def rejection_sample(
        self, logits: Tensor, rows: Sequence[int], proposals: Sequence[int], q: Tensor, q_rows: Sequence[int]
    ) -> None:
        """Test these rows' proposals, which were drawn from those rows of `q`, and leave logits for `draw` in place.

        With probability min(1, p/q) a row keeps only its proposal. Otherwise it becomes max(0, p - q).
        """
        self._kernels.reject(logits, rows, proposals, q, q_rows, [self._random.random() for _ in rows])

    def launch_score(self, logits: Tensor, tokens: Tensor) -> Callable[[], Scores]:
        """The logprobs of one token in each row of the model's own logits. Calling the result waits for them."""
        return self._kernels.launch_score(logits, tokens)

    def score(self, logits: Tensor, tokens: Tensor) -> Scores:
        return self.launch_score(logits, tokens)()

    def new_seed(self) -> int:
        return self._random.getrandbits(64)
