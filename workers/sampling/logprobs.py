"""What is kept of a row of logits for `logprobs` and `prompt_logprobs`: a few numbers in place of a vocabulary's."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tandem.workers.limits import MAX_LOGPROBS
from tandem.workers.protocol import Logprob

NOT_FINITE = "the model's logits hold NaN or infinity"
# One token's logprob and rank, and the likeliest tokens, best first. There are always as many as a request may ask for,
# so that no result depends on who asked. A smaller vocabulary leaves ids of -1.
SCORE = np.dtype([("logprob", "f4"), ("rank", "i4"), ("top_ids", "i4", MAX_LOGPROBS), ("top", "f4", MAX_LOGPROBS)])

Scores = NDArray[np.void]  # [rows] of SCORE


def empty_scores(rows: int) -> Scores:
    scores = np.zeros(rows, SCORE)
    scores["top_ids"] = -1
    return scores


def as_logprobs(tokens: Sequence[int], scores: Scores, count: int, bytes_of: Callable[[int], bytes]) -> list[Logprob]:
    """Each with `count` alternatives."""
    columns = scores["logprob"], scores["rank"], scores["top_ids"][:, :count], scores["top"][:, :count]
    entries = []
    for token, own, rank, ids, values in zip(tokens, *(column.tolist() for column in columns), strict=True):
        top = tuple(Logprob(i, value, bytes_of(i)) for i, value in zip(ids, values, strict=True) if i >= 0)
        entries.append(Logprob(token, own, bytes_of(token), top, rank))
    return entries
