"""Two logits processors. Installing this package is all that a Tandem server needs in order to offer them."""

from pydantic import BaseModel, Field

from tandem import LogitsProcessor


class Boost(LogitsProcessor):
    """Multiply one token's logit."""

    class Params(BaseModel):
        token_id: int
        factor: float = 100.0

    def __call__(self, tokens, logits):  # tokens.prompt, tokens.output; logits: float32 [vocab]
        logits[self.params.token_id] *= self.params.factor
        return logits


class ThinkingBudget(LogitsProcessor):
    """Force a closing text once a section that the prompt or the answer opened has used up its tokens."""

    class Params(BaseModel):
        budget: int = Field(ge=0, description="Tokens of the answer that one section may hold.")
        opening: str = Field(default="<think>", min_length=1, max_length=256)
        closing: str = Field(default="</think>", min_length=1, max_length=256)

    def __init__(self, tokenizer, params):
        super().__init__(tokenizer, params)
        self.closing_ids = tokenizer.encode(params.closing, add_special_tokens=False)
        self.read = None  # tokens of the output that have been looked at
        self.recent = ""  # the text since the last marker, as far back as a marker can reach
        self.spent = None  # tokens in the open section; None outside one

    def __call__(self, tokens, logits):
        if self.read is None:
            self.read = 0
            self.scan(self.tokenizer.decode(tokens.prompt))
        for token_id in tokens.output[self.read :]:
            if self.spent is not None:
                self.spent += 1
            self.scan(self.tokenizer.decode([token_id]))
            if self.spent == self.params.budget + len(self.closing_ids):
                self.spent, self.recent = None, ""
        self.read = len(tokens.output)
        if self.spent is not None and self.spent >= self.params.budget:
            logits[:] = -float("inf")
            logits[self.closing_ids[self.spent - self.params.budget]] = 0.0
        return logits

    def scan(self, text):
        """Follow the markers, which may be split over several tokens."""
        opening, closing = self.params.opening, self.params.closing
        self.recent += text
        while (marker := opening if self.spent is None else closing) in self.recent:
            self.recent = self.recent.partition(marker)[2]
            self.spent = 0 if self.spent is None else None
        self.recent = self.recent[-max(len(opening), len(closing)) :]
