"""The worker actor: one engine in a process of its own, which answers the router while the engine works."""

import logging
import os
import pickle
import socket
import sys
from collections import deque

import ray

import tandem
from tandem.cluster.engine_class import load_engine_class
from tandem.cluster.messages import Identity, Note, Orders, Parcel, Plan, Report
from tandem.cluster.runtime.private_ray import restore_home
from tandem.cluster.worker.engine_loop import EngineLoop
from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError
from tandem.workers.protocol import Engine


class _Notes(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._notes: deque[Note] = deque(maxlen=100)

    def emit(self, record: logging.LogRecord) -> None:
        self._notes.append(Note(record.levelno, self.format(record)[-8000:]))

    def take(self) -> list[Note]:
        return [self._notes.popleft() for _ in range(len(self._notes))]


class Worker:
    """A threaded actor. `poll` and `send` do nothing for a router that a newer one has replaced."""

    def __init__(self, worker_id: str, plan: Plan) -> None:
        restore_home()
        os.environ["OMP_NUM_THREADS"] = str(plan.placement.threads)
        # Outputs leave through several threads of Ray's, and each must first take the lock from the engine's.
        sys.setswitchinterval(0.0005)
        self._id = worker_id
        self._plan = plan
        self._node_id = ray.get_runtime_context().get_node_id()
        self._registry_sent_in = ""  # a session, not a flag: the last router's poll may still be under way
        self._notes = _Notes()
        logging.getLogger("tandem").addHandler(self._notes)
        logging.getLogger("tandem").setLevel(logging.INFO)
        self._loop = EngineLoop(self._start_engine)

    def attach(self, session: str) -> Identity:
        self._loop.begin(session)
        node_ip = ray.util.get_node_ip_address()
        return Identity(tandem.__version__, socket.gethostname(), os.getpid(), self._node_id, node_ip)

    def send(self, session: str, orders: Orders) -> None:
        self._loop.order(session, orders)

    def poll(self, session: str) -> Report | None:
        loop = self._loop
        if (collected := loop.collect(session, self._plan.poll_seconds)) is None:
            return None
        outputs, ended = collected
        parcels = [Parcel(job_id, pickle.dumps(some), job_id in ended, self._id) for job_id, some in outputs.items()]
        ready, registry = loop.ready, None
        if ready and self._registry_sent_in != session:
            registry, self._registry_sent_in = dict(loop.registry), session
        fault = loop.fault or loop.hang(self._plan.step_timeout, self._plan.heartbeat_timeout)
        return Report(parcels, ready, fault, loop.vitals, registry, self._notes.take())

    def _start_engine(self) -> Engine:
        placement = self._plan.placement
        chosen = {"device": placement.device, "threads": placement.threads, "memory_share": self._memory_share()}
        engine = load_engine_class(self._plan.engine)()
        try:
            engine.setup(EngineConfig.model_validate(self._plan.engine_config | chosen))
        except MemoryError:
            raise StartupError(
                "a worker ran out of memory while it loaded: use a smaller model or fewer workers"
            ) from None
        return engine

    def _memory_share(self) -> float:
        placement = self._plan.placement
        if placement.memory_share is not None:
            return placement.memory_share
        [node] = (node for node in ray.nodes() if node["NodeID"] == self._node_id)
        return float(placement.cpus / node["Resources"]["CPU"])
