"""The three penalties on tokens that have been seen. Each touches those tokens' logits and no others."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from tandem.workers import limits
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.builtin.base import Builtin, Ids, Stage, StrictParams, add, flat_index, per_id
from tandem.workers.processors.builtin.indexes import Counts, OutputCounts
from tandem.workers.processors.device.histories import Histories
from tandem.workers.request import Penalty

ByRow = Sequence[Ids]
Window = Annotated[
    int | None, Field(ge=1, lt=2**32, description="Look at this many last tokens instead, of prompt and output alike.")
]


class _Penalty(Builtin):
    """On a GPU the counts are on the device. On a CPU, and with a window, the host has them."""

    kind: ClassVar[str]
    index: ClassVar[type[Counts]] = OutputCounts

    def prepare(self) -> None:
        self.reads_tokens = self.params.window is not None

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        penalties = [each.params.penalty for each in instances]
        if isinstance(tokens, Histories) and tokens.sources.counts and not instances[0].reads_tokens:
            from tandem.workers.processors.device.penalty_kernel import penalize  # only a GPU's machine has Triton

            penalize(cls.kind, logits, rows, tokens, penalties)
        else:
            ids, counts = zip(*(each._seen(seen) for each, seen in zip(instances, tokens, strict=True)), strict=True)
            cls._change(logits, rows, ids, counts, penalties)

    @staticmethod
    def _change(logits: Tensor, rows: Sequence[int], ids: ByRow, counts: ByRow, by: list[float]) -> None:
        raise NotImplementedError

    def _seen(self, tokens: Tokens) -> tuple[Ids, Ids]:
        """The distinct tokens that it looks at, and the count of each."""
        if window := self.params.window:
            return np.unique(np.array(tokens.view.last(window), np.int64), return_counts=True)
        return tokens.view.index_of(self.index).at(tokens.view)


class RepetitionPenalty(_Penalty):
    """Divide the positive logits, and multiply the negative ones, of tokens in the prompt or the output."""

    stage, kind, index = Stage.REPETITION, "repetition", Counts

    class Params(StrictParams):
        penalty: float = Field(ge=1 / limits.MAX_PENALTY, le=limits.MAX_PENALTY, description="1 has no effect.")
        window: Window = None

    @staticmethod
    def _change(logits: Tensor, rows: Sequence[int], ids: ByRow, counts: ByRow, by: list[float]) -> None:
        penalties = per_id(logits, np.array(by, np.float32), ids)
        index = flat_index(logits, rows, ids)
        scores = logits.take(index)
        logits.put_(index, torch.where(scores < 0, scores * penalties, scores / penalties))


class FrequencyPenalty(_Penalty):
    """Subtract the penalty from a token's logit once for each time that it is in the output."""

    stage, kind = Stage.FREQUENCY, "frequency"

    class Params(StrictParams):
        penalty: Penalty = Field(description="0 has no effect; below 0 favours repeats.")
        window: Window = None

    @staticmethod
    def _change(logits: Tensor, rows: Sequence[int], ids: ByRow, counts: ByRow, by: list[float]) -> None:
        add(logits, rows, ids, [count * -penalty for penalty, count in zip(by, counts, strict=True)])


class PresencePenalty(_Penalty):
    """Subtract the penalty from the logit of each token that is in the output."""

    stage, kind = Stage.PRESENCE, "presence"

    class Params(StrictParams):
        penalty: Penalty = Field(description="0 has no effect; below 0 favours repeats.")
        window: Window = None

    @staticmethod
    def _change(logits: Tensor, rows: Sequence[int], ids: ByRow, counts: ByRow, by: list[float]) -> None:
        add(logits, rows, ids, [np.full(len(some), -penalty) for penalty, some in zip(by, ids, strict=True)])
