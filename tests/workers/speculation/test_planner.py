"""The adaptive draft length, on made-up machines with a virtual clock."""

from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tandem.workers import transfer
from tandem.workers.config import EngineConfig
from tandem.workers.speculation import costs
from tandem.workers.speculation.acceptance import MODEL_PRIORS, Category
from tandem.workers.speculation.costs import TARGET_ROWS, CostCurve
from tandem.workers.speculation.planner import Planner
from tandem.workers.speculation.proposer import Proposer
from tandem.workers.speculation.proposers import draft_model, self_draft
from tandem.workers.speculation.proposers.lookup import NgramSearch, PredictionSearch
from tandem.workers.speculation.scheduled import Proposal
from tests.workers.harness import TableCopy, TableModel, ask, assemble, letters_model_info, like_a_gpu, run
from tests.workers.models import zoo

LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789"
SIZE = len(LETTERS) + 1
TABLE = np.random.default_rng(1).normal(0, 4, (SIZE,) * 3)
TABLE[..., 0] = -99
USELESS = np.random.default_rng(2).normal(0, 4, TABLE.shape)
GOOD = TABLE + USELESS / 8


def target_seconds(rows):
    """Bound by memory up to five rows, and by arithmetic from there."""
    return max(0.1 + 0.002 * rows, 0.02 * rows)


def mixture_seconds(rows):
    """A row reads a quarter of the experts, which take 70% of a lone row's time."""
    return max(0.03 + 0.28 * (1 - 0.75**rows), 0.01 * rows)


def draft_seconds(rows):
    return 0.003 + 0.0007 * rows


class Machine:
    """The only clock that the engine can read. Passes advance it, by costs that the planner must find out itself.

    Each pass varies by up to 10%. Once the engine has started, rows cost `row_slowdown` times what it measured.
    """

    def __init__(self, monkeypatch):
        self.now, self.slowdown, self.random = 0.0, 1.0, np.random.default_rng(0)
        for module in (costs, transfer, draft_model, self_draft):
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def timed(self, model, seconds):
        forward = model.forward

        def timed_forward(batch):
            cost = seconds(1) + self.slowdown * (seconds(len(batch.token_ids)) - seconds(1))
            self.now += cost * self.random.uniform(0.9, 1.1)
            return forward(batch)

        model.forward = timed_forward
        return model

    def engine(self, draft, *, copy=None, mixture=False, draft_slowdown=1, row_slowdown=1):
        self.slowdown, named = 1, isinstance(draft, str)
        target = self.timed(TableModel(TABLE), mixture_seconds if mixture else target_seconds)
        target.expert_share = 0.25 if mixture else 1.0
        self.draft = None if named else self.timed(TableModel(draft), lambda rows: draft_slowdown * draft_seconds(rows))
        copy = None if copy is None else self.timed(TableCopy(copy, target), lambda rows: target_seconds(rows) / 4)
        config = EngineConfig(model="letters", draft=draft if named else "table")
        engine = assemble(letters_model_info(LETTERS), target, self.draft, config, self_draft=copy)
        self.slowdown = row_slowdown
        return engine

    def seconds(self, engine, seeds, **fields):
        start, self.random = self.now, np.random.default_rng(1)
        run(engine, *({"prompt": "abc", "max_tokens": 200, "temperature": 1, "seed": seed, **fields} for seed in seeds))
        return self.now - start

    def speed_up(self, engine, streams=1, **fields):
        return self.seconds(engine, range(streams), draft_tokens=0) / self.seconds(engine, range(streams), **fields)


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def test_a_good_draft_speeds_one_stream_up(machine):
    assert machine.speed_up(machine.engine(GOOD)) > 2.5


@pytest.mark.parametrize("row_slowdown", [1, 1.5])
@pytest.mark.parametrize("streams", [1, 8, 32])
@pytest.mark.parametrize("draft", [GOOD, USELESS, "ngram"], ids=["good", "useless", "ngram"])
def test_speculation_never_loses(machine, draft, streams, row_slowdown):
    assert machine.speed_up(machine.engine(draft, row_slowdown=row_slowdown), streams) > 0.97


@pytest.mark.parametrize(
    ("draft", "streams", "least"), [(GOOD, 1, 2.5), (GOOD, 32, 0.97), (USELESS, 1, 0.97), (USELESS, 8, 0.97)]
)
def test_drafts_whose_length_is_planned_before_any_token_is_seen_pay_or_stop(machine, draft, streams, least):
    assert machine.speed_up(like_a_gpu(machine.engine(draft)), streams) > least


@pytest.mark.parametrize("streams", [1, 8])
def test_a_useless_self_draft_does_not_lose_once_the_rates_are_known(machine, streams):
    engine = machine.engine(USELESS, copy=USELESS)
    machine.seconds(engine, [99])
    assert machine.speed_up(engine, streams) > 0.97


def test_a_planner_that_trusts_a_wrong_cost_curve_is_caught(machine):
    engine = machine.engine(GOOD)
    engine.drafter.planner.target_cost = CostCurve({1: 0.1, 288: 0.1})
    engine.drafter.planner.target_cost.observe = lambda rows, seconds: None
    assert machine.speed_up(engine, 8) < 0.9


