"""`prompt_logprobs`. Each chunk's logits are reduced to a few numbers a row in the step that computes them.

A cached block has no logits, so its scores are cached too, under the same hash. Prompts that start alike, as the
choices of a question do, are then scored only from where they part.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tandem.workers.checkpoint.token_bytes import TokenBytes
from tandem.workers.errors import RequestError
from tandem.workers.protocol import BLOCK_SIZE, Finished, FinishReason, Output, Piece
from tandem.workers.sampling.logprobs import NOT_FINITE, Scores, as_logprobs, empty_scores
from tandem.workers.sampling.sampler import Sampler
from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.scheduled import Scheduled
from tandem.workers.speculation.verifier import SAMPLER_ROWS
from tandem.workers.transfer import upload

CACHED_BLOCKS = 8192  # of 2.7 kB each
RECALLED_LOGPROBS = 4096  # that one step takes from the cache for all requests, alternatives included

LaunchedScores = list[Callable[[], Scores]]  # of consecutive rows; calling one waits for the device


@dataclass(slots=True, eq=False)
class _Prompt:
    choices: list[Sequence]  # the first scores the prompt, and the others are held until it has
    scores: Scores  # by position; none for those that another worker sent
    sent: int

    @property
    def sequence(self) -> Sequence:
        return self.choices[0]

    @property
    def known(self) -> int:
        return len(self.scores) - self.sequence.unscored

    @property
    def alternatives(self) -> int:
        return self.sequence.job.request.prompt_logprobs or 0

    def hash_at(self, block: int) -> bytes:
        """Empty for a block that the prompt does not fill."""
        return self.sequence.hashes[block] if block < len(self.scores) // BLOCK_SIZE else b""


class Scorer:
    """All of a prompt's scores come before any of its job's tokens."""

    def __init__(self, sampler: Sampler, token_bytes: TokenBytes) -> None:
        self._sampler, self._token_bytes = sampler, token_bytes
        self._prompts: dict[str, _Prompt] = {}  # by job id, oldest first, until they are scored
        self._cache: OrderedDict[bytes, Scores] = OrderedDict()  # least recently used first

    def add(self, choices: list[Sequence]) -> None:
        job = choices[0].job
        if job.request.prompt_logprobs is not None:
            self._prompts[job.id] = _Prompt(choices, empty_scores(len(job.prompt)), job.scored)
            choices[0].unscored = len(job.prompt) - max(1, job.scored)  # nothing predicts the first token
            for sequence in choices:
                sequence.held = True

    def drop(self, job_id: str) -> None:
        self._prompts.pop(job_id, None)

    def recall(self) -> list[Output]:
        """Give new prompts their cached scores. One runs once no more are cached, or about to be."""
        outputs: list[Output] = []
        budget = RECALLED_LOGPROBS
        for prompt in [prompt for prompt in self._prompts.values() if prompt.sequence.held]:
            before = prompt.known
            while (key := prompt.hash_at(block := prompt.known // BLOCK_SIZE)) in self._cache and budget > 0:
                self._cache.move_to_end(key)
                end = (block + 1) * BLOCK_SIZE
                prompt.scores[end - BLOCK_SIZE : end] = self._cache[key]
                prompt.sequence.unscored = len(prompt.scores) - end
                budget -= BLOCK_SIZE * (1 + prompt.alternatives)
            prompt.sequence.held = bool(key) and (key in self._cache or self._is_coming(block, key))
            if prompt.known > before or not prompt.sequence.unscored:
                outputs += self._send(prompt)
        return outputs

    def score(self, batch: list[Scheduled], logits: Tensor) -> tuple[dict[Sequence, LaunchedScores], Tensor]:
        """The scores from a pass's logits, and the rows that are left for the verifier. No sequence changes."""
        if not self._prompts:
            return {}, logits
        scores, others, row = dict[Sequence, LaunchedScores](), list[int](), 0
        for entry in batch:
            sequence = entry.sequence
            if count := max(0, min(entry.end - sequence.first_row, sequence.unscored)):
                following = upload(sequence.tokens[sequence.first_row + 1 :][:count], logits.device)
                parts = zip(logits[row : row + count].split(SAMPLER_ROWS), following.split(SAMPLER_ROWS), strict=True)
                scores[sequence] = [self._sampler.launch_score(*part) for part in parts]
            others += range(row + count, row := row + entry.wanted)
        return scores, logits.index_select(0, upload(others, logits.device)) if others else logits[:0]

    def commit(self, sequence: Sequence, launched: LaunchedScores) -> list[Output]:
        """Raises `RequestError` if they are not numbers."""
        scores = np.concatenate([read() for read in launched])
        if np.isnan(scores["logprob"]).any():
            raise RequestError(NOT_FINITE)
        prompt = self._prompts[sequence.job.id]
        first = prompt.known
        prompt.scores[first : first + len(scores)] = scores
        sequence.unscored -= len(scores)
        for block in range(first // BLOCK_SIZE, prompt.known // BLOCK_SIZE):
            if (start := block * BLOCK_SIZE) >= sequence.job.scored:
                self._cache[sequence.hashes[block]] = prompt.scores[start : start + BLOCK_SIZE].copy()
        while len(self._cache) > CACHED_BLOCKS:
            self._cache.popitem(last=False)
        return self._send(prompt)

    def _is_coming(self, block: int, key: bytes) -> bool:
        running = (other for other in self._prompts.values() if not other.sequence.held)
        return any(other.known // BLOCK_SIZE <= block and other.hash_at(block) == key for other in running)

    def _send(self, prompt: _Prompt) -> list[Output]:
        """The scores that are new. After the last, the job's choices run, or end if it wants no tokens."""
        sequence, job, new = prompt.sequence, prompt.sequence.job, slice(prompt.sent, prompt.known)
        entries = as_logprobs(job.prompt[new], prompt.scores[new], prompt.alternatives, self._token_bytes.token)
        prompt.sent = prompt.known
        outputs: list[Output] = [Piece(job.id, target_steps=0, prompt_logprobs=tuple(entries))] if entries else []
        if sequence.unscored:
            return outputs
        del self._prompts[job.id]
        for choice in prompt.choices:
            choice.held = False
        if job.max_tokens:
            return outputs
        ends = [
            Finished(job.id, index=each.index, target_steps=0, reason=FinishReason.LENGTH) for each in prompt.choices
        ]
        ends[0].cached_tokens = prompt.known // BLOCK_SIZE * BLOCK_SIZE if sequence.cached is None else sequence.cached
        return [*outputs, *ends]
