import asyncio
from types import SimpleNamespace

import pytest

from tandem.cluster.messages import Identity, Overview, State, WorkerStats, WorkerView
from tandem.cluster.runtime import deployment
from tandem.cluster.server.startup import agree_on_config, agree_on_weights, await_workers
from tandem.cluster.settings import Settings
from tandem.workers.errors import StartupError


def come_up(created_here, other_pid):
    """One worker has failed. Another one is starting, and is ready at the second look."""
    states = [State.READY, State.STARTING]

    async def overview(_):
        other = WorkerView("w", Identity(pid=other_pid), states.pop(), "", 0, WorkerStats())
        return Overview(workers=[other], start_failure="a bad node")

    link = SimpleNamespace(overview=overview, serving=True)
    asyncio.run(await_workers(Settings(address="auto"), link, created_here))
    return not states


def test_a_gateway_gives_up_only_on_a_deployment_of_its_own_in_which_nothing_loads():
    assert come_up(created_here=True, other_pid=7)
    assert come_up(created_here=False, other_pid=0)
    with pytest.raises(StartupError, match="a bad node"):
        come_up(created_here=True, other_pid=0)


@pytest.fixture
def records(monkeypatch):
    """Ray's key-value store and its nodes, for gateways that join one deployment."""
    stored = {}
    monkeypatch.setattr(deployment, "kv_get", lambda kind, namespace: stored.get(kind))
    monkeypatch.setattr(deployment, "kv_put", lambda kind, value, **_: stored.setdefault(kind, value))
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {"CPU": 4}}])


def test_a_later_gateway_takes_the_commit_that_the_deployment_began_with(records):
    for commit in ("a" * 40, "b" * 40):
        config = agree_on_config(Settings(address="auto"), deployment.Deployment("default"), True, commit)
        assert config.engine_config["revision"] == "a" * 40


def test_a_later_gateway_with_other_weights_at_the_path_is_refused(records, tiny_model, tiny_draft):
    assert agree_on_weights(tiny_model, deployment.Deployment("default"))
    with pytest.raises(StartupError, match="is running with other weights"):
        agree_on_weights(tiny_draft, deployment.Deployment("default"))
