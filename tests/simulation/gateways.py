"""A gateway's process: `tandem serve` without its ports."""

import asyncio

from tandem.cluster.fleet.fleet import Fleet
from tandem.cluster.gateway.gateway import Gateway
from tandem.cluster.runtime.deployment import Deployment
from tandem.cluster.tasks import race
from tests.simulation.model import ModelFiles
from tests.simulation.processes import Process

DRAIN_DELAY, DRAIN_TIMEOUT = 0.5, 3


class GatewayProcess(Process):
    def __init__(self, clock, settings, random):
        super().__init__(clock, "gateway")
        self.name += f"-{self.pid}"
        self.gateway = self.fleet = None
        self.terminated = self.create_future()  # its result stands for SIGTERM
        self.create_task(self._main(settings, random)).add_done_callback(asyncio.Task.result)

    @property
    def is_serving(self):
        return self.alive and self.gateway and self.gateway.models and not self.terminated.done()

    async def _main(self, settings, random):
        self.gateway = Gateway(settings)
        self.fleet = Fleet(settings, self.gateway, Deployment(settings.name), ModelFiles(random))
        await race(self.fleet.run(), self._drain())
        self.gateway.abandon("the server is shutting down")
        await self.fleet.leave()
        self.kill()

    async def _drain(self):
        await self.terminated
        await race(self.gateway.drain(DRAIN_DELAY), asyncio.sleep(DRAIN_DELAY + DRAIN_TIMEOUT))
