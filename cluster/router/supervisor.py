"""The router's workers: adopted, started, judged, replaced, scaled and drained."""

import asyncio
import logging
import os
import time
import uuid
from dataclasses import replace
from typing import Any, Protocol

import ray

from tandem.cluster.messages import Cause, Identity, Parcel, Plan, Report, State, Vitals, WorkerView
from tandem.cluster.router.dispatch import serving
from tandem.cluster.router.scaling import Scaler
from tandem.cluster.router.worker_link import Superseded, WorkerLink
from tandem.cluster.runtime.deployment import WORKER_PREFIX, differences, find_actor
from tandem.cluster.tasks import in_thread
from tandem.cluster.worker.actor import Worker

ADOPTION_SECONDS = 0.5
ROLL_CALL_SECONDS = 0.25
LONGEST_BACKOFF = 60.0
REFUSAL_SECONDS = 300.0  # after which a refused worker is replaced, in case its node has been mended


class Traffic(Protocol):
    """What the pool needs of the router."""

    def deliver(self, link: WorkerLink, parcels: list[Parcel]) -> None: ...

    def recall(self, link: WorkerLink, cause: Cause, detail: str) -> None: ...

    def note(self, level: int, text: str) -> None: ...

    def advance(self) -> None: ...


class Pool:
    def __init__(self, plan: Plan, traffic: Traffic) -> None:
        self.links: list[WorkerLink] = []
        self.registry: dict[str, str] | None = None  # the gateways', which workers must match
        self.adopted = asyncio.Event()
        self.roll_calls: set[asyncio.Future[Any]] = set()  # no ticket is placed while one is under way
        self.lost = 0
        self.start_failure = ""
        self._plan = plan
        self._traffic = traffic
        self._scaler = Scaler(plan)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._backoff = 0.0
        self._next_start = 0.0
        self._first_try = True  # if it fails, the gateway that is starting reports that as its own last words
        self._worker_class = ray.remote(Worker)

    async def adopt(self) -> None:
        """Take over the workers that an earlier router left."""
        for name, actor in await in_thread(_find_workers):
            self._watch(WorkerLink(name, actor, self._plan, adopted=True))
        self._scaler = Scaler(self._plan, len(self.links))
        # Every request is about to come back at once, and they should not all go to the first worker that answers.
        deadline = time.monotonic() + ADOPTION_SECONDS
        while time.monotonic() < deadline and not all(link.has_reported for link in self.links):
            await asyncio.sleep(0.01)
        self.adopted.set()

    def views(self) -> list[WorkerView]:
        """Workers that are due but not yet started are listed too, since they may be due because of a failure."""
        due = WorkerView("", Identity(), State.STARTING, "due", 0, Vitals())
        views = [link.view() for link in self.links] + [due] * (self._scaler.target - len(self._staying()))
        failure = self.start_failure and f"; the last one failed: {self.start_failure}"
        return [replace(view, detail=view.detail + failure) if view.state == State.STARTING else view for view in views]

    async def tend(self, queued_choices: int) -> None:
        """Bring the workers to the number that the load calls for."""
        if not self._plan.placement.is_private:
            draining = await in_thread(ray._private.state.state.get_draining_nodes)
            for link in self._staying():
                if link.identity.node_id in draining:
                    self._drain(link, "its node is draining")
        for link in self._staying():
            if link.state == State.REFUSED and time.monotonic() - link.judged_at > REFUSAL_SECONDS:
                self._dismiss(link)
        staying = self._staying()
        running, ready = sum(link.choices for link in self.links), sum(link.state == State.READY for link in staying)
        before = self._scaler.target
        target = self._scaler.update(time.monotonic(), running, queued_choices, ready)
        if target != before:
            self._traffic.note(logging.INFO, f"scaling from {before} to {target} worker(s)")
        for link in sorted(staying, key=lambda link: (link.state != State.READY, -link.choices))[target:]:
            self._drain(link, "the load no longer needs it")
        self._hand_over()
        await self._fill()

    def on_report(self, link: WorkerLink, report: Report) -> None:
        for level, text in report.notes:
            self._traffic.note(level, f"{link.id}: {text}")
        self._traffic.deliver(link, report.parcels)
        if not report.fault:
            self.judge(link)
            self._traffic.advance()

    def on_break(self, link: WorkerLink, reason: str) -> None:
        if link.state in (State.READY, State.DRAINING):  # if it is still to leave, `tend` will say so again
            link.state, link.detail, link.registry = State.STARTING, reason, None
        self._recall_lost(link, reason)
        link.courier.clear()
        self._traffic.advance()

    def judge(self, link: WorkerLink) -> None:
        """Let a worker whose engine is up take requests, unless it would answer them differently."""
        if link.state != State.STARTING or link.registry is None or self.registry is None:
            return
        link.judged_at, self._first_try = time.monotonic(), False
        if link.identity.version != self._plan.version:
            refusal = f"it runs Tandem {link.identity.version}, and the deployment {self._plan.version}"
        elif link.registry and link.registry != self.registry:
            refusal = f"its processors differ: {differences(link.registry, self.registry)}"
        else:
            link.state, link.detail, link.has_served = State.READY, "", True
            self._backoff, self.start_failure = 0.0, ""
            self._traffic.note(logging.INFO, f"{link.id} is ready on {link.identity.host}, pid {link.identity.pid}")
            return
        link.state, link.detail = State.REFUSED, refusal
        self._traffic.note(logging.ERROR, f"{link.id} on {link.identity.host} gets no requests: {refusal}")

    def _staying(self) -> list[WorkerLink]:
        return [link for link in self.links if link.state != State.DRAINING]

    def _drain(self, link: WorkerLink, reason: str) -> None:
        self._traffic.note(logging.INFO, f"{link.id} is leaving: {reason}")
        if link.state == State.READY:
            link.state, link.detail = State.DRAINING, reason
        else:
            self._dismiss(link)

    def _hand_over(self) -> None:
        """A draining worker goes on serving until there is another one to hand its streams to."""
        if any(link.state == State.READY for link in self.links):
            for link in [link for link in self.links if link.state == State.DRAINING]:
                if self._plan.can_resume:
                    self._traffic.recall(link, Cause.HANDOVER, link.detail)
                if not link.tickets:
                    self._dismiss(link)

    async def _fill(self) -> None:
        while len(self._staying()) < self._scaler.target and time.monotonic() >= self._next_start:
            self._first_try &= not self._backoff
            name = WORKER_PREFIX + uuid.uuid4().hex[:8]
            self._watch(WorkerLink(name, await in_thread(self._start, name), self._plan))

    def _start(self, name: str) -> Any:
        placement = self._plan.placement
        return self._worker_class.options(
            name=name,
            lifetime="detached",
            num_cpus=placement.cpus,
            num_gpus=placement.gpus,
            max_concurrency=4,
            scheduling_strategy="SPREAD",
            enable_task_events=False,
        ).remote(name, self._plan)

    def _watch(self, link: WorkerLink) -> None:
        self.links.append(link)
        self._tasks[link.id] = asyncio.create_task(self._supervise(link))

    async def _supervise(self, link: WorkerLink) -> None:
        try:
            reason = await link.run(self)
        except Superseded:
            os._exit(0)  # this router was given up for dead, and must touch nothing more
        except Exception as error:
            reason = f"its reports cannot be read ({type(error).__name__}: {error})"
        if link.has_served or link.adopted:
            self.lost += 1
            self._traffic.note(logging.WARNING, f"{link.id} is lost with {len(link.tickets)} request(s): {reason}")
        else:
            self.start_failure = reason if link.faulted else f"a worker did not start: {reason}"
            if time.monotonic() >= self._next_start:  # workers that fail together wait once
                self._backoff = min(max(1.0, 2 * self._backoff), LONGEST_BACKOFF)
                self._next_start = time.monotonic() + self._backoff
            level = logging.DEBUG if self._first_try else logging.WARNING
            self._traffic.note(level, f"{link.id} did not start: {reason}")
        self._recall_lost(link, reason)
        self._dismiss(link)

    def _recall_lost(self, link: WorkerLink, reason: str) -> None:
        """Others may have gone with it, unnoticed. A ticket that moved to them would be blamed for their loss."""
        if link.tickets:
            others = [other for other in serving(self.links) if other is not link]
            roll_call = asyncio.gather(*(other.call(ROLL_CALL_SECONDS) for other in others))
            self.roll_calls.add(roll_call)
            roll_call.add_done_callback(self.roll_calls.remove)
            roll_call.add_done_callback(lambda _: self._traffic.advance())
        self._traffic.recall(link, Cause.WORKER_LOST, reason)

    def _dismiss(self, link: WorkerLink) -> None:
        self.links.remove(link)
        self._tasks.pop(link.id).cancel()
        in_thread(ray.kill, link.actor).add_done_callback(lambda done: done.exception())  # it may be dead already
        self._traffic.advance()


def _find_workers() -> list[tuple[str, Any]]:
    names = [name for name in ray.util.list_named_actors() if name.startswith(WORKER_PREFIX)]
    return [(name, actor) for name in names if (actor := find_actor(name))]
