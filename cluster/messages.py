"""The messages between gateways, the router and workers.

Each hop is a session with two calls: `send` carries commands toward the worker, one call at a time, and `poll`, a long
poll, carries results back. A call that fails may or may not have run, so it ends its session, and whatever was under
way is submitted again under a new id. Jobs and outputs travel as bytes that the router never deserializes.

A call may arrive late, or twice. So the callee names each session in `attach`, which disturbs no other, and the caller
numbers a session's sends and its polls from 1. A call whose number has been seen does nothing.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple


class Attempt(NamedTuple):
    """One submission of a job. Each failover makes a new one, with a new id."""

    id: str
    job: bytes
    choices: int = 1
    prompt_tokens: int = 0
    prefixes: tuple[int, ...] = ()
    resumed: bool = False  # admitted once already, so never refused, and first in the queue
    isolated: bool = False  # it may be what crashes workers, so it gets a worker to itself
    output_tokens: int = 0  # that its unfinished choices have already
    replaces: str = ""  # if a client has resumed its stream, the attempt that another gateway made for it


Commands = dict[str, Attempt | None]  # by attempt id; None cancels


class OutputBatch(NamedTuple):
    """The next outputs of one attempt."""

    id: str
    outputs: bytes
    last: bool
    worker_id: str
    arithmetic: str = ""  # that worker's part of `system_fingerprint`
    queue_seconds: float | None = None  # that the attempt waited at the router, which sets it in the first batch


class Cause(StrEnum):
    """Why an attempt comes back unfinished."""

    WORKER_LOST = "worker_lost"
    ROUTER_LOST = "router_lost"
    HANDOVER = "handover"
    OUTAGE = "outage"  # no worker is expected soon, so the request fails


class Returned(NamedTuple):
    id: str
    cause: Cause
    detail: str = ""


class LogLine(NamedTuple):
    """A line for the gateways' logs, which are the ones that an operator reads."""

    level: int
    text: str


class WorkerStats(NamedTuple):
    device: str = ""
    device_memory_bytes: int = 0
    used_blocks: int = 0
    total_blocks: int = 0
    fork_failures: int = 0
    preemptions: int = 0
    self_draft: bool = False
    max_sequences: int = 0


class Identity(NamedTuple):
    version: str = ""
    host: str = ""
    pid: int = 0
    node_id: str = ""
    node_ip: str = ""


class StageView(NamedTuple):
    """One of the stages before a worker's own."""

    identity: Identity
    device: str  # empty until it has loaded


class Report(NamedTuple):
    """A worker's answer to a poll."""

    batches: list[OutputBatch]
    fault: str  # if not empty, why this worker must be replaced
    stats: WorkerStats
    registry: dict[str, str] | None  # sent once per session, as soon as the engine has loaded
    logs: list[LogLine]
    weights: str = ""  # `fingerprint` of the model
    stages: tuple[StageView, ...] = ()


class PollResult(NamedTuple):
    """The router's answer to a poll."""

    items: list[OutputBatch | Returned]
    serving: bool
    logs: list[LogLine]
    weights: str = ""  # `fingerprint` of the workers' model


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
    stats: WorkerStats
    stages: tuple[StageView, ...] = ()


@dataclass(frozen=True, slots=True)
class Overview:
    """The deployment as its router sees it."""

    router_pid: int = 0
    queued: int = 0
    workers: list[WorkerView] = field(default_factory=list)
    workers_lost: int = 0  # since this router started
    start_failure: str = ""  # why the last worker to try did not start
