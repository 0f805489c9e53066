"""The one pipeline from logits to a token, for draft and target alike."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from tandem.workers.errors import RequestError
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.chain import Chain, process
from tandem.workers.request import Request
from tandem.workers.sampling.logprobs import Scores
from tandem.workers.sampling.noise import shared_key

MIN_TEMPERATURE = 1e-30  # a lower temperature would round to 0 in float32


def temperature(request: Request) -> float:
    return 1.0 if request.temperature is None else request.temperature


def uses_rejection(request: Request) -> bool:
    """Unseeded sampling tests proposals by p/q. Greedy and seeded requests share the draft's noise instead."""
    return request.seed is None and temperature(request) > 0


def upload(values: Sequence[float], like: Tensor) -> Tensor:
    """Numbers on the device of `like`. Indexing by a list, or `torch.tensor(device=)`, would wait for a GPU."""
    return torch.tensor(values).to(like.device, non_blocking=True)


def _kernels(on_gpu: bool) -> ModuleType:
    """Imported late: each module needs a compiler, numba or Triton, that the other's machine may lack."""
    if on_gpu:
        from tandem.workers.sampling import cuda_kernels

        return cuda_kernels
    from tandem.workers.sampling import cpu_kernels

    return cpu_kernels


@dataclass(slots=True)
class Row:
    """What decides one token besides its logits."""

    request: Request
    choice: int
    position: int  # in the answer
    chain: Chain  # the sequence's own for the target, a fork for a proposer
    history: Tokens | None  # None if the chain is empty
    seed: int | None = None  # used if the request has none


class Sampler:
    def __init__(self, device: torch.device, seed: int | None = None, *, as_gpu: bool = False) -> None:
        """`seed` fixes the randomness of unseeded requests, and `as_gpu` takes a GPU's kernels on CPU, for tests."""
        self._random = random.Random(seed)
        self._kernels = _kernels(as_gpu or device.type != "cpu")
        row = torch.zeros(1, 4, device=device)  # compiles the kernels now, not in a request's step
        self._kernels.truncate(row, [2], [0.5], [-1.0])
        self.score(row, self._kernels.draw(row, [0]))

    def process_logits(self, rows: list[Row], logits: Tensor) -> dict[int, RequestError]:
        """Apply processors, temperature, top-k, top-p and min-p to `logits`, [rows, vocab], in place.

        Returns the rows that failed. They are set to zero, so that the others can go on.
        """
        with_chain = [index for index, row in enumerate(rows) if row.history]
        errors: dict[int, RequestError] = {}
        if with_chain:
            indices = None if len(with_chain) == len(rows) else upload(with_chain, logits)
            part = logits if indices is None else logits.index_select(0, indices)
            histories = [row.history for row in rows if row.history]
            failed = process([rows[index].chain for index in with_chain], histories, part)
            errors = {with_chain[index]: error for index, error in failed.items()}
            if indices is not None:
                logits.index_copy_(0, indices, part)
            if errors:
                logits[list(errors)] = 0
        if any(temperature(row.request) for row in rows):
            self._scale_and_truncate([row.request for row in rows], logits)
        return errors

    def draw(self, rows: list[Row], logits: Tensor) -> Tensor:
        """One token for each processed row, [rows]; -1 where the model's logits were not numbers."""
        return self._kernels.draw(logits, [self._key(row) for row in rows])

    def score(self, logits: Tensor, tokens: Tensor) -> Scores:
        """The logprobs of one token in each row of the model's own logits, which stay as they are."""
        return self._kernels.score(logits, tokens)

    def rejection_sample(self, logits: Tensor, proposals: list[int], q: Tensor) -> Tensor:
        """Rejection sampling of proposals that were drawn from `q`. Returns logits for `draw`.

        With probability min(1, p/q) a row keeps only its proposal. Otherwise it becomes max(0, p - q).
        """
        p = logits.softmax(-1)  # [rows, vocab]
        proposal = upload(proposals, logits)[:, None]
        uniform = upload([self._random.random() for _ in proposals], logits)[:, None]
        residual = (p - q).clamp_min_(0)
        # Where p and q differ by rounding alone, nothing is left to recover from.
        accepted = (uniform * q.gather(1, proposal) < p.gather(1, proposal)) | (residual.amax(-1, keepdim=True) == 0)
        taken = accepted.to(residual.dtype)
        self._kernels.take_logs(residual.mul_(1 - taken).scatter_(1, proposal, taken))
        return residual

    def _scale_and_truncate(self, requests: list[Request], logits: Tensor) -> None:
        scales = [max(temperature(request) or 1.0, MIN_TEMPERATURE) for request in requests]
        logits -= logits.amax(-1, keepdim=True)
        logits /= upload(scales, logits)[:, None]
        top_k = [request.top_k or 0 for request in requests]
        top_p = [float(request.top_p or 1) for request in requests]
        floor = [math.log(request.min_p) if request.min_p else -math.inf for request in requests]
        if any(top_k) or min(top_p) < 1 or max(floor) > -math.inf:
            self._kernels.truncate(logits, top_k, top_p, floor)

    def new_seed(self) -> int:
        return self._random.getrandbits(64)

    def _key(self, row: Row) -> int | None:
        request = row.request
        if temperature(request) == 0:
            return None
        seed = row.seed if request.seed is None else request.seed
        return self.new_seed() if seed is None else shared_key(seed, row.choice, row.position)
