"""Supervision of workers: it adopts, starts, checks, replaces, scales and drains them."""

import asyncio
import logging
import os
import time
import uuid
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tandem.cluster.deployment_config import DeploymentConfig
from tandem.cluster.messages import Attempt, Cause, Identity, Overview, Report, State, WorkerStats, WorkerView
from tandem.cluster.router.dispatch import demand, serving
from tandem.cluster.router.scaling import Scaler
from tandem.cluster.router.worker_link import Superseded, WorkerLink
from tandem.cluster.runtime.deployment import WORKER_PREFIX, differences, find_actors
from tandem.cluster.runtime.ray_internals import draining_nodes
from tandem.cluster.tasks import in_thread
from tandem.cluster.worker.launch import Launcher

if TYPE_CHECKING:
    from tandem.cluster.router.actor import Router

ADOPTION_SECONDS = 0.5
SEARCH_SECONDS = 10.0  # between searches for workers that this router does not know
PING_SECONDS = 0.25
MAX_BACKOFF = 60.0
REFUSAL_SECONDS = 300.0  # after which a refused worker is replaced, in case its node has been fixed


class Supervisor:
    def __init__(self, config: DeploymentConfig, router: "Router") -> None:
        self.links: list[WorkerLink] = []
        self.registry: dict[str, str] | None = None  # the gateways', which workers must match
        self.weights = ""  # likewise their fingerprint; if no gateway has the weights, that of the first ready worker
        self.adopted = asyncio.Event()
        self.pings: set[asyncio.Future[Any]] = set()  # no attempt is dispatched while one is in flight
        self.lost = 0
        self.start_failure = ""
        self._config = config
        self._router = router
        self._scaler = Scaler(config)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._removed: set[str] = set()  # workers that Ray may still list
        self._next_search = 0.0
        self._backoff = 0.0
        self._next_start = 0.0
        self._first_try = True  # a failure of the first start is not logged: the starting gateway exits with it
        self._launcher = Launcher(config)

    async def adopt(self) -> None:
        """Take over the workers that an earlier router left."""
        await self._adopt_unknown()
        self._scaler = Scaler(self._config, len(self.links) or self._config.initial_workers)
        self.adopted.set()

    def reconfigure(self, config: DeploymentConfig) -> None:
        self._config = config
        self._scaler.reconfigure(config)

    def overview(self, queued: int = 0) -> Overview:
        """Includes workers that are yet to be started, so that the cause of a failed start is shown."""
        due = WorkerView("", Identity(), State.STARTING, "due", 0, WorkerStats())
        views = [
            WorkerView(w.id, w.identity, w.state, w.detail, len(w.attempts), w.stats, w.stages) for w in self.links
        ]
        views += [due] * (self._scaler.target - len(self._active()))
        failure = self.start_failure and f"; the last one failed: {self.start_failure}"
        views = [replace(one, detail=one.detail + failure) if one.state == State.STARTING else one for one in views]
        return Overview(os.getpid(), queued, views, self.lost, self.start_failure)

    async def reconcile(self, waiting: list[Attempt]) -> None:
        """Start or drain workers until there are as many as the load needs."""
        if time.monotonic() >= self._next_search:
            await self._adopt_unknown()
        if not self._config.placement.is_private:
            draining = await in_thread(draining_nodes)
            for link in self._active():
                if any(node_id in draining for node_id in link.node_ids):
                    self._drain(link, "its node is draining")
        for link in self._active():
            if link.state == State.REFUSED and time.monotonic() - link.checked_at > REFUSAL_SECONDS:
                self._remove(link)
        active = self._active()
        running, queued = demand(self.links, waiting, self._config.max_sequences)
        ready = sum(link.state == State.READY for link in active)
        before = self._scaler.target
        target = self._scaler.update(time.monotonic(), running, queued, ready)
        if target != before:
            self._router.log(logging.INFO, f"scaling from {before} to {target} worker(s)")
        for link in sorted(active, key=lambda link: (link.state != State.READY, -link.load))[target:]:
            self._drain(link, f"only {target} worker(s) are needed")
        self._hand_over()
        await self._start_missing()

    def on_report(self, link: WorkerLink, report: Report) -> None:
        for level, text in report.logs:
            self._router.log(level, f"{link.id}: {text}")
        self._router.deliver(link, report.batches)
        if not report.fault:
            self.check_compatibility(link)
            self._router.dispatch()

    def on_disconnect(self, link: WorkerLink, reason: str) -> None:
        if link.state in (State.READY, State.DRAINING):  # `reconcile` drains it again if need be
            link.state, link.detail, link.registry = State.STARTING, reason, None
        self._return_lost(link, reason)
        link.outbox.clear()
        self._router.dispatch()

    def check_compatibility(self, link: WorkerLink) -> None:
        """Let a worker whose engine is up take requests, unless it would answer them differently."""
        if link.state != State.STARTING or link.registry is None or self.registry is None:
            return
        link.checked_at, self._first_try = time.monotonic(), False
        if link.identity.version != self._config.version:
            refusal = f"it runs Tandem {link.identity.version}, and the deployment {self._config.version}"
        elif link.registry and link.registry != self.registry:
            refusal = f"its processors differ: {differences(link.registry, self.registry)}"
        elif self.weights and link.weights != self.weights:
            refusal = f"its model's files differ: their fingerprint is {link.weights!r}, and not {self.weights!r}"
        else:
            self.weights = link.weights
            link.state, link.detail, link.has_served = State.READY, "", True
            self._backoff, self.start_failure = 0.0, ""
            self._router.log(logging.INFO, f"{link.id} is ready on {link.identity.host}, pid {link.identity.pid}")
            return
        link.state, link.detail = State.REFUSED, refusal
        self._router.log(logging.ERROR, f"{link.id} on {link.identity.host} gets no requests: {refusal}")

    async def _adopt_unknown(self) -> None:
        """Take the workers that this router does not know, and free the placement groups that have no worker.

        It is repeated, since what a lost router started last may appear late, and two routers may have started at
        once. Taking a worker from a live router ends that router.
        """
        known = self._removed | {link.id for link in self.links}
        found = await in_thread(find_actors, self._config.generation, WORKER_PREFIX, known)
        self._removed.intersection_update(found)
        self._next_search = time.monotonic() + SEARCH_SECONDS
        adopted = [WorkerLink(name, actor, self._config, adopted=True) for name, actor in found.items() if actor]
        for link in adopted:
            self._watch(link)
        await in_thread(self._launcher.release_all_but, [link.id for link in self.links])
        # Every request is about to come back at once, and they should not all go to the first worker that answers.
        deadline = time.monotonic() + ADOPTION_SECONDS
        while time.monotonic() < deadline and not all(link.has_reported for link in adopted):
            await asyncio.sleep(0.01)

    def _active(self) -> list[WorkerLink]:
        return [link for link in self.links if link.state != State.DRAINING]

    def _drain(self, link: WorkerLink, reason: str) -> None:
        self._router.log(logging.INFO, f"{link.id} is leaving: {reason}")
        if link.state == State.READY:
            link.state, link.detail = State.DRAINING, reason
        else:
            self._remove(link)

    def _hand_over(self) -> None:
        """A draining worker goes on serving until there is another one to hand its streams to."""
        if any(link.state == State.READY for link in self.links):
            for link in [link for link in self.links if link.state == State.DRAINING]:
                if self._config.can_resume:
                    self._router.return_attempts(link, Cause.HANDOVER, link.detail)
                if not link.attempts:
                    self._remove(link)

    async def _start_missing(self) -> None:
        while len(self._active()) < self._scaler.target and time.monotonic() >= self._next_start:
            self._first_try &= not self._backoff
            name = WORKER_PREFIX + uuid.uuid4().hex[:8]
            self._watch(WorkerLink(name, await in_thread(self._launcher.start, name), self._config))

    def _watch(self, link: WorkerLink) -> None:
        self.links.append(link)
        self._tasks[link.id] = asyncio.create_task(self._supervise(link))

    async def _supervise(self, link: WorkerLink) -> None:
        try:
            reason = await link.run(self)
        except Superseded:
            os._exit(0)  # a newer router has replaced this one, which must change nothing more
        except Exception as error:
            reason = f"its reports cannot be read ({type(error).__name__}: {error})"
        if link.has_served or link.adopted:
            self.lost += 1
            self._router.log(logging.WARNING, f"{link.id} is lost with {len(link.attempts)} request(s): {reason}")
        else:
            self.start_failure = reason if link.faulted else f"a worker did not start: {reason}"
            if time.monotonic() >= self._next_start:  # workers that fail together wait once
                self._backoff = min(max(1.0, 2 * self._backoff), MAX_BACKOFF)
                self._next_start = time.monotonic() + self._backoff
            level = logging.DEBUG if self._first_try else logging.WARNING
            self._router.log(level, f"{link.id} did not start: {reason}")
        link.state = State.STARTING  # first, so that draining workers count as serving, and are pinged
        self._return_lost(link, reason)
        self._remove(link)

    def _return_lost(self, link: WorkerLink, reason: str) -> None:
        """Ping the others first: if they are lost too, an attempt that moved there would count a second crash."""
        if link.attempts:
            others = [other for other in serving(self.links) if other is not link]
            pings = asyncio.gather(*(other.ping(PING_SECONDS) for other in others))
            self.pings.add(pings)
            pings.add_done_callback(self.pings.remove)
            pings.add_done_callback(lambda _: self._router.dispatch())
        self._router.return_attempts(link, Cause.WORKER_LOST, reason)

    def _remove(self, link: WorkerLink) -> None:
        self.links.remove(link)
        self._removed.add(link.id)
        self._tasks.pop(link.id).cancel()
        in_thread(self._launcher.stop, link.id, link.actor)
        self._router.dispatch()
