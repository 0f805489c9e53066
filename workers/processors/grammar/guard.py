"""Does the work on a client's constraint in a child process, which can be limited and stopped.

llguidance cannot be interrupted, and has no limit that covers everything: `multipleOf: 99999989` keeps it busy
for minutes, and a chain of 15,000 rules overflows its stack. Each task gets a fresh fork of a small process that holds
the model's tokens and nothing else, so it starts in a few milliseconds. `guard_process.py` is that side.
"""

import json
import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

CPU_SECONDS = 3
MEMORY_BYTES = 2 * 2**30
STACK_BYTES = 2**20  # well under that of the threads which compile it in a worker
MAX_CHILDREN = 4
POLL_SECONDS = 0.02
STARTED = b"+"  # a child's first byte; its one line of JSON follows

# Set by whoever prepares a request. Once the event is set, work under the guard stops with `CancelledError`.
client_left: ContextVar[threading.Event | None] = ContextVar("client_left", default=None)

_children = threading.Semaphore(MAX_CHILDREN)
_processes: set[subprocess.Popen[bytes]] = set()  # of all guards


class OverLimit(ValueError):
    """The work took more time, memory or stack than the guard allows."""


class Guard:
    """Safe to share between threads. Its process ends when it is collected, or when this process ends."""

    def __init__(self, setup: Callable[[], object]) -> None:
        self._setup = setup  # gives the arguments of `guard_process.Tasks`
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start(self) -> socket.socket:
        """The socket of the process that forks the children, which is started if it is not running."""
        with self._lock:
            if self._server is None or self._server[0].poll() is not None:
                self._server = _spawn(self._setup())
                weakref.finalize(self, _stop, *self._server)
            return self._server[1]

    def stop(self) -> None:
        with self._lock:
            if self._server:
                _stop(*self._server)
                self._server = None

    def run(self, task: str, *arguments: Any) -> Any:
        """The result of that method of `guard_process.Tasks`. Raises its `ValueError`, `OverLimit` or `OSError`."""
        with holding(_children):
            ours, theirs = socket.socketpair()
            with ours:  # the child exits when this closes
                with theirs:
                    socket.send_fds(self.start(), [b"."], [theirs.fileno()])
                if _receive(ours) != STARTED:
                    raise OSError("the process that compiles constraints did not start")
                ours.sendall(json.dumps([task, *arguments]).encode() + b"\n")
                line = b"".join(iter(lambda: _receive(ours), b""))
        match json.loads(line) if line.endswith(b"\n") else None:
            case ["result", result]:
                return result
            case ["refusal", message]:
                raise ValueError(message)
            case ["time"]:
                raise OverLimit(f"must compile within {CPU_SECONDS} s of CPU time: make it smaller or simpler")
        raise OverLimit(
            f"must compile within {MEMORY_BYTES >> 30} GiB of memory and {STACK_BYTES >> 20} MiB of stack: "
            "make it smaller, or shorten its chains of references"
        )


@contextmanager
def holding(lock: "threading.Lock | threading.Semaphore") -> Iterator[None]:
    """As `with lock`, but the wait ends if the client leaves."""
    _check_client()
    while not lock.acquire(timeout=POLL_SECONDS):
        _check_client()
    try:
        yield
    finally:
        lock.release()


def _check_client() -> None:
    if (left := client_left.get()) and left.is_set():
        raise CancelledError


def _receive(connection: socket.socket) -> bytes:
    readable = select.poll()
    readable.register(connection, select.POLLIN)
    while not readable.poll(POLL_SECONDS * 1000):
        _check_client()
    return connection.recv(2**20)


def _spawn(setup: object) -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.guard_process", str(theirs.fileno())],
            stdin=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # a Ctrl-C is for the server, which still compiles while it drains
        )
    _processes.add(process)
    assert process.stdin
    with process.stdin:
        pickle.dump(setup, process.stdin)
    return process, ours


def _stop(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    connection.close()
    _end(process)


def _end(process: subprocess.Popen[bytes]) -> None:
    _processes.discard(process)
    process.kill()
    process.wait()


def stop_all() -> None:
    """For a process that exits without running its finalizers, and must leave nothing behind."""
    for process in _processes.copy():
        _end(process)
