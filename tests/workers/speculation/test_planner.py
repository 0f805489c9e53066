"""The adaptive draft length, on made-up machines: no clock is read."""

from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest

from tandem.workers.speculation import costs
from tandem.workers.speculation.acceptance import MODEL_PRIORS, Category
from tandem.workers.speculation.costs import DRAFT_ROWS, TARGET_ROWS, CostCurve
from tandem.workers.speculation.planner import Planner
from tandem.workers.speculation.proposer import Proposer
from tandem.workers.speculation.proposers.lookup import NgramSearch, PredictionSearch
from tandem.workers.speculation.scheduled import Proposal
from tests.workers.harness import TableModel, run, table_engine
from tests.workers.models import zoo

LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789"
SIZE = len(LETTERS) + 1
TABLE = np.random.default_rng(1).normal(0, 4, (SIZE,) * 3)
TABLE[..., 0] = -99
USELESS = np.random.default_rng(2).normal(0, 4, TABLE.shape)


def target_seconds(rows):
    """Bound by memory up to five rows, and by arithmetic from there."""
    return max(0.1 + 0.002 * rows, 0.02 * rows)


def mixture_seconds(rows):
    """A row reads a quarter of the experts, which take 70% of a lone row's time."""
    return max(0.03 + 0.28 * (1 - 0.75**rows), 0.01 * rows)


def draft_seconds(rows):
    return 0.003 + 0.0007 * rows


class Steady(CostCurve):
    """Keeps its made-up costs, and adds up what the passes would have taken."""

    spent = 0.0

    def observe(self, rows, seconds):
        self.spent += self(rows)


class Simulated(Planner):
    """Replaces an engine's planner, and reads the time from made-up costs."""

    def __init__(self, engine, draft_slowdown=1, mixture=False):
        proposers = engine.drafter.proposers
        seconds, expert_share = (mixture_seconds, 0.25) if mixture else (target_seconds, 1.0)
        super().__init__(Steady({rows: seconds(rows) for rows in TARGET_ROWS}, expert_share), proposers)
        self.costs, self.seen = [self.target_cost], 0.0
        for proposer in filter(lambda proposer: proposer.cost, proposers):
            proposer.cost = Steady({rows: draft_slowdown * draft_seconds(rows) for rows in DRAFT_ROWS})
            self.costs.append(proposer.cost)
        engine.drafter.planner = self

    @property
    def spent(self):
        return sum(cost.spent for cost in self.costs)

    def finish(self, tokens, seconds):
        super().finish(tokens, self.spent - self.seen)
        self.seen = self.spent


def speed_up(draft, streams, mixture=False, **fields):
    seconds = []
    for draft_tokens in (0, None):
        planner = Simulated(engine := table_engine(TABLE, draft, letters=LETTERS), mixture=mixture)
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


def test_a_draft_that_turns_bad_later_is_soon_left_out():
    draft = TableModel(TABLE + USELESS / 8)
    engine = table_engine(TABLE, draft, letters=LETTERS)
    planner = Simulated(engine, draft_slowdown=3)
    for seed in range(4):
        if seed == 3:
            draft.table, before = TableModel(USELESS).table, planner.spent
        run(engine, {"prompt": "abc", "max_tokens": 200, "temperature": 1, "seed": seed})
    assert 199 * target_seconds(1) / (planner.spent - before) > 0.97


def test_a_free_proposal_gives_way_to_a_draft_that_is_right_more_often_at_the_same_positions():
    model = SimpleNamespace(name="model", priors=MODEL_PRIORS, cost=CostCurve({1: 0.004}))
    planner = Planner(CostCurve({1: 0.1}), [model])
    draft = SimpleNamespace(free=[Proposal(0, Category("ngram", 12 / 15.5))], fixed=False)
    categories = cycle(Category("model", prior) for prior in MODEL_PRIORS)

    def prefers_free_after(*outcomes):
        for accepted, free_was_right in outcomes * 100:
            planner.forecasts["model"].record(next(categories), accepted, free_was_right)
        planner.begin(1, 1)
        return planner.prefers_free(model, draft)

    assert not prefers_free_after((True, True), (True, False))
    assert prefers_free_after((True, True), (False, False))
    assert prefers_free_after((False, True), (False, False))
    categories = cycle([Category("model", MODEL_PRIORS[-1])])
    assert not prefers_free_after((True, None))


def test_a_proposer_that_the_planner_has_never_heard_of_is_used():
    [plain] = run(table_engine(TABLE, letters=LETTERS), {"prompt": "abc", "max_tokens": 50})

    class Oracle(Proposer):
        name, cost = "oracle", CostCurve({1: 0.001})

        def propose(self, drafts):
            return {draft: Proposal(plain.tokens[draft.length - 3], Category(self.name, 0.9)) for draft in drafts}

    engine = table_engine(TABLE, letters=LETTERS)
    engine.drafter.proposers.append(Oracle())
    Simulated(engine)
    [result] = run(engine, {"prompt": "abc", "max_tokens": 50})
    assert result.tokens == plain.tokens
    assert result.steps < 20


