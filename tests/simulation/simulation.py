"""One run: a deployment under steady load and rounds of faults, after each of which it must be as it was at first."""

import asyncio
import hashlib
from collections import Counter
from functools import partial
from random import Random
from statistics import median

from tandem.cluster.settings import Settings
from tests.simulation import substitutes
from tests.simulation.census import census
from tests.simulation.changes import DEFAULTS, FIRST_MODELS, HEARTBEAT_TIMEOUT, Changes
from tests.simulation.clients import Clients
from tests.simulation.fake_ray import Actor, FakeRay
from tests.simulation.faults import Faults
from tests.simulation.gateways import GatewayProcess
from tests.simulation.processes import Clock, Process

GATEWAYS = 2
CLIENTS = 6
ROUND = 20  # faults; a longer round hides leaks, since a later kill removes them
SETTLING_SECONDS = 150  # for a deployment with no load to be as it was
SETTINGS = Settings(address="auto", **DEFAULTS, models=FIRST_MODELS)


class Leak(AssertionError):
    pass


class Simulation:
    def __init__(self, seed, log=None):
        """`log` gets a line for each fault, each call and each record that Tandem logs."""
        self.random, self.clock = Random(seed), Clock()
        self.ray = FakeRay(self.clock, self.random, self.trace)
        self.gateways = []
        self.clients, self.changes = Clients(self), Changes(self)
        self.faults = Faults(self)
        self._digest, self._log = hashlib.sha256(), log
        self._began = self.clock.now

    def run(self, faults):
        """Raises `WrongAnswer`, `LostAnswer`, `Leak`, or an error that Tandem's code did not handle."""
        return self.play(*(partial(self.faults.inject, total) for total in (*range(ROUND, faults, ROUND), faults)))

    def play(self, *rounds):
        """The same, with faults that are written out. Each round is a coroutine function."""
        with substitutes.installed(self.clock, self.ray, self.random, lambda record: self.note(record.getMessage())):
            self.clock.run(Process(self.clock, "world").create_task(self._main(rounds)))
        return self

    @property
    def digest(self):
        """Of every call, with its time, and of the workers that each answer came from."""
        return self._digest.hexdigest()

    @property
    def seconds(self):
        return self.clock.now - self._began

    def trace(self, *event):
        self._digest.update(repr((self.clock.now, event)).encode())
        self.note(*event)

    def note(self, *words):
        if self._log and self.clock.current.alive:
            self._log(f"{self.seconds:.4f} {self.clock.current.name}:", *words)

    async def _main(self, rounds):
        self.gateways = [self._start_gateway(slot) for slot in range(GATEWAYS)]
        await asyncio.sleep(20)
        at_first = await self._idle_state()
        for disturb in rounds:
            load = [asyncio.create_task(self.clients.keep_asking()) for _ in range(CLIENTS)]
            await asyncio.gather(disturb(), asyncio.sleep(5))
            await asyncio.wait_for(self.changes.restore(), SETTLING_SECONDS * 2)
            for client in load:
                client.cancel()
            await asyncio.gather(*self.clients.asking)
            await self._settle(at_first)

    def _start_gateway(self, slot):
        world = asyncio.get_running_loop()

        def restart():
            self.gateways[slot] = self._start_gateway(slot)

        gateway = GatewayProcess(self.clock, SETTINGS, self.random)
        gateway.on_death.append(lambda: world.call_later(self.random.uniform(0.2, 3), restart))
        return gateway

    async def _settle(self, at_first):
        await asyncio.sleep(3 * HEARTBEAT_TIMEOUT)
        deadline = self.clock.now + SETTLING_SECONDS
        while (now := await self._idle_state()) != at_first:
            if self.clock.now > deadline:
                changed = {key: (at_first[key], now[key]) for key in at_first | now if at_first[key] != now[key]}
                raise Leak(f"at first and now: {changed}")
            await asyncio.sleep(5)

    async def _idle_state(self):
        """The median of a few looks, since a call is now and then under way."""
        looks = [await asyncio.sleep(0.31, self._state()) for _ in range(5)]
        return +Counter({key: median(look[key] for look in looks) for key in sum(looks, Counter())})

    def _state(self):
        state = Counter()
        for process in self.clock.processes:
            if isinstance(process, Actor):
                state[process.kind.__name__] += 1
                state += census(process, process.instance)
                state["jobs in engines"] += len(process.engine.jobs) if hasattr(process, "engine") else 0
            elif isinstance(process, GatewayProcess):
                state += census(process, process.fleet)
        state["placement groups"] = len(self.ray.groups)
        state["records of generations"] = sum(key.startswith("generation/") for key in self.ray.store)
        return state
