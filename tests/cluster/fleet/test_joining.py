"""Gateways and `tandem apply` on one deployment's records, with a dict for Ray's key-value store."""

import asyncio
from types import SimpleNamespace

import pytest

from tandem.cluster.fleet.apply import Applier, ChangeFailed
from tandem.cluster.fleet.change_log import Change, ChangeLog, Presence
from tandem.cluster.fleet.joining import join
from tandem.cluster.model_settings import FleetSettings
from tandem.cluster.runtime import deployment as deployment_module
from tandem.cluster.runtime.deployment import Deployment
from tandem.cluster.settings import Settings
from tandem.workers.errors import StartupError


@pytest.fixture(autouse=True)
def actors(monkeypatch):
    stored, names = {}, ["a router"]

    def put(key, value, overwrite, namespace):
        stored[key] = value if overwrite else stored.get(key, value)

    for name, function in {
        "kv_get": lambda key, namespace: stored.get(key),
        "kv_put": put,
        "remove_groups": lambda scope: None,
        "kv_delete": lambda key, namespace: stored.pop(key, None),
        "kv_keys": lambda prefix, namespace: [key.encode() for key in stored if key.startswith(prefix)],
    }.items():
        monkeypatch.setattr(deployment_module, name, function)
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": {"CPU": 4}}])
    monkeypatch.setattr("ray.util.list_named_actors", lambda: names)
    return names


def gateway(commit="a" * 40, **settings):
    """Joins, and returns its deployment."""
    files = SimpleNamespace(fetch=lambda _: (SimpleNamespace(can_resume=True), commit), fingerprint=lambda _: "")
    deployment = Deployment("default")
    asyncio.run(join(Settings(address="auto", **settings), {}, deployment, files))
    return deployment


def current(deployment):
    return asyncio.run(ChangeLog(deployment).catch_up())[1].generations[0]


def test_a_later_gateway_takes_the_commit_that_the_deployment_began_with():
    for commit in ("a" * 40, "b" * 40):
        assert current(gateway(commit)).config.engine_config["revision"] == "a" * 40


def test_a_later_gateway_with_other_weights_at_the_path_is_refused():
    Deployment("default", "one").require_same("weights", {"fingerprint": "a"})
    Deployment("default", "two").require_same("weights", {"fingerprint": "b"})
    with pytest.raises(StartupError, match="is running with other weights"):
        Deployment("default", "one").require_same("weights", {"fingerprint": "b"})


def test_a_gateway_may_come_with_any_settings_that_were_ever_asked_for_and_with_no_others():
    changes = ChangeLog(gateway())
    with pytest.raises(StartupError, match="max_context is 99 here and None in the deployment"):
        gateway(max_context=99)
    with pytest.raises(StartupError, match=r"the models are \['x'\] here and"):
        gateway(served_model_name="x")
    asyncio.run(changes.ask(1, Change("id", FleetSettings(max_context=99).specs(), 1)))
    asyncio.run(changes.decide(1, "it did not load"))
    assert current(gateway(max_context=99)).spec["max_context"] is None


def test_records_without_actors_give_way_to_other_settings(actors):
    first = gateway()
    actors.clear()
    assert current(gateway(max_context=99)).spec["max_context"] == 99
    assert not first.is_current()


@pytest.mark.parametrize(
    ("wanted", "reason"), [({"model": "hub/b"}, "no gateway is running"), ({"workers": 2}, "the file names no model")]
)
def test_a_change_that_cannot_be_meant_or_carried_out_fails_and_does_not_wait(wanted, reason):
    changes = ChangeLog(gateway(model="hub/a"))
    asyncio.run(changes.announce("dead", Presence("nowhere", timeout=0.01)))
    with pytest.raises(ChangeFailed, match=reason):
        asyncio.run(Applier(changes, print).apply(FleetSettings(**wanted), 60))


def test_a_file_that_has_lost_its_model_does_not_put_the_default_one_under_the_same_name():
    changes = ChangeLog(gateway(model="hub/a", served_model_name="chat"))
    with pytest.raises(ChangeFailed, match="the file names no model"):
        asyncio.run(Applier(changes, print).apply(FleetSettings(served_model_name="chat"), 60))


def test_a_change_can_be_withdrawn_until_it_is_decided_and_only_by_the_one_who_asked():
    async def scenario(changes):
        await changes.announce("busy", Presence("here", timeout=60))
        told = []
        first, second = Applier(changes, print), Applier(changes, told.append)
        tasks = [asyncio.create_task(first.apply(FleetSettings(workers=2), 60))]
        while not await changes.change(1):
            await asyncio.sleep(0.01)
        tasks.append(asyncio.create_task(second.apply(FleetSettings(workers=3), 60)))
        while not told:
            await asyncio.sleep(0.01)
        assert await second.withdraw() and await changes.outcome(1) is None
        assert await first.withdraw() and (await changes.decide(1)).error == "it was withdrawn"
        while not await changes.change(2):
            await asyncio.sleep(0.01)
        await changes.decide(2)
        assert not await second.withdraw()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    asyncio.run(asyncio.wait_for(scenario(ChangeLog(gateway())), 30))


def test_a_call_to_ray_that_a_test_has_not_replaced_starts_no_ray():
    from ray._private.auto_init_hook import enable_auto_connect

    assert not enable_auto_connect