def test_a_slow_model_is_measured_as_far_as_its_rows_are_cheap(monkeypatch):
    monkeypatch.setattr(costs, "_time_pass", lambda _, rows: max(0.7, 0.05 * rows))
    curve = CostCurve.measure(TableModel(TABLE), TARGET_ROWS, 4096)
    assert (curve(12), curve(72)) == (0.7, pytest.approx(3.6))


def test_a_mixture_is_measured_past_the_rows_that_read_new_experts(monkeypatch):
    monkeypatch.setattr(costs, "_time_pass", lambda _, rows: mixture_seconds(rows))
    monkeypatch.setattr(TableModel, "expert_share", 0.25)
    monkeypatch.setattr(costs, "ROUND_SECONDS", float("inf"))
    curve = CostCurve.measure(TableModel(TABLE), TARGET_ROWS, 4096)
    assert [curve(rows) for rows in TARGET_ROWS] == pytest.approx([mixture_seconds(rows) for rows in TARGET_ROWS])


def test_the_passes_that_measure_a_mixture_read_as_many_experts_as_real_ones(tmp_path, monkeypatch):
    model = zoo.load(zoo.write_model(tmp_path, "mixtral", {**zoo.EXPERTS, "num_local_experts": 32}), "fused")
    usual = {}
    for rows in (1, 8):
        zoo.logits_of(model, zoo.some_tokens(rows))
        usual[rows] = model.bytes_read
    monkeypatch.setattr(costs, "time", SimpleNamespace(perf_counter=lambda: sum(read)))
    forward, read = model.forward, []
    monkeypatch.setattr(model, "forward", lambda batch: (forward(batch), read.append(model.bytes_read))[0])
    monkeypatch.setattr(costs, "ROUND_SECONDS", float("inf"))
    curve = CostCurve.measure(model, TARGET_ROWS, 16)
    assert model.expert_share == 2 / 32 and usual[8] > 2.5 * usual[1]
    assert (curve(1), curve(8)) == (usual[1], pytest.approx(usual[8], rel=0.25))


@pytest.mark.parametrize("draft", [TABLE + USELESS / 2, USELESS, "ngram"], ids=["fair", "useless", "ngram"])
def test_speculation_does_not_lose_on_a_mixture_once_the_rates_are_known(draft):
    planner = Simulated(engine := table_engine(TABLE, draft, letters=LETTERS), mixture=True)
    for seed in range(2):
        before = planner.spent
        run(engine, {"prompt": "abc", "max_tokens": 200, "temperature": 1, "seed": seed})
    assert 199 * mixture_seconds(1) / (planner.spent - before) > 0.97


def test_a_mixture_takes_long_runs_of_likely_proposals_although_its_first_rows_are_dear():
    [plain] = run(
        table_engine(TABLE, letters=LETTERS), {"prompt": "abc", "max_tokens": 200, "temperature": 1, "seed": 0}
    )
    assert speed_up("none", 1, mixture=True, prediction=plain.text) > 6


def test_a_prediction_with_edits_in_it_still_speeds_the_answer_up():
    [plain] = run(
        table_engine(TABLE, letters=LETTERS), {"prompt": "abc", "max_tokens": 200, "temperature": 1, "seed": 0}
    )
    edited = plain.text[:50] + "inserted" + plain.text[50:120] + plain.text[130:]
    assert speed_up("none", 1, prediction=edited) > 3.2


def test_a_prediction_keeps_its_place_among_passages_that_repeat():
    refrain = list(range(100, 130))
    prediction = [1, *refrain, 2, *refrain, 3, *refrain, 4]
    search = PredictionSearch(1, prediction)
    assert [search.find([9, *prediction[:length]], []).token for length in range(len(prediction))] == prediction


def test_the_longest_repeat_wins_over_the_latest():
    search, tokens = NgramSearch(), [1, 2, 3, 7, 9, 3, 8, 1]
    assert search.find(tokens, [2, 3]) == (7, 3)
    assert search.find(tokens, [5]) is None


def test_one_stalled_measurement_does_not_bend_the_cost_curve():
    curve = CostCurve({1: 0.1, 2: 0.9, 3: 0.104, 6: 0.12})
    assert (curve(2), curve(12)) == (0.104, pytest.approx(0.24))


def test_the_cost_curve_follows_a_machine_that_slows_down():
    curve = CostCurve({1: 0.1, 6: 0.12})
    for _ in range(30):
        curve.observe(1, 0.2)
    assert curve(1) == pytest.approx(0.2, rel=0.02)
    assert curve(6) >= curve(1)
