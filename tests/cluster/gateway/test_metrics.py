import re
import subprocess

from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import Histogram
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.support.server import ROOT
from tandem.cluster.gateway.metrics import Generation, Latencies, Metrics
from tandem.cluster.messages import Identity, Overview, State, WorkerStats, WorkerView
from tandem.workers.protocol import Origin, Piece

A, R, B = Origin.ACCEPTED, Origin.RECOVERED, Origin.BONUS
PAGES = ("docs/monitoring.md", "deploy/prometheus/alerts.yaml", "deploy/grafana/tandem.json")
OVERVIEW = Overview(
    workers=[WorkerView("w", Identity(host="h"), State.READY, "", 1, WorkerStats("cpu", 9, 1, 2, 3, 4))]
)


def rendered(metrics, *generations):
    metrics.of("m")
    return metrics.render(ready=True, generations=generations or [Generation(1, "m", True, 0, 0, OVERVIEW)]).decode()


def values(text, name):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {tuple(sample.labels.values()): sample.value for sample in samples if sample.name == name}


def test_each_model_has_its_own_series_and_the_released_ones_are_their_sum():
    metrics, odd = Metrics(), 'b"\n\\{}'
    for name, tokens in (("m", 2), (odd, 3)):
        metrics.of(name).count_pieces([Piece("a", token_ids=(1,) * tokens)])
    generations = [Generation(key, name, True, 1, 0, Overview(queued=key)) for key, name in enumerate(["m", odd, odd])]
    text = rendered(metrics, *generations)
    assert values(text, "tandem_model_completion_tokens_total") == {("m",): 2, (odd,): 3}
    assert values(text, "tandem_completion_tokens_total") == {(): 5}
    assert values(text, "tandem_model_queued_requests") == {("m",): 0, (odd,): 3}
    assert values(text, "tandem_queued_requests") == {(): 3}


def test_the_count_of_lost_workers_never_falls_when_a_generation_or_its_router_goes():
    metrics = Metrics()

    def lost(**counts):
        overviews = {key: None if count is None else Overview(workers_lost=count) for key, count in counts.items()}
        text = rendered(metrics, *(Generation(key, "m", True, 0, 0, each) for key, each in overviews.items()))
        return values(text, "tandem_workers_lost_total")[()]

    steps = [{"a": 2, "b": 3}, {"a": None, "b": 3}, {"a": 2, "b": 4}, {"b": 4}, {"b": 1}]
    assert [lost(**counts) for counts in steps] == [5, 5, 6, 6, 7]


def test_acceptance_is_counted_by_position_among_the_proposals_that_were_reached():
    metrics = Metrics()
    metrics.of("m").count_pieces(
        Piece("a", origins=origins) for origins in [(A, A, B), (A, R), (R,), (B,), (A, A, A, R)]
    )
    families = {family.name: family.samples for family in text_string_to_metric_families(rendered(metrics))}
    assert [sample.value for sample in families["tandem_proposals_verified"]] == [4, 3, 1, 1]
    assert [sample.value for sample in families["tandem_proposals_accepted"]] == [3, 2, 1, 0]


def test_the_manual_the_alerts_and_the_dashboard_name_the_metrics_that_there_are():
    offered = set(re.findall(r"^# TYPE (tandem_\w+)", rendered(Metrics()), re.MULTILINE))
    named = {path: set(re.findall(r"tandem_[a-z_]+", (ROOT / path).read_text())) for path in PAGES}
    assert named["docs/monitoring.md"] == {name for name in offered if not name.endswith("_created")}
    assert {name.removesuffix("_bucket") for path in PAGES[1:] for name in named[path]} <= offered


def test_promtool_accepts_the_metrics_and_the_alerts_fire_when_they_should(tool):
    promtool, folder = tool("promtool"), ROOT / "deploy/prometheus"
    for arguments in (["check", "metrics"], ["check", "rules", "alerts.yaml"], ["test", "rules", "alerts_test.yaml"]):
        done = subprocess.run(
            [promtool, *arguments], input=rendered(Metrics()), cwd=folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr


@given(st.lists(st.sampled_from([0.0, 0.01, 0.5, 1.0]) | st.floats(0, 100)))
def test_latencies_fall_into_the_buckets_of_the_librarys_histogram(values):
    bounds = (0.01, 0.5, 1)
    ours, theirs = Latencies(bounds), Histogram("h", "", buckets=bounds, registry=None)
    for value in values:
        ours.observe(value)
        theirs.observe(value)
    samples = theirs.collect()[0].samples
    assert ours.buckets() == [(each.labels["le"], each.value) for each in samples if each.name == "h_bucket"]
    assert [ours.total] == [each.value for each in samples if each.name == "h_sum"]
