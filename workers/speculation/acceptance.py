"""How often each kind of guess has been right on this worker."""

from bisect import bisect
from collections import Counter, deque
from typing import Literal, NamedTuple

CONFIDENCE_EDGES = (0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9, 0.97)
PRIOR_WEIGHT = 3.0  # a kind's prior counts as this many trials
MEMORY = 0.99  # what is left of a kind's past after each new trial
FORM_MEMORY, FORM_FADE, FORM_SLACK = 0.95, 0.995, 1.0
RECENT = 48  # the draft's last guesses stand for its next
DUEL_MEMORY = 0.97  # the same as MEMORY, for the draft's record beside free guesses


class Kind(NamedTuple):
    """Guesses of one kind are taken to be equally likely."""

    source: Literal["forced", "prediction", "ngram", "draft"]
    strength: int = 0  # the length of the match, or the band of the draft's confidence
    sampled: bool = False  # false for a greedy request
    seconded: bool | None = None  # whether a free guess, if there was one, agreed with the draft

    @classmethod
    def of_draft(cls, confidence: float, sampled: bool, seconded: bool | None) -> "Kind":
        return cls("draft", bisect(CONFIDENCE_EDGES, confidence), sampled, seconded)

    @property
    def prior(self) -> float:
        if self.source == "forced":
            return 0.98
        if self.source == "draft":
            return 0.2 + 0.7 * self.strength / len(CONFIDENCE_EDGES)
        return self.strength / (self.strength + (1.0 if self.source == "prediction" else 3.5))


class Odds:
    def __init__(self) -> None:
        self._trials: dict[Kind, tuple[float, float]] = {}  # right, all
        self._recent = deque((Kind("draft", band) for band in range(len(CONFIDENCE_EDGES) + 1)), RECENT)
        self._beside = {True: 0.9, False: 0.5}  # the draft's odds where a free guess was right, and where it was wrong

    def of(self, kind: Kind) -> float:
        right, tried = self._trials.get(kind, (0.0, 0.0))
        return (right + PRIOR_WEIGHT * kind.prior) / (tried + PRIOR_WEIGHT)

    def record(self, kind: Kind, was_right: bool) -> None:
        right, tried = self._trials.get(kind, (0.0, 0.0))
        self._trials[kind] = MEMORY * right + was_right, MEMORY * tried + 1
        if kind.source == "draft":
            self._recent.append(kind)

    def record_duel(self, *, draft_right: bool, free_right: bool) -> None:
        self._beside[free_right] += (1 - DUEL_MEMORY) * (draft_right - self._beside[free_right])

    def of_draft_beside(self, kind: Kind) -> float:
        """The draft's odds where there is a free guess of this kind. Text that repeats is easy for the draft too."""
        free = self.of(kind)
        return free * self._beside[True] + (1 - free) * self._beside[False]

    def draft_outlook(self) -> list[tuple[float, float]]:
        """What to expect of the draft's next guess, as (chance, odds of being right) for each kind."""
        return [(count / len(self._recent), self.of(kind)) for kind, count in Counter(self._recent).items()]


class Form:
    """How one sequence's recent guesses from the draft have fared, against the worker's odds for them.

    The worker's odds learn over hundreds of guesses. This learns over a handful, and so notices a text
    that the draft cannot follow.
    """

    __slots__ = ("_expected", "_right")

    def __init__(self) -> None:
        self._right = self._expected = 0.0

    @property
    def factor(self) -> float:
        """At most 1, and 1 for a run of bad luck that is no longer than usual."""
        return min(1.0, (self._right + FORM_SLACK) / max(self._expected, FORM_SLACK))

    def record(self, odds: float, was_right: bool) -> None:
        self._right = FORM_MEMORY * self._right + was_right
        self._expected = FORM_MEMORY * self._expected + odds

    def fade(self) -> None:
        """Count a step without a guess, so that the draft gets another chance in time."""
        self._right *= FORM_FADE
        self._expected *= FORM_FADE
