"""A fixed amount added to chosen tokens."""

from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field
from torch import Tensor

from tandem.workers import limits
from tandem.workers.processors.base import TokenId, Tokens
from tandem.workers.processors.builtin.base import (
    Builtin,
    Constant,
    Stage,
    StrictParams,
    as_ids,
    constant_index,
    joined,
)
from tandem.workers.request import FEW_BIASES, Bias


class LogitBias(Builtin):
    """Add a fixed amount to the logits of chosen tokens."""

    stage = Stage.BIAS
    reads_tokens = False

    class Params(StrictParams):
        bias: Annotated[dict[TokenId, Bias], FEW_BIASES] = Field(
            max_length=limits.MAX_LOGIT_BIASES, description="Token id to amount."
        )

    def prepare(self) -> None:
        self._ids = Constant(as_ids(list(self.params.bias)))
        self._amounts = Constant(np.array(list(self.params.bias.values()), np.float32))

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        index = constant_index(logits, rows, [each._ids for each in instances])
        logits.put_(index, joined(logits, [each._amounts for each in instances]), accumulate=True)
