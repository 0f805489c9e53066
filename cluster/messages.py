"""What gateways, the router and workers say to each other.

Each hop is a session with two calls: `send` carries orders down, one batch at a time, and `poll`, a long poll,
carries results up. A call that fails may or may not have run, so it ends its session, and whatever was under way is
submitted again under a new id. Jobs and outputs travel as bytes that the router never opens.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple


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

    @property
    def is_private(self) -> bool:
        return not self.cpus

    @property
    def is_solitary(self) -> bool:
        """One worker on one machine: there, even an idle process would take its time from the engine."""
        return self.is_private and self.max_workers == 1


@dataclass(frozen=True, slots=True)
class Plan:
    """All that the router and the workers of one deployment are told."""

    version: str
    engine: str
    engine_config: dict[str, Any]
    can_resume: bool
    placement: Placement
    max_sequences: int
    max_queue: int
    heartbeat_timeout: float
    step_timeout: float
    outage_timeout: float
    scale_up_after: float
    scale_down_after: float

    @property
    def poll_seconds(self) -> float:
        """The longest that a poll waits. Its return is the heartbeat."""
        return min(2.0, self.heartbeat_timeout / 4)


class Ticket(NamedTuple):
    """One attempt at a job."""

    id: str
    job: bytes
    choices: int = 1
    prompt_tokens: int = 0
    prefixes: tuple[int, ...] = ()
    resumed: bool = False  # admitted once already, so never refused, and first in line
    alone: bool = False  # suspected of killing workers


Orders = dict[str, Ticket | None]  # by ticket id; None cancels


class Parcel(NamedTuple):
    """The next outputs of one ticket."""

    id: str
    outputs: bytes
    last: bool
    worker_id: str


class Cause(StrEnum):
    """Why a ticket comes back unfinished."""

    WORKER_LOST = "worker_lost"
    ROUTER_LOST = "router_lost"
    HANDOVER = "handover"
    OUTAGE = "outage"  # no worker is coming: the request ends


class Returned(NamedTuple):
    id: str
    cause: Cause
    detail: str = ""


class Note(NamedTuple):
    """A line for the gateways' logs, which are the ones that an operator reads."""

    level: int
    text: str


class Vitals(NamedTuple):
    device: str = ""
    device_memory_bytes: int = 0
    used_blocks: int = 0
    total_blocks: int = 0
    fork_failures: int = 0
    preemptions: int = 0


class Identity(NamedTuple):
    version: str = ""
    host: str = ""
    pid: int = 0
    node_id: str = ""
    node_ip: str = ""


class Report(NamedTuple):
    """A worker's answer to a poll."""

    parcels: list[Parcel]
    ready: bool
    fault: str  # if not empty, why this worker is of no more use
    vitals: Vitals
    registry: dict[str, str] | None  # once per session, with the first report that is ready
    notes: list[Note]


class Mail(NamedTuple):
    """The router's answer to a poll."""

    items: list[Parcel | Returned]
    serving: bool
    notes: list[Note]


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    REFUSED = "refused"


@dataclass(frozen=True, slots=True)
class WorkerView:
    id: str
    identity: Identity
    state: State
    detail: str
    requests: int
    vitals: Vitals


@dataclass(frozen=True, slots=True)
class Overview:
    """The deployment as its router sees it."""

    router_pid: int = 0
    queued: int = 0
    workers: list[WorkerView] = field(default_factory=list)
    workers_lost: int = 0  # since this router started
    start_failure: str = ""  # why the last worker to try did not start
