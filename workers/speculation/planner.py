"""When speculation pays. Everything is priced in tokens: time costs what it would have yielded."""

from collections.abc import Callable
from itertools import accumulate

from tandem.workers.speculation.acceptance import Kind, Odds
from tandem.workers.speculation.costs import CostCurve

GAIN_MEMORY = 0.93
PROBE_SHARE = 0.005  # of the time, spent on seeing whether a draft that stopped paying pays again
HORIZON = 96  # steps over which a draft must earn back the time that it takes to catch up


class Planner:
    def __init__(self, target_cost: CostCurve, draft_cost: CostCurve | None) -> None:
        self.odds = Odds()
        self.target_cost = target_cost
        self.draft_cost = draft_cost
        self.rows = 0  # of the target's pass, as planned so far
        self._plain_rate = self._rate = 0.0  # tokens a second: without speculation, and with it
        self._yielded = self._plain_yield = 1.0  # recent tokens, and those that plain steps would have made
        self._outlook: list[tuple[float, float]] = []
        self._probe_seconds = 0.0

    def begin(self, rows: int, decoding: int) -> None:
        """Start on a step that has `rows` rows before any proposal, for `decoding` streams."""
        self.rows = rows
        self._plain_rate = decoding / self.target_cost(decoding)
        self._rate = self._plain_rate * max(1.0, self._yielded / self._plain_yield)
        self._outlook = self.odds.draft_outlook() if self.draft_cost else []

    def finish(self, tokens: int, seconds: float) -> None:
        """Learn from a step in which every sequence was decoding."""
        self._yielded = GAIN_MEMORY * self._yielded + tokens
        self._plain_yield = GAIN_MEMORY * self._plain_yield + self._plain_rate * seconds
        self._probe_seconds += PROBE_SHARE * seconds

    def price(self, more: int) -> float:
        """Of `more` further rows in the target's pass."""
        return self._rate * (self.target_cost(self.rows + more) - self.target_cost(self.rows))

    def rows_worth(self, worths: list[float]) -> int:
        """How many rows to add, given each one's chance of yielding a token, best first."""
        return _best_count(worths, self.price)

    def prefers_free(self, kind: Kind, *, timed: bool) -> bool:
        """Whether a free guess is as good as the draft's would be, its time counted or not."""
        assert self.draft_cost
        saved = self._plain_rate * self.draft_cost(1) if timed else 0.0
        # A draft that is passed over has no duels to win its name back by, so its average counts as well.
        average = sum(chance * right for chance, right in self._outlook)
        return self.odds.of(kind) + saved >= max(average, self.odds.of_draft_beside(kind))

    def draft_worth(self, survival: float, lag: int, tokens_left: int, rivals: int) -> float:
        """What one more guess of the draft should gain, for a sequence of which it lacks `lag` tokens."""
        assert self.draft_cost
        row = self.price(rivals) / rivals
        gain = sum(chance * max(0.0, survival * right - row) for chance, right in self._outlook)
        catching_up = self.draft_cost(lag + 1) - self.draft_cost(1)
        return gain - self._plain_rate * catching_up / min(HORIZON, tokens_left / 2)

    def drafts_worth(self, worths: list[float]) -> int:
        """For how many sequences to run the draft, given `draft_worth` of each, best first."""
        cost = self.draft_cost
        assert cost
        best = _best_count(worths, lambda count: self._rate * cost(count))
        if best:
            self._probe_seconds = 0.0
        return best

    def affords_probe(self, lag: int) -> bool:
        """Whether enough time has passed without the draft to try it once."""
        assert self.draft_cost
        seconds = self.draft_cost(lag + 1)
        if seconds > self._probe_seconds:
            return False
        self._probe_seconds -= seconds
        return True


def _best_count(worths: list[float], price: Callable[[int], float]) -> int:
    profits = [0.0, *(total - price(count) for count, total in enumerate(accumulate(worths), 1))]
    return profits.index(max(profits))
