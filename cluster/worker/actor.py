"""The worker actor: one engine in a process of its own, which answers the router while the engine works."""

import gc
import logging
import pickle
import threading
from collections import deque
from itertools import count

from tandem.cluster.deployment_config import DeploymentConfig
from tandem.cluster.engine_class import load_engine_class
from tandem.cluster.messages import Commands, Identity, LogLine, OutputBatch, Report
from tandem.cluster.runtime.deployment import Deployment
from tandem.cluster.worker.engine_loop import EngineLoop
from tandem.cluster.worker.process import OUT_OF_MEMORY, ActorProcess, freeze_objects
from tandem.cluster.worker.stages import RayStages
from tandem.workers.checkpoint.fingerprint import fingerprint
from tandem.workers.errors import StartupError
from tandem.workers.protocol import Engine


class _LogBuffer(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._logs: deque[LogLine] = deque(maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        self._logs.append(LogLine(record.levelno, self.format(record)[-8000:]))

    def take(self) -> list[LogLine]:
        return [self._logs.popleft() for _ in range(len(self._logs))]


class Worker:
    """A threaded actor. `poll` and `send` do nothing for a router that a newer one has replaced, or if repeated."""

    def __init__(self, worker_id: str, config: DeploymentConfig) -> None:
        self._process = ActorProcess(config)
        self._id = worker_id
        self._config = config
        self._deployment = Deployment.of_actor(config.generation)
        self._sessions = count(1)
        self._latest = {"send": (0, 0), "poll": (0, 0)}  # the session and the number of each method's latest call
        self._lock = threading.Lock()
        self._registry_sent_in = 0  # a session, not a flag: the last router's poll may still be under way
        self._weights = ""
        self._configured = ""  # stands in for the arithmetic of an engine that does not describe its own
        self._logs = _LogBuffer()
        logging.getLogger("tandem").addHandler(self._logs)
        logging.getLogger("tandem").setLevel(logging.INFO)
        self._stages = RayStages(config) if config.placement.stages > 1 else None
        self._loop = EngineLoop(self._start_engine)
        if self._stages:
            self._stages.watch(self._loop)

    def attach(self) -> tuple[int, Identity]:
        """A new session, which ends the earlier ones with its first call."""
        return next(self._sessions), self._process.identity()

    def has_node(self) -> bool:
        return self._process.has_node()

    def send(self, session: int, number: int, commands: Commands) -> None:
        if self._is_new("send", session, number):
            self._loop.send(str(session), commands)

    def poll(self, session: int, number: int) -> Report | None:
        loop = self._loop
        if not self._is_new("poll", session, number):
            return None
        if (collected := loop.collect(str(session), self._config.poll_seconds)) is None:
            return None
        outputs, ended = collected
        origin = self._id, loop.arithmetic or self._configured
        batches = [OutputBatch(key, pickle.dumps(some), key in ended, *origin) for key, some in outputs.items()]
        registry = None
        if loop.ready and self._registry_sent_in != session:
            registry, self._registry_sent_in = dict(loop.registry), session
        fault = loop.fault or loop.hang(self._config.step_timeout, self._config.heartbeat_timeout)
        fault = fault if self.has_node() else "its node was lost"
        stages = tuple(self._stages.views) if self._stages else ()
        return Report(batches, fault, loop.stats, registry, self._logs.take(), self._weights, stages)

    def _is_new(self, method: str, session: int, number: int) -> bool:
        with self._lock:
            if (session, number) <= self._latest[method]:
                return False
            if session > max(self._latest.values())[0]:
                self._loop.begin(str(session))
            self._latest[method] = session, number
            return True

    def _start_engine(self) -> Engine:
        placement = self._config.placement
        gc.disable()
        engine = load_engine_class(self._config.engine)()
        if hasattr(engine, "agree_on_context"):
            engine.agree_on_context = self._deployment.agree_on_context
        if self._stages:
            if not hasattr(engine, "stages"):
                raise StartupError(
                    f"pipeline_parallel_size: engine {self._config.engine} cannot be split (got {placement.stages})"
                )
            engine.stages = self._stages
        try:
            engine.setup(self._process.engine_config())
        except MemoryError:
            raise StartupError(OUT_OF_MEMORY) from None
        self._weights = fingerprint(self._config.engine_config["model"])
        settings = self._config.engine_config
        precision = [settings[name] for name in ("revision", "quantize", "kv_cache_dtype")]
        self._configured = repr((self._config.engine, self._weights or settings["model"], precision, placement.device))
        freeze_objects()
        return engine
