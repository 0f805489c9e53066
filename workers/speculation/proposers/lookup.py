"""Proposals found by searching tokens: n-grams of the sequence itself, and the request's prediction."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tandem.workers.processors.share import clock
from tandem.workers.sampling.rows import temperature
from tandem.workers.speculation.acceptance import Category
from tandem.workers.speculation.proposer import Draft, Proposer
from tandem.workers.speculation.scheduled import Proposal

MATCH_LENGTHS = (1, 2, 3, 4, 6, 12, 24)
ANCHOR_LENGTH = 4  # a match this long moves the position in the prediction
_START = chr(0x10FFFF) * 3  # no token's character; it matches the start of an answer to the start of its prediction


class Match(NamedTuple):
    token: int
    length: int  # one of MATCH_LENGTHS: the longer, the likelier the token


def _as_text(tokens: Iterable[int]) -> str:
    """One character per token, so that `str.find` does the searching."""
    return "".join(map(chr, tokens))


class NgramSearch:
    def __init__(self) -> None:
        self._history = ""

    def find(self, tokens: Sequence[int], draft_tokens: Sequence[int]) -> Match | None:
        """What followed the latest, longest earlier occurrence of the text's tail."""
        self._history += _as_text(tokens[len(self._history) :])
        text, best = self._history + _as_text(draft_tokens) if draft_tokens else self._history, None
        for length in MATCH_LENGTHS:
            at = text.rfind(text[-length:], 0, len(text) - 1)
            if at < 0:
                break
            best = Match(ord(text[at + length]), length)
        return best


class PredictionSearch:
    def __init__(self, prompt_length: int, prediction: Sequence[int]) -> None:
        self._prompt_length = prompt_length
        self._prediction = _START + _as_text(prediction)
        self._position = 0  # in the prediction: the end of the last long match

    def find(self, tokens: Sequence[int], draft_tokens: Sequence[int]) -> Match | None:
        """What the prediction has next. Among equal matches, the first from the last known position wins."""
        recent = tokens[max(self._prompt_length, len(tokens) - MATCH_LENGTHS[-1]) :]
        tail = _START + _as_text(recent) + _as_text(draft_tokens)
        last, best, end = len(self._prediction) - 1, None, 0
        for length in MATCH_LENGTHS:
            if length > len(tail):
                break
            at = self._prediction.find(tail[-length:], max(0, self._position - length + 1), last)
            if at < 0:
                at = self._prediction.rfind(tail[-length:], 0, last)
            if at < 0:
                break
            end = at + length
            best = Match(ord(self._prediction[end]), length)
        if best and best.length >= ANCHOR_LENGTH and not draft_tokens:
            self._position = end
        return best


class NgramProposer(Proposer):
    """Prompt lookup: text that has occurred before in the prompt or the answer tends to go on as it did then."""

    name = "ngram"
    even_length = 3.5  # a match this long is at first assumed to be right half of the time

    def __init__(self) -> None:
        self._categories = {
            (length, sampled): Category(self.name, length / (length + self.even_length), sampled)
            for length in MATCH_LENGTHS
            for sampled in (False, True)
        }

    def propose(self, drafts: list[Draft]) -> dict[Draft, Proposal]:
        proposals = {}
        for draft in drafts:
            sequence = draft.entry.sequence
            if self not in sequence.proposer_state:
                sequence.proposer_state[self] = self._new_search(draft)
            if not (search := sequence.proposer_state[self]):
                continue
            started = clock()
            if match := search.find(sequence.tokens, draft.entry.draft_tokens):
                category = self._categories[match.length, temperature(sequence.job.request) > 0]
                proposals[draft] = Proposal(match.token, category)
            sequence.chain.share.charge(started)
        return proposals

    def _new_search(self, draft: Draft) -> NgramSearch | PredictionSearch | None:
        return NgramSearch()


class PredictionProposer(NgramProposer):
    """The same search, in the text that the request says its answer will resemble."""

    name = "prediction"
    even_length = 1.0

    def _new_search(self, draft: Draft) -> PredictionSearch | None:
        job = draft.sequence.job
        return PredictionSearch(len(job.prompt), job.prediction) if job.prediction else None
