"""The three penalties on tokens that have been seen. Each touches those tokens' logits and no others."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from tandem.workers import limits
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.builtin.base import Builtin, Stage, StrictParams, add, flat_index, per_id
from tandem.workers.processors.builtin.indexes import Counts, OutputCounts
from tandem.workers.request import Penalty


class RepetitionPenalty(Builtin):
    """Divide the positive logits, and multiply the negative ones, of tokens in the prompt or the output."""

    stage = Stage.REPETITION

    class Params(StrictParams):
        penalty: float = Field(ge=1 / limits.MAX_PENALTY, le=limits.MAX_PENALTY, description="1 has no effect.")

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        ids = [seen.view.index_of(Counts).at(seen.view)[0] for seen in tokens]
        penalties = per_id(logits, np.array([each.params.penalty for each in instances], np.float32), ids)
        index = flat_index(logits, rows, ids)
        scores = logits.take(index)
        logits.put_(index, torch.where(scores < 0, scores * penalties, scores / penalties))


class FrequencyPenalty(Builtin):
    """Subtract the penalty from a token's logit once for each time that it is in the output."""

    stage = Stage.FREQUENCY

    class Params(StrictParams):
        penalty: Penalty = Field(description="0 has no effect; below 0 favours repeats.")

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        ids, counts = zip(*(seen.view.index_of(OutputCounts).at(seen.view) for seen in tokens), strict=True)
        add(logits, rows, ids, [count * -each.params.penalty for each, count in zip(instances, counts, strict=True)])


class PresencePenalty(Builtin):
    """Subtract the penalty from the logit of each token that is in the output."""

    stage = Stage.PRESENCE

    class Params(StrictParams):
        penalty: Penalty = Field(description="0 has no effect; below 0 favours repeats.")

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        ids = [seen.view.index_of(OutputCounts).at(seen.view)[0] for seen in tokens]
        add(logits, rows, ids, [np.full(len(i), -each.params.penalty) for each, i in zip(instances, ids, strict=True)])