def test_a_draft_model_that_looks_ahead_for_the_self_draft_beats_either_alone(machine):
    fair, close = TABLE + USELESS / 3, TABLE + USELESS / 20
    settings = (("self", close), (fair, None), (fair, close))
    copy_alone, draft_alone, both = (machine.speed_up(machine.engine(draft, copy=copy)) for draft, copy in settings)
    assert copy_alone > 1.7 and both > 1.05 * max(copy_alone, draft_alone)


def test_a_draft_that_turns_bad_later_is_soon_left_out(machine):
    engine = machine.engine(GOOD, draft_slowdown=3)
    for seed in range(1, 4):
        machine.seconds(engine, [seed])
    machine.draft.table = TableModel(USELESS).table
    assert machine.speed_up(engine) > 0.97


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


def test_a_proposer_that_the_planner_has_never_heard_of_is_used(machine):
    [plain] = run(machine.engine("none"), {"prompt": "abc", "max_tokens": 50})

    class Oracle(Proposer):
        name, cost = "oracle", CostCurve({1: 0.001})

        def propose(self, drafts):
            return {draft: Proposal(plain.tokens[draft.length - 3], Category(self.name, 0.9)) for draft in drafts}

    engine = machine.engine("none")
    drafter = engine.drafter
    drafter.proposers.append(Oracle())
    drafter.planner = Planner(drafter.planner.target_cost, drafter.proposers)
    [result] = run(engine, {"prompt": "abc", "max_tokens": 50})
    assert result.tokens == plain.tokens
    assert result.steps < 20


def test_a_slow_model_is_measured_as_far_as_its_rows_are_cheap(monkeypatch):
    monkeypatch.setattr(costs, "_time_pass", lambda _, rows: max(0.7, 0.05 * rows))
    curve = CostCurve.measure(TableModel(TABLE), TARGET_ROWS, 4096)
    assert (curve(12), curve(72)) == (0.7, pytest.approx(3.6))


def test_a_gpus_first_pass_of_each_size_is_not_taken_for_its_cost(monkeypatch):
    seen = set()

    def seconds(_, rows):
        first = rows not in seen
        seen.add(rows)
        return 0.006 + 0.008 * first

    monkeypatch.setattr(costs, "_time_pass", seconds)
    monkeypatch.setattr(TableModel, "device", torch.device("cuda"))
    assert CostCurve.measure(TableModel(TABLE), TARGET_ROWS, 4096)(64) == pytest.approx(0.006)


def test_a_mixture_is_measured_past_the_rows_that_read_new_experts(monkeypatch):
    monkeypatch.setattr(costs, "_time_pass", lambda _, rows: mixture_seconds(rows))
    monkeypatch.setattr(TableModel, "expert_share", 0.25)
    monkeypatch.setattr(costs, "MEASURE_SECONDS", float("inf"))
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
    monkeypatch.setattr(costs, "MEASURE_SECONDS", float("inf"))
    curve = CostCurve.measure(model, TARGET_ROWS, 16)
    assert model.expert_share == 2 / 32 and usual[8] > 2.5 * usual[1]
    assert (curve(1), curve(8)) == (usual[1], pytest.approx(usual[8], rel=0.25))


@pytest.mark.parametrize("draft", [TABLE + USELESS / 2, USELESS, "ngram"], ids=["fair", "useless", "ngram"])
def test_speculation_does_not_lose_on_a_mixture_once_the_rates_are_known(machine, draft):
    engine = machine.engine(draft, mixture=True)
    machine.seconds(engine, [1])
    # Here the best proposals only break even, so one answer's luck is worth 2% either way.
    plain, adaptive = (sum(machine.seconds(engine, [seed], draft_tokens=k) for seed in (0, 2, 3)) for k in (0, None))
    assert plain / adaptive > 0.97


def plain_text(machine):
    return ask(machine.engine("none"), prompt="abc", max_tokens=200, temperature=1, seed=0).text


def test_a_mixture_takes_long_runs_of_likely_proposals_although_its_first_rows_are_dear(machine):
    assert machine.speed_up(machine.engine("none", mixture=True), prediction=plain_text(machine)) > 6


def test_a_prediction_with_edits_in_it_still_speeds_the_answer_up(machine):
    text = plain_text(machine)
    edited = text[:50] + "inserted" + text[50:120] + text[130:]
    assert machine.speed_up(machine.engine("none"), prediction=edited) > 3.2


def test_a_stalled_pass_at_start_up_is_measured_again(monkeypatch):
    stalls = {2: [0.3], 5: [0.02]}
    monkeypatch.setattr(costs, "_time_pass", lambda _, rows: target_seconds(rows) + sum(stalls.pop(rows, [])))
    curve = CostCurve.measure(TableModel(TABLE), TARGET_ROWS, 4096)
    assert [curve(rows) for rows in range(1, 9)] == pytest.approx([target_seconds(rows) for rows in range(1, 9)])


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
