"""Faults that need a certain moment, written out so that they do not depend on a seed. `play` does the checking."""

import asyncio

import pytest

from tandem.cluster.router.actor import Router
from tandem.cluster.router.standby import RouterElection
from tandem.cluster.worker.actor import Worker
from tests.simulation.fake_ray import NO_TROUBLE, Trouble
from tests.simulation.simulation import Simulation


def of_chat(simulation, kind):
    return [actor for actor in simulation.ray.live(kind) if actor.instance._config.placement.min_workers == 2]


def trouble_once(simulation, kind, method, trouble):
    """For the next such call to one of the chat model's actors. Returns a list that is empty once it has come."""
    due, others = [trouble], simulation.ray.tamper

    def tamper(actor, called, arguments):
        return (
            due.pop()
            if due and called == method and actor in of_chat(simulation, kind)
            else others(actor, called, arguments)
        )

    simulation.ray.tamper = tamper
    return due


@pytest.mark.parametrize("kind", [Router, Worker])
@pytest.mark.parametrize("method", ["send", "poll"])
def test_calls_that_all_arrive_twice_change_no_answer(kind, method):
    simulation, repeated = Simulation(seed=0), Trouble(repeat_after=0.01)

    async def disturb():
        simulation.ray.tamper = lambda actor, called, _: (
            repeated if (actor.kind, called) == (kind, method) else NO_TROUBLE
        )
        await asyncio.sleep(10)

    counts = simulation.play(disturb).clients.counts
    assert counts["answers"] > 10
    assert not counts["answers from several workers"]


def test_a_dead_routers_late_attach_does_not_end_the_live_router():
    simulation = Simulation(seed=0)

    async def disturb():
        [first, second] = of_chat(simulation, Router)
        late = trouble_once(simulation, Worker, "attach", Trouble(call_delay=3))
        first.kill()
        while late:
            await asyncio.sleep(0.01)
        second.kill()
        await asyncio.sleep(2.9)
        [third] = (router for router in of_chat(simulation, Router) if router.calls)
        await asyncio.sleep(2)
        assert third.alive

    simulation.play(disturb)


def test_of_two_routers_that_have_each_started_workers_one_is_left():
    simulation = Simulation(seed=0)

    async def disturb():
        [active, standby] = of_chat(simulation, Router)
        active.freeze()
        for worker in of_chat(simulation, Worker):
            worker.kill()
        await asyncio.sleep(1.5)
        await standby.handle.start.remote()
        await asyncio.sleep(0.1)
        active.thaw()
        await asyncio.sleep(4)
        assert len(of_chat(simulation, Worker)) >= 4

    simulation.play(disturb)


def test_a_standby_that_dies_alone_is_replaced():
    simulation = Simulation(seed=0)

    async def disturb():
        assert simulation.faults.kill_standby()

    simulation.play(disturb)


def test_a_second_standby_is_ended():
    simulation = Simulation(seed=0)

    async def disturb():
        [active, _] = of_chat(simulation, Router)
        await asyncio.to_thread(RouterElection(active.instance._config)._start, 9)

    simulation.play(disturb)


def test_a_placement_group_that_a_lost_router_made_too_late_for_its_successor_is_freed():
    simulation = Simulation(seed=0)

    async def disturb():
        [name] = simulation.ray.groups
        simulation.ray.groups[f"{name}-late"] = []

    simulation.play(disturb)


def test_a_placement_group_made_after_its_generation_was_stopped_is_freed():
    simulation = Simulation(seed=0)

    async def disturb():
        [name] = simulation.ray.groups
        simulation.ray.groups[late := f"{name.partition('-')[0]}-0-99/worker-late"] = []
        await asyncio.sleep(150)
        assert late not in simulation.ray.groups

    simulation.play(disturb)
