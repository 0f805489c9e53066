"""The one pipeline from logits to a token, for draft and target alike."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from tandem.workers.errors import RequestError
from tandem.workers.processors.chain import Chain, process
from tandem.workers.request import Request
from tandem.workers.sampling.noise import shared_key
from tandem.workers.speculation.batch import Slot

COLDEST = 1e-30  # a lower temperature would round to 0 in float32


def temperature(request: Request) -> float:
    return 1.0 if request.temperature is None else request.temperature


def uses_rejection(request: Request) -> bool:
    """Unseeded sampling tests guesses by p/q. Greedy and seeded requests share the draft's noise instead."""
    return request.seed is None and temperature(request) > 0


def upload(values: Sequence[float], like: Tensor) -> Tensor:
    """Numbers on the device of `like`. Indexing by a list, or `torch.tensor(device=)`, would wait for a GPU."""
    return torch.tensor(values).to(like.device, non_blocking=True)


def _kernels(batched: bool) -> ModuleType:
    """Imported late: each form needs a compiler, numba or Triton, that the other's machine may lack."""
    if batched:
        from tandem.workers.sampling import cuda_kernels

        return cuda_kernels
    from tandem.workers.sampling import cpu_kernels

    return cpu_kernels


@dataclass(frozen=True, slots=True)
class Row:
    """The choice of one token: a sequence, after `depth` of this step's proposals."""

    slot: Slot
    depth: int
    chain: Chain  # the sequence's own for the target, a fork for the draft

    @property
    def request(self) -> Request:
        return self.slot.sequence.job.request


class Sampler:
    def __init__(self, device: torch.device, seed: int | None = None, *, as_gpu: bool = False) -> None:
        """`seed` fixes the randomness of unseeded requests, and `as_gpu` takes a GPU's kernels on CPU, for tests."""
        self._random = random.Random(seed)
        self._kernels = _kernels(as_gpu or device.type != "cpu")
        row = torch.zeros(1, 4, device=device)  # compiles the kernels now, not in a request's step
        self._kernels.truncate(row, [2], [0.5], [-1.0])
        self._kernels.draw(row, [0])

    def shape(self, rows: list[Row], logits: Tensor) -> dict[int, RequestError]:
        """Apply processors, temperature, top-k, top-p and min-p to `logits`, [rows, vocab], in place.

        Returns the rows that failed. They are left flat, so that the others can go on.
        """
        ruled = [index for index, row in enumerate(rows) if row.chain]
        errors: dict[int, RequestError] = {}
        if ruled:
            places = None if len(ruled) == len(rows) else upload(ruled, logits)
            part = logits if places is None else logits.index_select(0, places)
            histories = [rows[index].slot.history(rows[index].depth) for index in ruled]
            failed = process([rows[index].chain for index in ruled], histories, part)
            errors = {ruled[index]: error for index, error in failed.items()}
            if places is not None:
                logits.index_copy_(0, places, part)
            if errors:
                logits[list(errors)] = 0
        if any(temperature(row.request) for row in rows):
            self._narrow([row.request for row in rows], logits)
        return errors

    def draw(self, rows: list[Row], logits: Tensor) -> Tensor:
        """One token for each shaped row, [rows]; -1 where the model's logits were not numbers."""
        tokens = self._kernels.draw(logits, [self._key(row) for row in rows])
        return tokens.where(logits.gather(1, tokens[:, None])[:, 0].isfinite(), -1)

    def correct(self, logits: Tensor, guesses: list[int], q: Tensor) -> Tensor:
        """Rejection sampling, as logits to draw from: the guess with min(1, p/q), else max(0, p - q)."""
        p = logits.softmax(-1)  # [rows, vocab]
        guess = upload(guesses, logits)[:, None]
        chance = upload([self._random.random() for _ in guesses], logits)[:, None]
        rest = (p - q).clamp_min_(0)
        # Where p and q differ by rounding alone, nothing is left to recover from.
        kept = (chance * q.gather(1, guess) < p.gather(1, guess)) | (rest.amax(-1, keepdim=True) == 0)
        taken = kept.to(rest.dtype)
        self._kernels.take_logs(rest.mul_(1 - taken).scatter_(1, guess, taken))
        return rest

    def _narrow(self, requests: list[Request], logits: Tensor) -> None:
        scales = [max(temperature(request) or 1.0, COLDEST) for request in requests]
        logits -= logits.amax(-1, keepdim=True)
        logits /= upload(scales, logits)[:, None]
        top_k = [request.top_k or 0 for request in requests]
        top_p = [float(request.top_p or 1) for request in requests]
        floor = [math.log(request.min_p) if request.min_p else -math.inf for request in requests]
        if any(top_k) or min(top_p) < 1 or max(floor) > -math.inf:
            self._kernels.truncate(logits, top_k, top_p, floor)

    def _key(self, row: Row) -> int | None:
        request, sequence = row.request, row.slot.sequence
        if temperature(request) == 0:
            return None
        if request.seed is None:
            return self._random.getrandbits(64)
        return shared_key(request.seed, sequence.index, row.slot.length - len(sequence.job.prompt) + row.depth)
