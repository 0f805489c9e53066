"""The guard's own process: it forks a child for each socket that it is sent, and that child does one task."""

import contextlib
import json
import os
import pickle
import resource
import select
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any, NoReturn

from llguidance import LLTokenizer

from tandem.workers.errors import quote
from tandem.workers.processors.grammar import guard, matchers, schema, translation
from tandem.workers.processors.grammar.syntax.gbnf_parser import TokenTable

LOW_PRIORITY_SECONDS = 0.1  # of CPU time, after which a task gives way to the processes that serve
RECURSION_LIMIT = 3000  # enough for the deepest GBNF that is allowed


@dataclass
class _Tokens:
    """A tokenizer for llguidance, which encodes no text while its own jump-forward is off."""

    tokens: list[bytes]
    eos_token_id: int
    is_tokenizer_wrapper = True
    bos_token_id = None
    special_token_ids = ()

    def __call__(self, text: str) -> list[int]:
        return []


class Tasks:
    def __init__(self, tokens: list[bytes], slices: list[str], table: TokenTable) -> None:
        self._tokenizer = LLTokenizer(_Tokens(tokens, len(tokens) - 1), slices=slices)  # type: ignore[arg-type]
        self._table = table

    def translate(self, function: str, source: Any) -> str:
        grammar: str = getattr(translation, function)(source, self._table)
        matchers.check(self._tokenizer, grammar)
        return grammar

    def relax(self, schemas: list[dict[str, Any]], shapes_only: bool) -> list[tuple[dict[str, Any], list[str]]]:
        return [schema.relax(each, shape_only=shapes_only) for each in schemas]


def serve(control: socket.socket, tasks: Tasks) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that children leave no zombies
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if not os.fork():
                try:
                    control.close()
                    _supervise(connection, tasks)
                finally:
                    os._exit(0)


def _supervise(connection: socket.socket, tasks: Tasks) -> None:
    """Run the task in a thread, until it has replied, its time is up, or the other side has closed the socket."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a crash would print the client's text
    for limit, value in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_AS, guard.MEMORY_BYTES),
        (resource.RLIMIT_CPU, guard.CPU_SECONDS + 1),  # in case the task never releases the GIL
    ):
        with contextlib.suppress(ValueError):  # a lower limit is in force, or the system does not support this one
            resource.setrlimit(limit, (value, value))
    connection.sendall(guard.STARTED)
    task = json.loads(connection.makefile("rb").readline())
    replying = threading.Lock()

    def reply(*message: Any) -> NoReturn:
        with replying:
            connection.sendall(json.dumps(message).encode() + b"\n")
            connection.shutdown(socket.SHUT_WR)
            os._exit(0)

    threading.stack_size(guard.STACK_BYTES)
    (thread := threading.Thread(target=lambda: reply(*_outcome(tasks, *task)))).start()
    while thread.is_alive() and not select.select([connection], [], [], guard.POLL_SECONDS)[0]:
        if time.process_time() > guard.CPU_SECONDS:
            reply("time")
        if time.process_time() > LOW_PRIORITY_SECONDS:
            with contextlib.suppress(OSError):  # Linux keeps a priority for each thread
                os.setpriority(os.PRIO_PROCESS, thread.native_id or 0 if sys.platform == "linux" else 0, 10)


def _outcome(tasks: Tasks, name: str, *arguments: Any) -> tuple[Any, ...]:
    try:
        return "result", getattr(tasks, name)(*arguments)
    except ValueError as error:
        return "refusal", str(error)
    except (MemoryError, RecursionError):
        return ("memory",)
    except BaseException as error:  # a Rust panic in llguidance is not an Exception
        return "refusal", f"cannot be compiled: {quote(str(error))}"


if __name__ == "__main__":
    sys.setrecursionlimit(RECURSION_LIMIT)
    with contextlib.suppress(EOFError, pickle.UnpicklingError, ConnectionError):  # the server has gone
        serve(socket.socket(fileno=int(sys.argv[1])), Tasks(*pickle.load(sys.stdin.buffer)))
