"""The base class of the built-in processors: their order, and in-place operations over many rows."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from tandem.workers.chat_format import AnswerLayout
from tandem.workers.checkpoint.hf_types import PreTrainedTokenizerBase
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.processors.base import LogitsProcessor, Tokens
from tandem.workers.processors.vocabulary import Vocabulary, vocabulary_of
from tandem.workers.transfer import upload

Ids = NDArray[np.int64]
NO_IDS: Ids = np.empty(0, np.int64)


class Stage(IntEnum):
    """The order in which processors run. Those after LISTED are the hard masks, which nothing can undo."""

    BIAS = 0
    REPETITION = 1
    FREQUENCY = 2
    PRESENCE = 3
    LISTED = 4
    ALLOWED_IDS = 5
    BAD_WORDS = 6
    NGRAMS = 7
    GRAMMAR = 8
    MIN_TOKENS = 9
    THINKING_BUDGET = 10


@dataclass(frozen=True, slots=True)
class RequestInfo:
    """What a built-in knows of its request beyond its own parameters."""

    vocabulary: Vocabulary
    end_ids: tuple[int, ...]  # the tokens that end this request's answer
    layout: AnswerLayout | None = None
    grammar: str = ""  # its constraint, if a gateway has translated that already


class StrictParams(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Builtin(LogitsProcessor):
    pure = True
    version = "1"
    stage: ClassVar[Stage]
    reads_tokens = True  # on the host. While a GPU drafts, it then acts only until the first token is drawn there.
    no_token_message = "it leaves no token to choose; loosen it, or the processors before it"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, params: Any, info: RequestInfo | None = None) -> None:
        super().__init__(tokenizer, params)
        self.request_info = info or _default_request_info(tokenizer)
        self.prepare()

    def prepare(self) -> None:
        """Precompute whatever depends only on the parameters."""

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        """Change the given distinct rows of `logits` in place. Whatever can fail comes before the first write."""
        raise NotImplementedError

    def __call__(self, tokens: Tokens, logits: Tensor) -> Tensor:
        self.apply([self], [tokens], logits[None], [0])
        return logits

    @classmethod
    def batch(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor) -> Tensor:
        cls.apply(instances, tokens, logits, range(len(instances)))
        return logits

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A subclass's own state is copied; the model's tables are shared."""
        memo.update({id(shared): shared for shared in (self.tokenizer, self.request_info)})
        copied = memo[id(self)] = copy.copy(self)
        copied.__dict__ = copy.deepcopy(self.__dict__, memo)
        return copied


class Constant:
    """An array of a processor's that never changes. It is uploaded once, and then stays on the device."""

    def __init__(self, values: NDArray[Any]) -> None:
        self.values = values
        self._copies: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        if device not in self._copies:
            self._copies[device] = upload(self.values, device)
        return self._copies[device]


def joined(logits: Tensor, constants: Sequence[Constant]) -> Tensor:
    device = logits.device
    return torch.cat([each.on(device) for each in constants])


def constant_index(logits: Tensor, rows: Sequence[int], ids: Sequence[Constant]) -> Tensor:
    """`flat_index` for ids that never change."""
    if logits.device.type == "cpu":
        return flat_index(logits, rows, [each.values for each in ids])
    lengths = [len(each.values) for each in ids]
    starts, repeats = upload(np.array([np.multiply(rows, logits.shape[1]), lengths]), logits.device)
    return joined(logits, ids).add_(starts.repeat_interleave(repeats, output_size=sum(lengths)))


def as_ids(ids: Sequence[int]) -> Ids:
    return np.fromiter(ids, np.int64, len(ids))


def flat_index(logits: Tensor, rows: Sequence[int], ids: Sequence[Ids]) -> Tensor:
    """The index into flattened `logits` of each row's token ids, for `take` and `put_`."""
    width = logits.shape[1]
    flat = np.concatenate([some + row * width for row, some in zip(rows, ids, strict=True)])
    return upload(flat, logits.device)


def per_id(logits: Tensor, per_row: NDArray[Any], ids: Sequence[Ids]) -> Tensor:
    """Each row's value once for each of its ids, in the order of `flat_index`."""
    return upload(per_row.repeat([len(some) for some in ids]), logits.device)


def add(logits: Tensor, rows: Sequence[int], ids: Sequence[Ids], amounts: Sequence[NDArray[Any]]) -> None:
    """Add to each row's logits at its own distinct ids."""
    values = upload(np.concatenate(amounts, dtype=np.float32), logits.device)
    logits.put_(flat_index(logits, rows, ids), values, accumulate=True)


def ban(logits: Tensor, rows: Sequence[int], ids: Sequence[Ids]) -> None:
    index = flat_index(logits, rows, ids)
    logits.put_(index, logits.new_full(index.shape, -torch.inf))


def keep_only(logits: Tensor, rows: Sequence[int], index: Tensor, values: Tensor) -> None:
    """Ban everything in `rows` but the flat indices `index`, which get `values`."""
    logits.index_fill_(0, upload(list(rows), logits.device), -torch.inf)
    logits.put_(index, values)


@lru_cache(maxsize=4)
def _default_request_info(tokenizer: PreTrainedTokenizerBase) -> RequestInfo:
    """Derived from the tokenizer, for an instance that is built directly or as a plugin's base class."""
    ends = () if tokenizer.eos_token_id is None else (tokenizer.eos_token_id,)
    return RequestInfo(vocabulary_of(ModelInfo("", tokenizer, len(tokenizer), 0, ends)), ends)
