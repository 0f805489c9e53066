"""The adaptive draft length, on made-up machines: no clock is read."""

import numpy as np
import pytest

from tandem.workers.speculation import costs
from tandem.workers.speculation.acceptance import Kind
from tandem.workers.speculation.costs import DRAFT_ROWS, TARGET_ROWS, CostCurve
from tandem.workers.speculation.planner import Planner
from tandem.workers.speculation.proposers.lookup import Lookup
from tests.workers.harness import TableModel, run, table_engine

LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789"
SIZE = len(LETTERS) + 1
TABLE = np.random.default_rng(1).normal(0, 4, (SIZE,) * 3)
TABLE[..., 0] = -99
USELESS = np.random.default_rng(2).normal(0, 4, TABLE.shape)


def target_seconds(rows):
    """Bound by memory up to five rows, and by arithmetic from there."""
    return max(0.1 + 0.002 * rows, 0.02 * rows)


def draft_seconds(rows):
    return 0.003 + 0.0007 * rows


class Steady(CostCurve):
    """Keeps its made-up costs, and adds up what the passes would have taken."""

    spent = 0.0

    def observe(self, rows, seconds):
        self.spent += self(rows)


class Simulated(Planner):
    seen = 0.0

    @property
    def spent(self):
        return self.target_cost.spent + (self.draft_cost.spent if self.draft_cost else 0)

    def finish(self, tokens, seconds):
        super().finish(tokens, self.spent - self.seen)
        self.seen = self.spent


def speed_up(draft, streams, **fields):
    seconds = []
    for draft_tokens in (0, None):
        engine = table_engine(TABLE, draft, letters=LETTERS)
        draft_cost = None if isinstance(draft, str) else Steady({rows: draft_seconds(rows) for rows in DRAFT_ROWS})
        planner = Simulated(Steady({rows: target_seconds(rows) for rows in TARGET_ROWS}), draft_cost)
        engine.planner = engine.drafter.planner = planner
        base = {"prompt": "abc", "max_tokens": 200, "temperature": 1, "draft_tokens": draft_tokens, **fields}
        run(engine, *(base | {"seed": seed} for seed in range(streams)))
        seconds.append(planner.spent)
    return seconds[0] / seconds[1]


def test_a_good_draft_speeds_one_stream_up():
    assert speed_up(TABLE + USELESS / 8, 1) > 2.5


@pytest.mark.parametrize("streams", [1, 8, 32])
@pytest.mark.parametrize("draft", [TABLE + USELESS / 8, USELESS, "ngram"], ids=["good", "useless", "ngram"])
def test_speculation_never_loses(draft, streams):
    assert speed_up(draft, streams) > 0.97


def test_a_draft_that_turns_bad_after_a_good_spell_is_soon_left_out():
    draft = TableModel(TABLE + USELESS / 8)
    engine = table_engine(TABLE, draft, letters=LETTERS)
    seconds = (
        {rows: target_seconds(rows) for rows in TARGET_ROWS},
        {rows: 3 * draft_seconds(rows) for rows in DRAFT_ROWS},
    )
    planner = engine.planner = engine.drafter.planner = Simulated(*map(Steady, seconds))
    for seed in range(4):
        if seed == 3:
            draft.table, before = TableModel(USELESS).table, planner.spent
        run(engine, {"prompt": "abc", "max_tokens": 200, "temperature": 1, "seed": seed})
    assert 199 * target_seconds(1) / (planner.spent - before) > 0.97


def test_a_free_guess_gives_way_to_a_draft_that_beats_it_where_both_guess():
    planner = Planner(CostCurve({1: 0.1}), CostCurve({1: 0.004}))
    repeat = Kind("ngram", 12)

    def prefers_free_after(*duels):
        for draft_right, free_right in duels * 100:
            planner.odds.record_duel(draft_right=draft_right, free_right=free_right)
        planner.begin(1, 1)
        return planner.prefers_free(repeat, timed=True)

    assert not prefers_free_after((True, True), (True, False))
    assert prefers_free_after((True, True), (False, False))
    assert prefers_free_after((False, True), (False, False))
    for _ in range(100):
        planner.odds.record(Kind("draft", 8), True)
    assert not prefers_free_after()


def test_a_slow_model_is_measured_as_far_as_its_rows_are_cheap(monkeypatch):
    monkeypatch.setattr(costs, "_time_pass", lambda _, rows: max(0.7, 0.05 * rows))
    curve = CostCurve.measure(TableModel(TABLE), TARGET_ROWS, 4096)
    assert (curve(12), curve(72)) == (0.7, pytest.approx(3.6))


def test_a_prediction_with_edits_in_it_still_speeds_the_answer_up():
    [plain] = run(
        table_engine(TABLE, letters=LETTERS), {"prompt": "abc", "max_tokens": 200, "temperature": 1, "seed": 0}
    )
    edited = plain.text[:50] + "inserted" + plain.text[50:120] + plain.text[130:]
    assert speed_up("none", 1, prediction=edited) > 3.2


def test_a_prediction_keeps_its_place_among_passages_that_repeat():
    refrain = list(range(100, 130))
    prediction = [1, *refrain, 2, *refrain, 3, *refrain, 4]
    lookup, guesses = Lookup([9], prediction), []
    for length in range(len(prediction)):
        lookup.catch_up([9, *prediction[:length]])
        guesses.append(lookup.predicted([]).token)
    assert guesses == prediction


def test_the_longest_repeat_wins_over_the_latest():
    lookup = Lookup([], [])
    lookup.catch_up([1, 2, 3, 7, 9, 3, 8, 1])
    assert lookup.repeated([2, 3]) == (7, 3)
    assert lookup.repeated([5]) is None


def test_one_stalled_measurement_does_not_bend_the_cost_curve():
    curve = CostCurve({1: 0.1, 2: 0.9, 3: 0.104, 6: 0.12})
    assert (curve(2), curve(12)) == (0.104, pytest.approx(0.24))


def test_the_cost_curve_follows_a_machine_that_slows_down():
    curve = CostCurve({1: 0.1, 6: 0.12})
    for _ in range(30):
        curve.observe(1, 0.2)
    assert curve(1) == pytest.approx(0.2, rel=0.02)
    assert curve(6) >= curve(1)
