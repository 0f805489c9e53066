"""Proposals that cost nothing: what followed the same tokens before, or does in the prediction."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

MATCH_LENGTHS = (1, 2, 3, 4, 6, 12, 24)
ANCHORED = 4  # a match this long moves the place in the prediction
_START = chr(0x10FFFF) * 3  # no token's character; an answer's start matches its prediction's


class Match(NamedTuple):
    token: int
    length: int  # one of MATCH_LENGTHS: the longer, the likelier the token


def _spell(tokens: Iterable[int]) -> str:
    """One character per token, so that `str.find` does the searching."""
    return "".join(map(chr, tokens))


class Lookup:
    def __init__(self, prompt: Sequence[int], prediction: Sequence[int]) -> None:
        self._prompt_length = len(prompt)
        self._history = ""
        self._prediction = _START + _spell(prediction) if prediction else ""
        self._place = 0  # in the prediction: the end of the last good match

    def catch_up(self, tokens: Sequence[int]) -> None:
        """Take in the sequence's committed tokens."""
        self._history += _spell(tokens[len(self._history) :])

    def repeated(self, ahead: Sequence[int]) -> Match | None:
        """What followed the latest, longest earlier occurrence of the text's tail. `ahead` is proposed so far."""
        text, best = self._history + _spell(ahead), None
        for length in MATCH_LENGTHS:
            at = text.rfind(text[-length:], 0, len(text) - 1)
            if at < 0:
                break
            best = Match(ord(text[at + length]), length)
        return best

    def predicted(self, ahead: Sequence[int]) -> Match | None:
        """What the prediction has next. Among equal matches, the first from the last known place wins."""
        if not self._prediction:
            return None
        tail = _START + self._history[max(self._prompt_length, len(self._history) - MATCH_LENGTHS[-1]) :]
        tail += _spell(ahead)
        last, best, end = len(self._prediction) - 1, None, 0
        for length in MATCH_LENGTHS:
            if length > len(tail):
                break
            at = self._prediction.find(tail[-length:], max(0, self._place - length + 1), last)
            if at < 0:
                at = self._prediction.rfind(tail[-length:], 0, last)
            if at < 0:
                break
            end = at + length
            best = Match(ord(self._prediction[end]), length)
        if best and best.length >= ANCHORED and not ahead:
            self._place = end
        return best
