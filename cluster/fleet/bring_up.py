"""One generation of a model in one gateway, from its start to its first request. Tokenizer and workers load at once."""

import asyncio
import logging
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import NoReturn

from tandem.cluster.deployment_config import DeploymentConfig, Placement
from tandem.cluster.fleet.model_files import ModelFiles
from tandem.cluster.fleet.plan import Generation, naming
from tandem.cluster.gateway.gateway import Gateway
from tandem.cluster.gateway.router_link import RouterLink
from tandem.cluster.gateway.served_model import ServedModel
from tandem.cluster.gateway.status import overview_of, waiting_for
from tandem.cluster.messages import Overview, State
from tandem.cluster.model_settings import ModelSettings
from tandem.cluster.runtime.deployment import Deployment
from tandem.cluster.tasks import in_thread, race
from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
PROGRESS_SECONDS = 10.0
RETRY_SECONDS = 30.0  # between tries to load the files of a model that the deployment serves already
ROOM_SECONDS = 30.0  # for Ray to find room for a change's next worker, before the change does without it


class Occasion(Enum):
    """Why a gateway starts a generation. That decides how many workers it waits for, and when it gives up."""

    CREATE = auto()  # it has created the deployment
    JOIN = auto()  # the deployment serves it already
    CHANGE = auto()  # a change asks for it, and has no outcome yet


class RunningGeneration:
    """Starts at once. `task` ends only with an error."""

    def __init__(
        self,
        generation: Generation,
        occasion: Occasion,
        gateway: Gateway,
        deployment: Deployment,
        files: ModelFiles,
        *,
        label: str,
        on_step: Callable[[], None],
    ) -> None:
        """`label` names it in errors and in the log. `on_step` is called when it loads, is ready, or fails."""
        self.generation, self.occasion = generation, occasion
        self.link = RouterLink(deployment, generation.config, label)
        self.model: ServedModel | None = None
        self.load_error: StartupError | None = None  # while it tries again
        self.is_ready = False
        self.detail = "loading its tokenizer"
        self._gateway, self._files, self._label, self._on_step = gateway, files, label, on_step
        self._records = Deployment(deployment.name, generation.id)
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(self._ended)

    def check(self) -> None:
        """Raise the error that has ended it, if one has."""
        if self.task.done():
            self.task.result()

    async def close(self) -> None:
        self.task.cancel()
        await asyncio.wait([self.task])
        if self.model:
            self._gateway.release(self.model)
        await self.link.detach()

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            task.exception()  # `check` raises it, so asyncio need not log it
        self._on_step()

    async def _run(self) -> None:
        with naming(self._label):
            await race(self.link.run(), self._come_up())

    async def _come_up(self) -> NoReturn:
        self.model = model = await self._keep_loading()
        self._gateway.incoming.append(model)
        self._on_step()
        await self._await_workers(model)
        await self._agree_on_weights(self.link.weights)
        context = await in_thread(self._records.context)
        model.preprocessor.max_context = context or model.preprocessor.max_context
        self.is_ready = True
        self._on_step()
        while True:
            await asyncio.Future()

    async def _keep_loading(self) -> ServedModel:
        """A gateway that joins a deployment serves its other models meanwhile, and takes part in a change."""
        while True:
            try:
                model, self.load_error = await self._load(), None
                return model
            except StartupError as error:
                if self.occasion != Occasion.JOIN or not self._label:
                    raise
                if str(error) != str(self.load_error):
                    log.error("%s is not served by this gateway until it loads: %s", self._label, error)
                self.load_error = error
            self._on_step()
            await asyncio.sleep(RETRY_SECONDS)

    async def _load(self) -> ServedModel:
        config = self.generation.config
        engine_config = EngineConfig.model_validate(config.engine_config)
        preprocessor, capabilities = await in_thread(self._files.load, config.engine, engine_config)
        processors = preprocessor.registry.fingerprints()
        await in_thread(self._records.require_same, "processors", processors)
        weights = await self._agree_on_weights(await in_thread(self._files.fingerprint, engine_config.model))
        self.link.expect(processors, weights)
        settings = ModelSettings.of_spec(self.generation.spec)
        return ServedModel(self.generation.name, settings, preprocessor, capabilities, self.link, self._gateway.shared)

    async def _agree_on_weights(self, own: str) -> str:
        """Their fingerprint is recorded, so that no later router takes other files at the same path for this model."""
        if own:
            await in_thread(self._records.require_same, "weights", {"fingerprint": own})
        return own or (await in_thread(self._records.read, "weights") or {}).get("fingerprint", "")

    async def _await_workers(self, model: ServedModel) -> None:
        began = last_shown = last_loading = time.monotonic()
        while True:
            overview, now = await overview_of(model, PROGRESS_SECONDS) or Overview(), time.monotonic()
            if not overview.workers or any(w.identity.pid and w.state == State.STARTING for w in overview.workers):
                last_loading = now
            if has_started(overview, self.link.config, self.occasion, now - last_loading) and self.link.serving:
                return
            self.detail = waiting_for(overview.workers)
            if self.occasion == Occasion.CHANGE and now - last_loading > ROOM_SECONDS:
                self.detail += _needs(self.link.config.placement)
            if now - last_shown >= PROGRESS_SECONDS:
                last_shown = now
                log.info("starting %s, %.0f s so far: %s", self.generation.name, now - began, self.detail)
            await asyncio.sleep(POLL_SECONDS)


def _needs(placement: Placement) -> str:
    return (
        f" (a new worker needs {placement.cpus * placement.stages:g} CPU(s) and {placement.gpus * placement.stages:g} "
        "GPU(s) beside the running ones: add a node, or remove or shrink a model first)"
    )


def has_started(overview: Overview, config: DeploymentConfig, occasion: Occasion, stalled_seconds: float) -> bool:
    """Whether enough workers are ready. Raises `StartupError` if they are not worth waiting for.

    `stalled_seconds` is the time since a worker was last seen loading.
    """
    placement, workers = config.placement, overview.workers
    ready = sum(worker.state in (State.READY, State.DRAINING) for worker in workers)
    refused = [worker for worker in workers if worker.state == State.REFUSED]
    if occasion != Occasion.CHANGE and not placement.is_private:
        # A cluster may be slow to give all workers, and one bad node is no reason to exit while another one loads.
        loading = any(worker.identity.pid for worker in workers if worker not in refused)
        if overview.start_failure and occasion == Occasion.CREATE and not loading:
            raise StartupError(overview.start_failure)
        return ready > 0
    if workers and ready >= min(len(workers), max(placement.min_workers, config.initial_workers)):
        return True
    if overview.start_failure:
        raise StartupError(overview.start_failure)
    if refused:
        raise StartupError(f"a worker cannot be used: {refused[0].detail}")
    # The workers that are being replaced may hold the room that the rest wait for.
    lacks_room = occasion == Occasion.CHANGE and bool(placement.cpus or placement.gpus)
    lacks_room &= stalled_seconds > ROOM_SECONDS
    if lacks_room and placement.is_private and not ready:
        raise StartupError("no GPU has room for a new worker beside the running ones: first remove or shrink a model")
    return lacks_room and ready > 0
