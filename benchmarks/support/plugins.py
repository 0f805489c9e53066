"""Processors that the cluster's tests and the chaos benchmark name in their requests."""

import time

from pydantic import BaseModel

from tandem import LogitsProcessor


class Grudge(LogitsProcessor):
    """Holds it against each token that was ever the favourite. Its state follows from logits, not from tokens."""

    class Params(BaseModel):
        weight: float = 0.5

    def __init__(self, tokenizer, params):
        super().__init__(tokenizer, params)
        self.favourites = {}

    def __call__(self, tokens, logits):
        favourite = int(logits.argmax())
        for token_id, count in self.favourites.items():
            logits[token_id] -= self.params.weight * count
        self.favourites[favourite] = self.favourites.get(favourite, 0) + 1
        if len(self.favourites) > 8:
            del self.favourites[next(iter(self.favourites))]
        return logits


class Trouble(LogitsProcessor):
    """Takes `seconds` over each token, and raises at token `fail_at`."""

    class Params(BaseModel):
        seconds: float = 0.0
        fail_at: int = -1
        forks: bool = True

    def __call__(self, tokens, logits):
        time.sleep(self.params.seconds)
        if len(tokens.output) == self.params.fail_at:
            raise ValueError("asked for")
        return logits

    def fork(self):
        if not self.params.forks:
            raise TypeError("asked for")
        return super().fork()


FLAGS = ("--plugin", f"grudge={__name__}:Grudge", "--plugin", f"trouble={__name__}:Trouble")
