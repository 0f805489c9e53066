"""The class that every logits processor derives from, built in or a plugin."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationInfo

from tandem.workers.processors.history import History, View

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase


def _in_vocabulary(token_id: int, info: ValidationInfo) -> int:
    size = (info.context or {}).get("vocab_size")
    if size is not None and token_id >= size:
        raise ValueError(f"a token id must be below the vocabulary's size, {size}")
    return token_id


# The type of a parameter that names a token. An id that the model lacks is refused before the request runs.
TokenId = Annotated[int, Field(ge=0), AfterValidator(_in_vocabulary)]


class _HasView:
    __slots__ = ("view",)
    view: View  # the same tokens without a copy, as the built-ins read them


@dataclass(frozen=True, slots=True)
class Tokens(_HasView):
    """The token ids before the position that is being sampled."""

    prompt: tuple[int, ...]
    output: tuple[int, ...]

    @classmethod
    def of(cls, view: View) -> Tokens:
        """Takes constant time: `output` is made when it is first read."""
        tokens = object.__new__(cls)
        object.__setattr__(tokens, "prompt", view.history.prompt)
        object.__setattr__(tokens, "view", view)
        return tokens

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            """Reached only for a slot that is not filled yet."""
            if name == "output":
                value = self.view.output()
            elif name == "view":
                ids = [*self.prompt, *self.output]
                value = View(History(self.prompt, ids), len(ids))
            else:
                raise AttributeError(f"'Tokens' object has no attribute {name!r}")
            object.__setattr__(self, name, value)
            return value


class LogitsProcessor:
    """Changes the logits of each next token before it is sampled.

    There is one instance per choice. It is called once per output token, in order and with accepted
    tokens only, whether or not the engine speculates. State lives on the instance and must depend on
    those calls alone.
    """

    Params: ClassVar[type[BaseModel]]
    pure: ClassVar[bool] = False  # True: the result depends on the call's arguments alone
    version: ClassVar[str] = ""  # workers must agree on it

    def __init__(self, tokenizer: PreTrainedTokenizerBase, params: Any) -> None:
        self.tokenizer = tokenizer
        self.params = params

    def __call__(self, tokens: Tokens, logits: Tensor) -> Tensor:
        """Return the row of float32 logits, [vocab], changed in place or as a new tensor."""
        raise NotImplementedError

    @classmethod
    def batch(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor) -> Tensor:
        """Process all rows that use this class in one call: [rows, vocab]. Optional.

        The engine uses it for a `pure` class only. If it raises, the rows are retried one by one to find
        the failing request, which would advance a stateful processor twice.
        """
        for row, instance in enumerate(instances):
            logits[row] = instance(tokens[row], logits[row])
        return logits

    def fork(self) -> Self:
        """A copy that processes the draft's proposals and is discarded after the step."""
        return copy.deepcopy(self, {id(self.tokenizer): self.tokenizer})
