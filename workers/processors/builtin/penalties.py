"""The three penalties on tokens that have been seen. Each touches those tokens' logits and no others."""

from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from tandem.workers import limits
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.builtin.base import Builtin, Ids, Stage, StrictParams, add, flat_index, per_id
from tandem.workers.processors.builtin.indexes import Counts, OutputCounts
from tandem.workers.request import Penalty

Window = Annotated[
    int | None, Field(ge=1, lt=2**32, description="Look at this many last tokens instead, of prompt and output alike.")
]


def _seen(processor: Builtin, tokens: Tokens, index: type[Counts]) -> tuple[Ids, Ids]:
    """The distinct tokens that the processor looks at, and the count of each."""
    if window := processor.params.window:
        return np.unique(np.array(tokens.view.last(window), np.int64), return_counts=True)
    return tokens.view.index_of(index).at(tokens.view)


class RepetitionPenalty(Builtin):
    """Divide the positive logits, and multiply the negative ones, of tokens in the prompt or the output."""

    stage = Stage.REPETITION

    class Params(StrictParams):
        penalty: float = Field(ge=1 / limits.MAX_PENALTY, le=limits.MAX_PENALTY, description="1 has no effect.")
        window: Window = None

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        ids = [_seen(each, seen, Counts)[0] for each, seen in zip(instances, tokens, strict=True)]
        penalties = per_id(logits, np.array([each.params.penalty for each in instances], np.float32), ids)
        index = flat_index(logits, rows, ids)
        scores = logits.take(index)
        logits.put_(index, torch.where(scores < 0, scores * penalties, scores / penalties))


class FrequencyPenalty(Builtin):
    """Subtract the penalty from a token's logit once for each time that it is in the output."""

    stage = Stage.FREQUENCY

    class Params(StrictParams):
        penalty: Penalty = Field(description="0 has no effect; below 0 favours repeats.")
        window: Window = None

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        found = (_seen(each, seen, OutputCounts) for each, seen in zip(instances, tokens, strict=True))
        ids, counts = zip(*found, strict=True)
        add(logits, rows, ids, [count * -each.params.penalty for each, count in zip(instances, counts, strict=True)])


class PresencePenalty(Builtin):
    """Subtract the penalty from the logit of each token that is in the output."""

    stage = Stage.PRESENCE

    class Params(StrictParams):
        penalty: Penalty = Field(description="0 has no effect; below 0 favours repeats.")
        window: Window = None

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        ids = [_seen(each, seen, OutputCounts)[0] for each, seen in zip(instances, tokens, strict=True)]
        add(logits, rows, ids, [np.full(len(i), -each.params.penalty) for each, i in zip(instances, ids, strict=True)])
