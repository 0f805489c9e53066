import re
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.support.server import ROOT
from tandem.cluster.gateway.metrics import Metrics
from tandem.cluster.messages import Identity, Overview, State, WorkerStats, WorkerView
from tandem.workers.protocol import Origin, Piece

A, R, B = Origin.ACCEPTED, Origin.RECOVERED, Origin.BONUS
PAGES = ("docs/operations.md", "deploy/prometheus/alerts.yaml")
OVERVIEW = Overview(
    workers=[WorkerView("w", Identity(host="h"), State.READY, "", 1, WorkerStats("cpu", 9, 1, 2, 3, 4))]
)


def rendered(metrics):
    return metrics.render(ready=True, streams=0, routers_lost=0, overview=OVERVIEW).decode()


def test_acceptance_is_counted_by_position_among_the_proposals_that_were_reached():
    metrics = Metrics()
    metrics.count_pieces(Piece("a", origins=origins) for origins in [(A, A, B), (A, R), (R,), (B,), (A, A, A, R)])
    families = {family.name: family.samples for family in text_string_to_metric_families(rendered(metrics))}
    assert [sample.value for sample in families["tandem_proposals_verified"]] == [4, 3, 1, 1]
    assert [sample.value for sample in families["tandem_proposals_accepted"]] == [3, 2, 1, 0]


def test_the_manual_and_the_alerts_name_the_metrics_that_there_are():
    offered = set(re.findall(r"^# TYPE (tandem_\w+)", rendered(Metrics()), re.MULTILINE))
    named = {path: set(re.findall(r"tandem_[a-z_]+", (ROOT / path).read_text())) for path in PAGES}
    assert named["docs/operations.md"] == {name for name in offered if not name.endswith("_created")}
    assert {name.removesuffix("_bucket") for name in named["deploy/prometheus/alerts.yaml"]} <= offered


def test_promtool_accepts_the_metrics_and_the_alerts_fire_when_they_should(tool):
    promtool, folder = tool("promtool"), ROOT / "deploy/prometheus"
    for arguments in (["check", "metrics"], ["check", "rules", "alerts.yaml"], ["test", "rules", "alerts_test.yaml"]):
        done = subprocess.run(
            [promtool, *arguments], input=rendered(Metrics()), cwd=folder, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
