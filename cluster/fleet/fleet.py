"""A gateway's part in its deployment: it serves the current plan, and takes part in each change.

Every gateway does the same, and none leads:

1. It starts the change's new generations beside the running ones, and says so once their workers are ready.
2. The first to meet an error records that as the outcome. The first to see all live gateways ready records success.
3. On success it gives new requests to the new plan. A request stays with the generation that took it in.
4. It lets go of a generation after its last request. Whoever finds one that no live gateway holds stops its actors.
"""

import asyncio
import contextlib
import logging
import os
import socket
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from ray.exceptions import RayError

from tandem.cluster.fleet.apply import POLL_SECONDS, Applier
from tandem.cluster.fleet.bring_up import Occasion, RunningGeneration
from tandem.cluster.fleet.change_log import Change, ChangeLog, Presence
from tandem.cluster.fleet.joining import join, make_plan, warn_of_shared_cores
from tandem.cluster.fleet.model_files import ModelFiles
from tandem.cluster.fleet.peers import Peers
from tandem.cluster.fleet.plan import Generation, Plan, describe, origin_of
from tandem.cluster.gateway.gateway import Gateway
from tandem.cluster.gateway.served_model import ServedModel
from tandem.cluster.gateway.status import overview_of
from tandem.cluster.messages import State
from tandem.cluster.model_settings import CHANGE_TIMEOUT, FleetSettings
from tandem.cluster.runtime.deployment import Deployment
from tandem.cluster.settings import Settings
from tandem.cluster.tasks import in_thread, race, wait_for
from tandem.workers.errors import StartupError, TandemError, Unavailable, one_line

log = logging.getLogger(__name__)

TICK_SECONDS = 1.0  # between heartbeats, and between looks for a change
LEAST_SILENCE = 5 * TICK_SECONDS  # before a gateway counts as dead, however short `heartbeat_timeout` is
SWEEP_SECONDS = 60.0  # between looks for actors that a dead gateway has left


