"""The router's connection to one worker: it sends commands, polls for reports, and detects the worker's loss."""

import asyncio
import math
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from ray.exceptions import ActorUnavailableError, RayError

from tandem.cluster.deployment_config import DeploymentConfig
from tandem.cluster.messages import Identity, Report, StageView, State
from tandem.cluster.router.dispatch import WorkerState
from tandem.cluster.runtime import ray_internals
from tandem.cluster.tasks import HeartbeatTimer, race

if TYPE_CHECKING:
    from tandem.cluster.router.supervisor import Supervisor


class Superseded(Exception):
    """Another router has adopted the worker."""


class WorkerLink(WorkerState):
    def __init__(self, worker_id: str, actor: Any, config: DeploymentConfig, adopted: bool = False) -> None:
        super().__init__(worker_id, config.max_sequences)
        self.actor = actor
        self.adopted = adopted
        self.has_reported = False
        self.has_served = False
        self.checked_at = 0.0
        self.faulted = False  # it has reported a fault of its own
        self.identity = Identity()
        self.stages: tuple[StageView, ...] = ()
        self.registry: dict[str, str] | None = None  # known once its engine is up
        self.weights = ""  # their fingerprint, known from then on too
        wanted = {"GPU": config.placement.gpus, "CPU": config.placement.cpus}
        room = " and ".join(f"{amount:g} {name}" for name, amount in wanted.items() if amount)
        nodes = "a node" if config.placement.stages == 1 else f"{config.placement.stages} places"
        self.detail = f"waiting for {nodes} with {room} free" if room else "waiting for its process"
        self._config = config
        self._heartbeat = HeartbeatTimer()

    @property
    def node_ids(self) -> list[str]:
        return [self.identity.node_id, *(stage.identity.node_id for stage in self.stages)]

    async def run(self, supervisor: "Supervisor") -> str:
        """Run until the worker must be replaced, and return the reason."""
        reason = await race(self._run_sessions(supervisor), self._heartbeat.exceeds(self._timeout))
        return reason or f"it has been silent for {self._timeout():g} s"

    async def ping(self, seconds: float) -> None:
        """A worker that does not answer in time counts as unresponsive until its next report."""
        try:
            async with asyncio.timeout(seconds):
                self.unresponsive |= not await self.actor.has_node.remote()
        except (TimeoutError, RayError):
            self.unresponsive = True

    def _timeout(self) -> float:
        if not self.identity.pid and not ray_internals.is_alive(self.actor):
            self._heartbeat.reset()
            return math.inf  # Ray has yet to find it a node, which is what makes the autoscaler add one
        loading = self.registry is None and not self.has_served and (self.identity.pid or not self.adopted)
        return max(self._config.heartbeat_timeout, self._config.step_timeout if loading else 0)

    async def _run_sessions(self, supervisor: "Supervisor") -> str:
        while True:
            try:
                session, self.identity = await self.actor.attach.remote()
                if self.state == State.STARTING:
                    self.detail = "loading"
                sending = self.outbox.run(partial(self.actor.send.remote, session))
                return str(await race(self._poll(session, supervisor), sending))
            except ActorUnavailableError:  # dead or only unreachable: the next call shows which
                supervisor.on_disconnect(self, "its process ended or cannot be reached")
                await asyncio.sleep(0.2)
            except RayError as error:
                return _cause(error)

    async def _poll(self, session: int, supervisor: "Supervisor") -> str:
        numbers = count(1)
        while True:
            report: Report | None = await self.actor.poll.remote(session, next(numbers))
            if report is None:
                raise Superseded
            self._heartbeat.reset()
            self.has_reported, self.unresponsive = True, False
            self.observe(report.stats)
            self.stages = report.stages
            if report.registry is not None:
                self.registry, self.weights = report.registry, report.weights
            supervisor.on_report(self, report)
            if report.fault:
                self.faulted = True
                return report.fault


def _cause(error: RayError) -> str:
    text = str(error)
    if "running low on memory" in text:
        return "Ray ended it because its node ran out of memory"
    if "node has died" in text or "node was terminated" in text:
        return "its node was lost"
    if cause := getattr(error, "cause", None):
        return " ".join(f"it raised {type(cause).__name__}: {cause}".split())[:300]
    if "creation task" in text:
        return f"its actor could not be made: {text.strip().splitlines()[-1][:300]}"
    return "its process ended (killed, crashed or out of memory)"
