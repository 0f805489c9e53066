"""Decides when speculation pays. The unit is tokens: a second costs the tokens that it would otherwise yield."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate

from tandem.workers.scheduling.sequence import Sequence
from tandem.workers.speculation.acceptance import AcceptanceRates, Forecast, SequenceAcceptance
from tandem.workers.speculation.costs import CostCurve
from tandem.workers.speculation.proposer import Draft, Proposer
from tandem.workers.speculation.scheduled import Proposal, Scheduled

SPEED_UP_DECAY = 0.93
LOSS_PENALTY = 8.0  # while speculation loses 1%, time is priced this many percent higher: some estimate must be wrong
PROBE_SHARE = 0.005  # of the time, spent on finding out whether a proposer that stopped paying pays again
# Numbers of proposals in a row over which the price of rows is averaged. A kernel's tiles make some rows dearer than
# the next, and a mixture's first rows are its dearest.
RUNS, MIXTURE_RUNS = (1, 2), (1, 2, 4, 8, 16)
HORIZON = 96  # steps over which a proposer must earn back the time that it takes to catch up with a sequence


class Planner:
    def __init__(self, target_cost: CostCurve, proposers: Iterable[Proposer]) -> None:
        self.target_cost = target_cost
        self.rates = AcceptanceRates()
        self.forecasts = {each.name: Forecast(each.name, each.priors, self.rates) for each in proposers if each.cost}
        self.rows = 0  # of the target's pass, as planned so far
        self._plain_speed = self._speed = 0.0  # tokens a second: without speculation, and with it
        self._tokens = self._plain_tokens = 1.0  # made recently, and what plain steps would have made in that time
        self._probe_seconds = dict.fromkeys(self.forecasts, 0.0)  # that each proposer may spend

    def begin(self, rows: int, decoding: int) -> None:
        """Start on a step that has `rows` rows before any proposal, for `decoding` sequences."""
        self.rows = rows
        self._plain_speed = decoding / self.target_cost(decoding)
        speed_up = self._tokens / self._plain_tokens
        self._speed = self._plain_speed * max(speed_up, 1 + LOSS_PENALTY * (1 - speed_up))
        for forecast in self.forecasts.values():
            forecast.update()

    def finish(self, tokens: int, seconds: float) -> None:
        """Learn from a step in which every sequence was decoding."""
        self._tokens = SPEED_UP_DECAY * self._tokens + tokens
        self._plain_tokens = SPEED_UP_DECAY * self._plain_tokens + self._plain_speed * seconds
        for name in self._probe_seconds:
            self._probe_seconds[name] += PROBE_SHARE * seconds

    def record(self, entry: Scheduled, tokens: list[int]) -> None:
        """Score each proposal that verification reached against the token that came."""
        own = self._sequence_acceptance(entry.sequence)
        for acceptance in own.values():
            acceptance.recover()
        for proposal, token in zip(entry.proposals, tokens, strict=False):
            category, accepted, others = proposal.category, proposal.token == token, proposal.alternatives
            expected = self.rates.record(category, accepted)
            if forecast := self.forecasts.get(category.proposer):
                own[category.proposer].record(expected, accepted)
                forecast.record(category, accepted, others[0].token == token if others else None)
            for other in others:
                self.rates.record(other.category, other.token == token)

    def chance(self, draft: Draft, proposal: Proposal) -> float:
        """The probability that the proposal is accepted, if those before it are."""
        own = self._sequence_acceptance(draft.sequence).get(proposal.category.proposer)
        return self.rates[proposal.category] * (own.factor if own else 1.0)

    def select(self, proposer: Proposer, drafts: list[Draft]) -> list[Draft]:
        """The drafts for which a proposer that has a cost is worth running. This is decided before it draws."""
        cost = proposer.cost
        assert cost
        ready = [draft for draft in drafts if proposer.is_ready(draft)]
        lags = {draft: lag for draft in drafts if draft not in ready and (lag := proposer.lag(draft)) is not None}
        able = [draft for draft in lags if not self.prefers_free(proposer, draft)]
        row_price = self._price(len(drafts), self.forecasts[proposer.name].rate) / len(drafts)
        gains = {draft: self._gain(proposer, draft, lags[draft], row_price) for draft in able if not draft.fixed}
        ranked = sorted(gains, key=gains.__getitem__, reverse=True)
        if count := self.best_count([gains[draft] for draft in ranked], lambda rows: self._speed * cost(rows)):
            self._probe_seconds[proposer.name] = 0.0
        elif ranked and not ranked[0].entry.proposals:
            left = self._probe_seconds[proposer.name] - cost(lags[ranked[0]] + 1)
            if left >= 0:
                count, self._probe_seconds[proposer.name] = 1, left
        return ready + [draft for draft in able if draft.fixed] + ranked[:count]

    def prefers_free(self, proposer: Proposer, draft: Draft) -> bool:
        """Whether the draft has a free proposal that is as good as this proposer's would be, less its time."""
        assert proposer.cost
        if not draft.free:
            return False
        category, saved = draft.free[0].category, 0.0 if draft.fixed else self._plain_speed * proposer.cost(1)
        return self.rates[category] + saved >= self.forecasts[proposer.name].rate_beside(category)

    def worth_another_pass(self, proposer: Proposer, drafts: list[Draft]) -> list[Draft]:
        """Those for which one more proposal pays for its time and its row, when none of the tokens can be seen."""
        cost, name = proposer.cost, proposer.name
        assert cost
        rate = self.forecasts[name].rate
        chances = {draft: rate * self._sequence_acceptance(draft.sequence)[name].factor for draft in drafts}
        for draft, chance in chances.items():
            draft.survival *= chance  # its last proposal's
        ranked = sorted(drafts, key=lambda draft: -draft.survival * chances[draft])
        gains = [draft.survival * chances[draft] for draft in ranked]
        return ranked[: self.best_count(gains, lambda more: self._price(more, rate) + self._speed * cost(more))]

    def worth_a_row(self, drafts: list[Draft]) -> list[Draft]:
        """Those whose last proposal is worth a row of the target's pass."""
        ranked = sorted(drafts, key=lambda draft: -draft.survival)
        rate = self.chance(ranked[0], ranked[0].entry.proposals[-1]) if ranked else 0.0
        return ranked[: self.best_count([draft.survival for draft in ranked], lambda more: self._price(more, rate))]

    @staticmethod
    def best_count(gains: list[float], price: Callable[[int], float]) -> int:
        """How many of `gains`, which descend, to take for the most profit."""
        profits = [0.0, *(total - price(count) for count, total in enumerate(accumulate(gains), 1))]
        return profits.index(max(profits))

    def _price(self, more: int, rate: float) -> float:
        """What `more` further rows in the target's pass cost, in tokens.

        Where rows get cheaper, a run of proposals can pay although its first does not. If each is accepted at `rate`,
        the first bears only its share of the best run's price.
        """
        cost, rows = self.target_cost, self.rows
        now = cost(rows)
        runs = MIXTURE_RUNS if cost.rows_get_cheaper(rows) else RUNS
        return self._speed * min((cost(rows + run * more) - now) / sum(rate**n for n in range(run)) for run in runs)

    def _gain(self, proposer: Proposer, draft: Draft, lag: int, row_price: float) -> float:
        """The expected gain of one more proposal, less its share of catching up on `lag` tokens."""
        assert proposer.cost
        sequence = draft.sequence
        survival = draft.survival * self._sequence_acceptance(sequence)[proposer.name].factor
        outcomes = self.forecasts[proposer.name].outcomes
        gain = sum(probability * max(0.0, survival * rate - row_price) for probability, rate in outcomes)
        steps_left = min(HORIZON, (sequence.job.max_tokens - sequence.produced) / 2)
        return gain - self._plain_speed * (proposer.cost(lag + 1) - proposer.cost(1)) / steps_left

    def _sequence_acceptance(self, sequence: Sequence) -> dict[str, SequenceAcceptance]:
        if self not in sequence.proposer_state:
            sequence.proposer_state[self] = defaultdict(SequenceAcceptance)
        return sequence.proposer_state[self]
