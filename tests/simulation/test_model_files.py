"""A model's files are missing on a gateway, or change at their path, while a deployment serves it."""

import asyncio

import pytest

from tandem.cluster.fleet.bring_up import RETRY_SECONDS
from tandem.cluster.messages import State
from tandem.cluster.router.actor import Router
from tandem.cluster.worker import actor
from tandem.workers.errors import StartupError, Unavailable
from tests.simulation.model import ModelFiles
from tests.simulation.simulation import Simulation
from tests.simulation.test_scenarios import of_chat


def without_clients():
    """For faults under which requests rightly fail."""
    simulation = Simulation(seed=0)
    simulation.clients.keep_asking = asyncio.Event().wait
    return simulation


@pytest.mark.parametrize("gateways_restart", [False, True])
def test_a_new_router_refuses_other_weights_at_the_same_path_although_no_gateway_has_any(monkeypatch, gateways_restart):
    monkeypatch.setattr(ModelFiles, "fingerprint", lambda self, model: "")
    simulation = without_clients()

    async def disturb():
        real, actor.fingerprint = actor.fingerprint, lambda model: "other"
        lost = [*of_chat(simulation, actor.Worker), *of_chat(simulation, Router)]
        for process in lost + simulation.gateways * gateways_restart:
            process.kill()
        await asyncio.sleep(15)
        links = [link for router in of_chat(simulation, Router) for link in router.instance._supervisor.links]
        assert {link.state for link in links} == {State.REFUSED}
        actor.fingerprint = real
        for worker in of_chat(simulation, actor.Worker):
            worker.kill()

    simulation.play(disturb)


def test_a_gateway_that_cannot_load_one_model_serves_the_others_until_it_can(monkeypatch):
    simulation, load, missing = without_clients(), ModelFiles.load, []

    def load_or_fail(self, engine, config):
        if config.model in missing:
            raise StartupError("its folder is gone")
        return load(self, engine, config)

    async def disturb():
        missing.append("chat-0")
        simulation.gateways[0].kill()
        await asyncio.sleep(10)
        gateway = simulation.gateways[0].gateway
        assert gateway.can_answer("small")
        for name in ("chat", None):  # a request that names none must not get the next model instead
            with pytest.raises(Unavailable, match="cannot load the files of model 'chat'"):
                gateway.model(name)
        missing.clear()
        await asyncio.sleep(RETRY_SECONDS)
        assert gateway.can_answer("chat")
        assert gateway.model().name == "chat"

    monkeypatch.setattr(ModelFiles, "load", load_or_fail)
    simulation.play(disturb)


def test_a_replacement_that_would_lower_the_context_changes_nothing(monkeypatch):
    lines, load = [], ModelFiles.load
    simulation = Simulation(seed=0, log=lambda *words: lines.append(" ".join(map(str, words))))

    def load_shorter(self, engine, config):
        preprocessor, capabilities = load(self, engine, config)
        preprocessor.max_context -= 1
        return preprocessor, capabilities

    async def disturb():
        monkeypatch.setattr(ModelFiles, "load", load_shorter)
        models = simulation.changes.models
        simulation.changes.start(models | {"chat": models["chat"] | {"max_sequences": 5}})

    simulation.play(disturb)
    assert any("nothing was changed: chat: its context would fall" in line for line in lines)
