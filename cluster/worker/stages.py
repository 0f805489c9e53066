"""The stages before a worker's own, as Ray actors. They end with the worker, and it ends with any of them."""

import gc
import math
import threading
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

import tandem
from tandem.cluster.deployment_config import DeploymentConfig
from tandem.cluster.messages import Identity, StageView
from tandem.cluster.runtime.placement_groups import place_of
from tandem.cluster.worker.engine_loop import EngineLoop, WorkerFault
from tandem.cluster.worker.process import OUT_OF_MEMORY, ActorProcess, freeze_objects
from tandem.workers.errors import StartupError

EXPLANATION_SECONDS = 1.0  # that a failed call waits for a heartbeat to tell which stage is lost


class StageActor:
    """One thread runs the `Stage`, call by call in the order of their sending. Another answers heartbeats."""

    def __init__(self, config: DeploymentConfig) -> None:
        self._process = ActorProcess(config)
        gc.disable()
        from tandem.workers.models.pipeline.stage import Stage  # here, so that the router does not import torch

        self._stage = Stage(self._process.engine_config())
        self._changed = threading.Event()
        self._changed.set()

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            result = getattr(self._stage, method)(*arguments)
        except (StartupError, MemoryError) as error:
            if method == "pass_on":  # it has loaded
                raise
            cause = error if isinstance(error, StartupError) else OUT_OF_MEMORY
            raise StartupError(f"a stage on {self._process.identity().host}: {cause}") from None
        if method == "load":
            freeze_objects()
            self._changed.set()
        return result

    @ray.method(concurrency_group="heartbeat")
    def heartbeat(self, seconds: float) -> StageView | None:
        """A long poll, so that its caller learns of this process's end at once. None if its node is lost."""
        if self._changed.wait(seconds):
            self._changed.clear()
        return StageView(self._process.identity(), self._stage.device_name) if self._process.has_node() else None


class RayStages:
    """The engine's `EarlierStages`. Made in the worker's actor, whose placement group has room for them."""

    def __init__(self, config: DeploymentConfig) -> None:
        placement, group = config.placement, ray.util.get_current_placement_group()
        self.views = [StageView(Identity(), "")] * (placement.stages - 1)
        self._config = config
        self._lost, self._reason = threading.Event(), ""
        stage_class = ray.remote(concurrency_groups={"heartbeat": 1})(StageActor)
        self._actors = [
            stage_class.options(
                num_cpus=placement.cpus,
                num_gpus=placement.gpus,
                scheduling_strategy=place_of(group, index),
                allow_out_of_order_execution=False,
                enable_task_events=False,
            ).remote(config)
            for index in range(len(self.views))
        ]

    def watch(self, loop: EngineLoop) -> None:
        """From now on, fail the loop when a stage ends or is silent."""
        for index in range(len(self._actors)):
            threading.Thread(target=self._watch, args=(index, loop), name="tandem-stage", daemon=True).start()

    def call(self, index: int, method: str, *arguments: Any) -> Any:
        return self._actors[index].call.remote(method, *arguments)

    def result(self, handle: Any) -> Any:
        try:
            return ray.get(handle)
        except RayError as error:
            cause: BaseException = error
            while isinstance(cause, RayTaskError):
                cause = cause.cause
            if not isinstance(cause, RayError):
                raise cause from None
        self._lost.wait(EXPLANATION_SECONDS)
        raise WorkerFault(self._reason or "one of its stages ended or cannot be reached")

    def _watch(self, index: int, loop: EngineLoop) -> None:
        try:
            while not (fault := self._await_heartbeat(index, loading=not loop.ready)):
                pass
        except RayError as error:
            fault = "ended or cannot be reached"
            if getattr(error, "actor_init_failed", False):
                fault = f"could not be made: {str(error).strip().splitlines()[-1][:300]}"
        host = self.views[index].identity.host
        self._reason = self._reason or f"its stage {index}{f' on {host}' if host else ''} {fault}"
        self._lost.set()
        loop.fail(self._reason)

    def _await_heartbeat(self, index: int, *, loading: bool) -> str:
        """Returns what is wrong with the stage, if anything."""
        config = self._config
        limit = max(config.heartbeat_timeout, config.step_timeout if loading else 0)
        answer = self._actors[index].heartbeat.remote(config.poll_seconds)
        # In short waits, so that a pause of this process itself is not held against the stage.
        waits = range(math.ceil(limit / config.poll_seconds))
        if not any(ray.wait([answer], timeout=config.poll_seconds)[0] for _ in waits):
            return f"has been silent for {limit:g} s"
        if (view := ray.get(answer)) is None:
            return "has lost its node"
        self.views[index] = view
        if view.identity.version != tandem.__version__:
            return f"runs Tandem {view.identity.version}, and its last stage {tandem.__version__}"
        return ""
