"""The configuration that the router and the workers of one generation of a model receive."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Placement:
    """What each worker asks Ray for, and how many there are."""

    min_workers: int
    max_workers: int
    cpus: int
    gpus: float
    threads: int
    device: str
    memory_share: float | None  # None: the worker's part of its node's CPUs
    stages: int = 1  # of each worker; each of them gets all of the above

    @property
    def is_private(self) -> bool:
        return not self.cpus


@dataclass(frozen=True, slots=True)
class DeploymentConfig:
    version: str
    engine_config: dict[str, Any]
    can_resume: bool
    placement: Placement
    engine: str  # this and the fields below are copies of the settings with their names
    max_sequences: int
    max_queue: int
    heartbeat_timeout: float
    step_timeout: float
    outage_timeout: float
    scale_up_after: float
    scale_down_after: float
    generation: str = ""  # no other set of workers in the deployment has had it
    serial: int = 0  # of two configs of one generation, the later has the higher
    initial_workers: int = 0  # to start with, if that is more than `min_workers`

    def actor_name(self, name: str) -> str:
        """The name in Ray of one of this generation's actors."""
        return f"{self.generation}/{name}"

    @property
    def poll_seconds(self) -> float:
        """The longest that a poll waits. Its return is the heartbeat."""
        return min(2.0, self.heartbeat_timeout / 4)
