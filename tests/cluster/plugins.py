"""Processors that let a test decide what a real model says, and when it fails."""

from pydantic import BaseModel

from tandem import LogitsProcessor


class Say(LogitsProcessor):
    """Push for one text and then the end, wherever the request's hard masks allow it."""

    pure = True

    class Params(BaseModel):
        text: str

    def __call__(self, tokens, logits):
        said, text = self.tokenizer.decode(tokens.output), self.params.text
        usual = tuple(self._ids(text))
        if said == text:
            logits[self.tokenizer.eos_token_id] = 2000
        elif usual[: len(tokens.output)] == tokens.output:
            logits[usual[len(tokens.output)]] = 2000
        if text.startswith(said) and (rest := text[len(said) :]):
            logits[self._ids(rest[0])[0]] += 500
            logits[self._ids(rest)[0]] += 1000
        return logits

    def _ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)


class FailAfter(LogitsProcessor):
    """Raise once the answer has some tokens."""

    pure = True

    class Params(BaseModel):
        tokens: int

    def __call__(self, tokens, logits):
        if len(tokens.output) >= self.params.tokens:
            raise RuntimeError("as asked")
        return logits
