"""The worker actor: one engine in a process of its own, which answers the router while the engine works."""

import gc
import logging
import os
import pickle
import socket
import sys
import threading
from collections import deque
from itertools import count

import ray

import tandem
from tandem.cluster.deployment_config import DeploymentConfig
from tandem.cluster.engine_class import load_engine_class
from tandem.cluster.messages import Commands, Identity, LogLine, OutputBatch, Report
from tandem.cluster.runtime.deployment import Deployment
from tandem.cluster.runtime.private_ray import restore_home
from tandem.cluster.worker.engine_loop import EngineLoop
from tandem.workers.checkpoint.fingerprint import fingerprint
from tandem.workers.config import EngineConfig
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
        restore_home()
        os.environ["OMP_NUM_THREADS"] = str(config.placement.threads)
        # Outputs leave through several threads of Ray's, and each must first take the GIL from the engine's thread.
        sys.setswitchinterval(0.0005)
        self._id = worker_id
        self._config = config
        self._node_id = ray.get_runtime_context().get_node_id()
        self._deployment = Deployment.of_actor(config.generation)
        self._raylet_pid = os.getppid()
        self._sessions = count(1)
        self._latest = {"send": (0, 0), "poll": (0, 0)}  # the session and the number of each method's latest call
        self._lock = threading.Lock()
        self._registry_sent_in = 0  # a session, not a flag: the last router's poll may still be under way
        self._weights = ""
        self._configured = ""  # stands in for the arithmetic of an engine that does not describe its own
        self._logs = _LogBuffer()
        logging.getLogger("tandem").addHandler(self._logs)
        logging.getLogger("tandem").setLevel(logging.INFO)
        self._loop = EngineLoop(self._start_engine)

    def attach(self) -> tuple[int, Identity]:
        """A new session, which ends the earlier ones with its first call."""
        node_ip = ray.util.get_node_ip_address()
        identity = Identity(tandem.__version__, socket.gethostname(), os.getpid(), self._node_id, node_ip)
        return next(self._sessions), identity

    def has_node(self) -> bool:
        """A worker outlives its node's raylet by a moment, in which it still answers."""
        return os.getppid() == self._raylet_pid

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
        return Report(batches, fault, loop.stats, registry, self._logs.take(), self._weights)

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
        chosen = {"device": placement.device, "threads": placement.threads, "memory_share": self._memory_share()}
        gc.disable()  # what is imported and loaded is never garbage, and walking it takes a second
        engine = load_engine_class(self._config.engine)()
        if hasattr(engine, "agree_on_context"):
            engine.agree_on_context = self._deployment.agree_on_context
        try:
            engine.setup(EngineConfig.model_validate(self._config.engine_config | chosen))
        except MemoryError:
            message = "a worker ran out of memory while it loaded: use a smaller model or fewer workers"
            raise StartupError(message) from None
        self._weights = fingerprint(self._config.engine_config["model"])
        settings = self._config.engine_config
        precision = [settings[name] for name in ("revision", "quantize", "kv_cache_dtype")]
        self._configured = repr((self._config.engine, self._weights or settings["model"], precision, placement.device))
        gc.collect()
        gc.freeze()
        gc.enable()
        return engine

    def _memory_share(self) -> float:
        placement = self._config.placement
        if placement.memory_share is not None:
            return placement.memory_share
        [node] = (node for node in ray.nodes() if node["NodeID"] == self._node_id)
        return float(placement.cpus / node["Resources"]["CPU"])
