"""Processors that the cluster's tests and the chaos benchmark name in their requests."""

import time

from pydantic import BaseModel

from tandem import LogitsProcessor


class ArgmaxPenalty(LogitsProcessor):
    """Penalizes the tokens that were recently the argmax. Its state follows from logits, not from tokens."""

    class Params(BaseModel):
        weight: float = 0.5

    def __init__(self, tokenizer, params):
        super().__init__(tokenizer, params)
        self.top_counts = {}

    def __call__(self, tokens, logits):
        top = int(logits.argmax())
        for token_id, count in self.top_counts.items():
            logits[token_id] -= self.params.weight * count
        self.top_counts[top] = self.top_counts.get(top, 0) + 1
        if len(self.top_counts) > 8:
            del self.top_counts[next(iter(self.top_counts))]
        return logits


class Faulty(LogitsProcessor):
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


FLAGS = ("--plugin", f"argmax_penalty={__name__}:ArgmaxPenalty", "--plugin", f"faulty={__name__}:Faulty")
