"""Acceptance statistics: how often each category of proposal has been right on this worker."""

from collections import Counter, deque
from typing import NamedTuple

PRIOR_WEIGHT = 3.0  # a category's prior counts as this many trials
MODEL_PRIORS = tuple(0.2 + 0.7 * band / 8 for band in range(9))  # of a model's proposals, by its confidence in them
DECAY = 0.99  # the weight that a category's past keeps after each new trial
COMPARISON_DECAY = 0.97  # the same, for a proposer's record at positions that also had a free proposal
RECENT = 48  # proposals from which a proposer's next is predicted
SEQUENCE_DECAY, SEQUENCE_RECOVERY, SEQUENCE_SLACK = 0.95, 0.995, 1.0


class Category(NamedTuple):
    """Proposals of one category are taken to have one acceptance rate."""

    proposer: str
    prior: float  # the rate before any is measured; it also tells apart match lengths, or levels of confidence
    sampled: bool = False  # false for a greedy request
    agrees: bool | None = None  # whether it equals the best free proposal, if there was one


class AcceptanceRates:
    def __init__(self) -> None:
        self._trials: dict[Category, tuple[float, float]] = {}  # accepted, all

    def __getitem__(self, category: Category) -> float:
        accepted, tried = self._trials.get(category, (0.0, 0.0))
        return (accepted + PRIOR_WEIGHT * category.prior) / (tried + PRIOR_WEIGHT)

    def record(self, category: Category, accepted: bool) -> float:
        """Returns the rate before this trial."""
        before, tried = self._trials.get(category, (0.0, 0.0))
        self._trials[category] = DECAY * before + accepted, DECAY * tried + 1
        return (before + PRIOR_WEIGHT * category.prior) / (tried + PRIOR_WEIGHT)


class Forecast:
    """What to expect of a proposer that has a cost, before it is run."""

    def __init__(self, proposer: str, priors: tuple[float, ...], rates: AcceptanceRates) -> None:
        self._rates = rates
        self._recent = deque((Category(proposer, prior) for prior in priors), RECENT)
        self._rate_if_free = {True: 0.9, False: 0.5}  # where the free proposal was right, and where it was wrong
        self.update()

    def update(self) -> None:
        """Set `outcomes`: for each category that the next proposal may have, its probability and acceptance rate."""
        self.outcomes = [(n / len(self._recent), self._rates[each]) for each, n in Counter(self._recent).items()]
        self.rate = sum(probability * rate for probability, rate in self.outcomes)

    def record(self, category: Category, accepted: bool, free_was_right: bool | None) -> None:
        self._recent.append(category)
        if free_was_right is not None:
            rate = self._rate_if_free[free_was_right]
            self._rate_if_free[free_was_right] = rate + (1 - COMPARISON_DECAY) * (accepted - rate)

    def rate_beside(self, free: Category) -> float:
        """Its acceptance rate where there is a free proposal of this category. Repeated text is easy for it too."""
        chance = self._rates[free]
        compared = chance * self._rate_if_free[True] + (1 - chance) * self._rate_if_free[False]
        # A proposer that is skipped gets no new comparisons, so its overall rate is a floor.
        return max(compared, self.rate)


class SequenceAcceptance:
    """One sequence's recent acceptance, relative to what the worker's rates predicted.

    The worker's rates move over hundreds of proposals. This moves over a few, and so detects a text that a model
    predicts badly.
    """

    __slots__ = ("_accepted", "_expected")

    def __init__(self) -> None:
        self._accepted = self._expected = 0.0

    @property
    def factor(self) -> float:
        """At most 1, and 1 for a run of rejections of ordinary length."""
        return min(1.0, (self._accepted + SEQUENCE_SLACK) / max(self._expected, SEQUENCE_SLACK))

    def record(self, expected: float, accepted: bool) -> None:
        self._accepted = SEQUENCE_DECAY * self._accepted + accepted
        self._expected = SEQUENCE_DECAY * self._expected + expected

    def recover(self) -> None:
        """Called each step, so that a sequence which gets no proposals is tried again in time."""
        self._accepted *= SEQUENCE_RECOVERY
        self._expected *= SEQUENCE_RECOVERY
