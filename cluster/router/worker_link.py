"""The router's line to one worker: orders down, reports up, and the verdict that it is lost."""

import asyncio
import math
import uuid
from typing import Any, NoReturn, Protocol

from ray.core.generated.gcs_pb2 import ActorTableData
from ray.exceptions import ActorUnavailableError, RayError

from tandem.cluster.messages import Identity, Plan, Report, State, WorkerView
from tandem.cluster.router.dispatch import Seat
from tandem.cluster.tasks import Silence, race


class Superseded(Exception):
    """Another router has adopted the worker."""


class Listener(Protocol):
    def on_report(self, link: "WorkerLink", report: Report) -> None: ...

    def on_break(self, link: "WorkerLink", reason: str) -> None:
        """The session is over: nothing more comes for the tickets that it held."""


class WorkerLink(Seat):
    def __init__(self, worker_id: str, actor: Any, plan: Plan, adopted: bool = False) -> None:
        super().__init__(worker_id, plan.max_sequences)
        self.actor = actor
        self.adopted = adopted
        self.has_reported = False
        self.has_served = False
        self.judged_at = 0.0
        self.faulted = False  # it has said itself what is wrong
        self.identity = Identity()
        self.registry: dict[str, str] | None = None  # known once its engine is up
        wanted = {"GPU": plan.placement.gpus, "CPU": plan.placement.cpus}
        room = " and ".join(f"{amount:g} {name}" for name, amount in wanted.items() if amount)
        self.detail = f"waiting for a node with {room} free" if room else "waiting for its process"
        self._plan = plan
        self._silence = Silence()

    def view(self) -> WorkerView:
        return WorkerView(self.id, self.identity, self.state, self.detail, len(self.tickets), self.vitals)

    async def run(self, listener: Listener) -> str:
        """Talk to the worker until it is of no more use, and say why."""
        reason = await race(self._talk(listener), self._silence.exceeds(self._patience))
        return reason or f"it has been silent for {self._patience():g} s"

    async def call(self, seconds: float) -> None:
        """Ask for a sign of life. A worker that gives none in time is in doubt until its next report."""
        try:
            async with asyncio.timeout(seconds):
                await self.actor.__ray_ready__.remote()
        except (TimeoutError, RayError):
            self.in_doubt = True

    def _patience(self) -> float:
        if not self.identity.pid and self.actor._get_local_state() != ActorTableData.ALIVE:
            self._silence.reset()
            return math.inf  # Ray has yet to find it a node, which is what makes the autoscaler add one
        loading = self.registry is None and not self.has_served and (self.identity.pid or not self.adopted)
        return max(self._plan.heartbeat_timeout, self._plan.step_timeout if loading else 0)

    async def _talk(self, listener: Listener) -> str:
        while True:
            session = uuid.uuid4().hex
            try:
                self.identity = await self.actor.attach.remote(session)
                if self.state == State.STARTING:
                    self.detail = "loading"
                return str(await race(self._listen(session, listener), self._send(session)))
            except ActorUnavailableError:  # dead, or just out of reach: the next call will tell
                listener.on_break(self, "its process ended or cannot be reached")
                await asyncio.sleep(0.2)
            except RayError as error:
                return _cause(error)

    async def _send(self, session: str) -> NoReturn:
        await self.courier.run(lambda orders: self.actor.send.remote(session, orders))

    async def _listen(self, session: str, listener: Listener) -> str:
        while True:
            report: Report | None = await self.actor.poll.remote(session)
            if report is None:
                raise Superseded
            self._silence.reset()
            self.has_reported, self.in_doubt, self.vitals = True, False, report.vitals
            if report.registry is not None:
                self.registry = report.registry
            listener.on_report(self, report)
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
