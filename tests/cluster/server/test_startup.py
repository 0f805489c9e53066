import asyncio
from types import SimpleNamespace

import pytest

from tandem.cluster.messages import Identity, Overview, State, WorkerStats, WorkerView
from tandem.cluster.server import startup
from tandem.cluster.server.startup import await_workers, download
from tandem.cluster.settings import Settings
from tandem.workers.checkpoint import base, hub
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


def test_an_architecture_that_cannot_run_is_refused_before_its_weights_are_downloaded(tmp_path, monkeypatch):
    def locate(name, revision=None, *, weights=True):
        assert not weights
        return hub.Files(tmp_path, has_weights=False)

    (tmp_path / "config.json").write_text('{"model_type": "bloom"}')
    for module in (hub, startup, base):
        monkeypatch.setattr(module, "locate", locate, raising=False)
    with pytest.raises(StartupError, match=r"\(bloom\) is not supported"):
        download(Settings(model="some/model"))