class Fleet:
    def __init__(
        self, settings: Settings, gateway: Gateway, deployment: Deployment, files: ModelFiles | None = None
    ) -> None:
        self._settings, self._gateway, self._deployment = settings, gateway, deployment
        self._files = files or ModelFiles()
        self._changes = ChangeLog(deployment)
        self._id = uuid.uuid4().hex
        self._peers = Peers(self._changes, self._id)
        silence = max(LEAST_SILENCE, *(model.heartbeat_timeout for model in settings.served().values()))
        self._presence = Presence(f"on {socket.gethostname()}, pid {os.getpid()}", silence)
        self._created = False
        self._decided = 0  # the number of the last change whose outcome this gateway knows
        self._plan = self._served = Plan(-1, ())  # the deployment's current one, and the one that requests go to
        self._running: dict[str, RunningGeneration] = {}  # by id
        self._stepped = asyncio.Event()  # set and replaced when a generation has loaded, is ready, or has failed
        self._presence_changed, self._plan_changed = asyncio.Event(), asyncio.Event()

    async def run(self, flags: Mapping[str, Any] = {}) -> NoReturn:
        """Until the deployment is stopped or cannot be served. `flags` are this gateway's settings from no file."""
        try:
            self._created = await join(self._settings, flags, self._deployment, self._files)
            await self._catch_up()
            await race(self._announce(), self._follow(), self._tidy(), self._until(self._check_served))
        except RayError as error:
            raise Unavailable(f"Ray's head is lost: {one_line(error)}") from None
        finally:
            for running in self._running.values():
                running.task.cancel()
        raise AssertionError("these loops end only with an error")

    async def until_serving(self) -> None:
        """Return once the gateway takes requests. They may have to wait for a worker."""
        await self._until(lambda: bool(self._served.generations))

    async def until_ready(self) -> None:
        await self._until(lambda: bool(self._served.generations) and self._all_ready(self._served))

    @property
    def never_worked(self) -> bool:
        """Whether this gateway has created the deployment, and one of its first models has had no ready worker."""
        started = [each.link.has_served for each in self._running.values()]
        return self._created and self._decided == 0 and not (started and all(started))

    async def apply(self, wanted: FleetSettings, timeout: float = CHANGE_TIMEOUT) -> list[str]:
        await self.until_serving()
        return await Applier(self._changes, lambda line: None).apply(wanted, timeout)

    async def leave(self) -> None:
        """After `run`: spare the routers and the other gateways the wait for this one's heartbeat to time out."""
        goodbyes = [asyncio.ensure_future(each.link.detach()) for each in self._running.values()]
        await asyncio.wait([*goodbyes, asyncio.ensure_future(self._forget_self())], timeout=2)

    async def _forget_self(self) -> None:
        with contextlib.suppress(RayError):
            await self._changes.forget(self._id)

    async def _follow(self) -> NoReturn:
        while True:
            await self._serve()
            number = self._decided + 1
            while (change := await self._changes.change(number)) is None:
                await asyncio.sleep(TICK_SECONDS)
            if await self._changes.outcome(number) is None:
                await race(self._take_part(number, change), self._await_outcome(number))
            if (outcome := await self._changes.outcome(number)) and outcome.error:
                log.error("change %d failed, and nothing was changed: %s", number, outcome.error)
            self._tell(detail="")
            await self._catch_up()

    async def _catch_up(self) -> None:
        self._decided, plan = await self._changes.catch_up(self._decided)
        self._plan = plan or self._plan
        self._plan_changed.set()

    async def _serve(self) -> None:
        """Give new requests to the current plan, once the tokenizer of each of its models has loaded or failed to."""
        plan, before = self._plan, self._served
        if plan.number == before.number:
            return
        occasion = Occasion.CREATE if self._created and plan.number == 0 else Occasion.JOIN
        members = [self._running.get(each.id) or self._start(each, plan, occasion) for each in plan.generations]
        for member, generation in zip(members, plan.generations, strict=True):
            member.link.reconfigure(generation.config)
            if member.occasion == Occasion.CHANGE:
                member.occasion = Occasion.JOIN
        await self._until(lambda: self._check_served() or all(each.model or each.load_error for each in members))
        if not any(member.model for member in members):
            raise StartupError("; ".join(f"{each.generation.name}: {each.load_error}" for each in members))
        self._served = plan
        self._route()
        self._tell(serving=plan.number)
        self._plan_changed.set()
        self._step()
        if before.generations:
            log.info("change %d is applied: %s", plan.number, "; ".join(describe(before, plan)) or "nothing differs")
        warn_of_shared_cores(plan)

    def _route(self) -> None:
        members = [self._running[generation_id] for generation_id in self._served.ids]
        self._gateway.serve([each.model for each in members if each.model], list(self._served.by_name))

    async def _take_part(self, number: int, change: Change) -> None:
        error = ""
        try:
            await race(self._prepare(number, change), self._time_out(change))
        except StartupError as failure:
            error = str(failure)
        except (TandemError, RayError):
            raise
        except Exception as failure:  # a model's files and a plugin's code can raise anything
            log.exception("change %d cannot be prepared", number)
            error = f"the gateway {self._presence.where} failed with {type(failure).__name__}: {one_line(failure)}"
        await self._changes.decide(number, error)

    async def _prepare(self, number: int, change: Change) -> None:
        """Return once every gateway is ready to serve the change."""
        log.info("change %d: preparing %s", number, ", ".join(change.specs))
        self._tell(detail="looking at the models' files")
        if (plan := await self._changes.plan(number)) is None:
            arguments = self._settings, self._deployment, self._files, number, change.specs
            plan = await self._changes.agree(await make_plan(*arguments, self._plan, await self._sizes()))
        fresh = [self._start(each, plan, Occasion.CHANGE) for each in plan.generations if each.id not in self._running]
        while True:
            for each in fresh:
                each.check()
            details = [f"{each.generation.name}: {each.detail}" for each in fresh if not each.is_ready]
            if not details:
                for each in fresh:
                    _check_context(self._gateway.models.get(each.generation.name), each.model)
                self._tell(prepared=number)
                if not (late := [peer for peer in await self._peers.alive() if peer.prepared < number]):
                    return
                details = [f"waiting for the gateway {late[0].where}"]
            self._tell(detail="; ".join(details))
            await asyncio.sleep(POLL_SECONDS)

    async def _time_out(self, change: Change) -> NoReturn:
        await asyncio.sleep(change.timeout)
        raise StartupError(f"it was not ready within {change.timeout:g} s ({self._presence.detail})")

    async def _await_outcome(self, number: int) -> None:
        while await self._changes.outcome(number) is None:
            await asyncio.sleep(POLL_SECONDS)

    async def _sizes(self) -> dict[str, int]:
        """The workers that each model has now."""
        models = self._gateway.served()
        overviews = await asyncio.gather(*(overview_of(model, TICK_SECONDS) for model in models))
        return {
            model.name: sum(worker.state == State.READY for worker in overview.workers)
            for model, overview in zip(models, overviews, strict=True)
            if overview
        }

    def _start(self, generation: Generation, plan: Plan, occasion: Occasion) -> RunningGeneration:
        label = generation.name if plan.number or len(plan.generations) > 1 else ""
        self._running[generation.id] = running = RunningGeneration(
            generation, occasion, self._gateway, self._deployment, self._files, label=label, on_step=self._step
        )
        self._tell(holds=list(self._running))
        return running

    async def _tidy(self) -> NoReturn:
        while True:
            self._plan_changed.clear()
            for generation_id in list(self._running):
                running = self._running[generation_id]
                if self._is_over(generation_id) and (running.model is None or running.model.is_idle):
                    del self._running[generation_id]
                    await running.close()
                    self._tell(holds=list(self._running))
            remaining = await self._sweep() or any(map(self._is_over, self._running))
            await wait_for(self._plan_changed, TICK_SECONDS if remaining else SWEEP_SECONDS)

    def _is_over(self, generation_id: str) -> bool:
        """Whether no later request can go to it. A plan keeps only generations of the plan before it."""
        deployment_id, number = origin_of(generation_id)
        in_use = generation_id in (*self._plan.ids, *self._served.ids)
        return deployment_id != self._deployment.id or (number <= self._decided and not in_use)

    async def _sweep(self) -> bool:
        """Stop the generations that are over, unless a gateway still holds them. Returns whether any is held."""
        found = await in_thread(self._deployment.generations)
        over = [each for each in found if self._is_over(each) and each not in self._running]
        if not over or not await in_thread(self._deployment.is_current):
            return False
        held = [each for peer in await self._peers.alive() for each in peer.holds]
        for generation_id in over:
            if generation_id not in held:
                await in_thread(Deployment(self._deployment.name, generation_id).stop)
        return any(each in held for each in over)

    async def _announce(self) -> NoReturn:
        while True:
            self._presence_changed.clear()
            self._presence.beat += 1
            await self._changes.announce(self._id, self._presence)
            await wait_for(self._presence_changed, TICK_SECONDS)

    def _tell(self, **fields: Any) -> None:
        for name, value in fields.items():
            if getattr(self._presence, name) != value:
                setattr(self._presence, name, value)
                self._presence_changed.set()

    def _check_served(self) -> bool:
        """Raise the error of a generation that requests depend on. One that a change only tries fails that change."""
        for running in self._running.values():
            if running.occasion != Occasion.CHANGE:
                running.check()
        return False

    def _all_ready(self, plan: Plan) -> bool:
        return all(self._running[each].is_ready or self._running[each].load_error for each in plan.ids)

    def _step(self) -> None:
        if len(self._gateway.models) < len(self._served.generations):  # one may have loaded at last
            self._route()
        self._stepped.set()
        self._stepped = asyncio.Event()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._stepped.wait()


def _check_context(old: ServedModel | None, new: ServedModel | None) -> None:
    """An unset context is fitted to the free memory, of which the workers that are being replaced still hold some."""
    if old and new and new.settings.model == old.settings.model and new.settings.max_context is None:
        before, after = old.preprocessor.max_context, new.preprocessor.max_context
        if after < before:
            raise StartupError(
                f"{new.name}: its context would fall from {before} to {after} tokens: set max_context to accept that"
            )
