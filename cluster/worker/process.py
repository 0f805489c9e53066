"""What the process of a worker, or of one of its stages, is and has of its node."""

import gc
import os
import socket
import sys

import ray

import tandem
from tandem.cluster.deployment_config import DeploymentConfig
from tandem.cluster.messages import Identity
from tandem.cluster.runtime.private_ray import restore_home
from tandem.workers.config import EngineConfig

OUT_OF_MEMORY = "a worker ran out of memory while it loaded: use a smaller model or fewer workers"


class ActorProcess:
    """Made first of all, in the actor's constructor."""

    def __init__(self, config: DeploymentConfig) -> None:
        restore_home()
        os.environ["OMP_NUM_THREADS"] = str(config.placement.threads)
        # Outputs leave through several threads of Ray's, and each must first take the GIL from the engine's thread.
        sys.setswitchinterval(0.0005)
        self._config = config
        self._node_id = ray.get_runtime_context().get_node_id()
        self._raylet_pid = os.getppid()

    def identity(self) -> Identity:
        node_ip = ray.util.get_node_ip_address()
        return Identity(tandem.__version__, socket.gethostname(), os.getpid(), self._node_id, node_ip)

    def has_node(self) -> bool:
        """An actor outlives its node's raylet by a moment, in which it still answers."""
        return os.getppid() == self._raylet_pid

    def engine_config(self) -> EngineConfig:
        placement = self._config.placement
        chosen = {"device": placement.device, "threads": placement.threads, "memory_share": self._memory_share()}
        return EngineConfig.model_validate(self._config.engine_config | chosen)

    def _memory_share(self) -> float:
        placement = self._config.placement
        if placement.memory_share is not None:
            return placement.memory_share
        [node] = (node for node in ray.nodes() if node["NodeID"] == self._node_id)
        return float(placement.cpus / node["Resources"]["CPU"])


def freeze_objects() -> None:
    """What is imported and loaded is never garbage, and walking it takes a second."""
    gc.collect()
    gc.freeze()
    gc.enable()
