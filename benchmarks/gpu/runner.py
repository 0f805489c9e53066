"""Runs a part's checks in a child process, within a time limit.

After an illegal access or a failed assertion, a process can never use its GPU again. So a check that raises, crashes or
hangs ends its process, and the checks after it get a new one.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from benchmarks.gpu.results import Report, Result, Status
from tandem.workers.errors import StartupError

PART_SECONDS = 570
CHECK_SHARE = 0.7  # of a part's time, that one check may take


class Part(NamedTuple):
    machine: dict[str, Any]
    checks: dict[str, Callable[[], Iterable[Result]]]


class _Stopped(Exception):
    pass


def run_part(name: str, open_part: Callable[[str], Part], report: Report, seconds: float) -> None:
    """`open_part` is called in the child. Its `StartupError` ends the benchmark, since no other part could run."""
    began, done = time.monotonic(), 0
    checks = ["start"]  # until the child has named them

    def add(result: Result) -> None:
        report.add(name, result, time.monotonic() - began)

    while done < len(checks) and time.monotonic() < began + seconds:
        try:
            with closing(_messages(lambda: open_part(name), done, began + seconds, CHECK_SHARE * seconds)) as messages:
                for kind, content in messages:
                    if kind == "opened":
                        machine, checks = content
                        report.describe(machine)
                    elif kind == "result":
                        add(content)
                    elif kind == "done":
                        done += 1
                    elif kind == "refused" and not done:
                        sys.exit(f"Error: {content}")
                    else:
                        raise _Stopped(content)
                    if done == len(checks):
                        break
        except _Stopped as stopped:
            add(Result(checks[done], Status.ERROR, detail=str(stopped)))
            done += 1
    for left in checks[done:]:
        add(Result(left, Status.ERROR, detail=f"not run: its part had used up {seconds:g} s; raise --part-seconds"))


def _messages(
    open_part: Callable[[], Part], first: int, deadline: float, check_seconds: float
) -> Iterator[tuple[str, Any]]:
    """Those of a new child. When this is closed, the child ends with all that it started, and its files are removed."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="tandem-gpu-") as scratch, receiver:
        child = context.Process(target=_work, args=(open_part, first, sender, scratch))
        child.start()
        sender.close()
        try:
            began = time.monotonic()
            while receiver.poll(max(0, min(deadline, began + check_seconds) - time.monotonic())):
                try:
                    kind, content = receiver.recv()
                except EOFError:
                    child.join(check_seconds)
                    raise _Stopped(f"its process ended with status {child.exitcode}") from None
                began = began if kind == "result" else time.monotonic()
                yield kind, content
            raise _Stopped(f"stopped after {time.monotonic() - began:.0f} s; see --part-seconds")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()  # it may not have made its group yet
            child.join()


def _work(open_part: Callable[[], Part], first: int, sender: Connection, scratch: str) -> None:
    os.setsid()
    tempfile.tempdir, part = scratch, None
    try:
        part = open_part()
        sender.send(("opened", (part.machine, list(part.checks))))
        for check in list(part.checks.values())[first:]:
            for result in check():
                sender.send(("result", result))
            sender.send(("done", None))
    except Exception as error:
        if part is None and isinstance(error, StartupError):
            sender.send(("refused", str(error)))
        else:
            traceback.print_exc()
            sender.send(("raised", f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"))
