"""Additions to asyncio: a race, a daemon thread as a future, a heartbeat timer, and a thread that rests."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


async def race(*work: Awaitable[Any]) -> Any:
    """The result or the error of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            _ignore_unread_error(task).cancel()


def _ignore_unread_error(future: "asyncio.Future[T]") -> "asyncio.Future[T]":
    future.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
    return future


def in_thread(function: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    """For calls that may block for ever, as Ray's do when its head is gone. The result need not be awaited."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return _ignore_unread_error(asyncio.wrap_future(future))


async def wait_for(event: asyncio.Event, seconds: float) -> None:
    """Return when the event is set or the time is up."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class HeartbeatTimer:
    """Seconds since a peer's last heartbeat. Time for which this process itself was suspended does not count."""

    LONGEST_TICK = 1.5

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def elapsed(self) -> float:
        """Call at least once a second."""
        now = time.monotonic()
        self._seconds += min(now - self._read_at, self.LONGEST_TICK)
        self._read_at = now
        return self._seconds

    async def exceeds(self, limit: Callable[[], float]) -> None:
        while (left := limit() - self.elapsed()) > 0:
            await asyncio.sleep(min(left, 1.0))


class PacedThread(ThreadPoolExecutor):
    """One thread for long calls that hold the GIL. It rests after each, so that the event loop can catch up."""

    MOST_REST_SECONDS = 0.1

    def __init__(self, name: str) -> None:
        super().__init__(1, name)
        self._rested_at = 0.0

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        def paced() -> Any:
            time.sleep(max(0.0, self._rested_at - time.monotonic()))
            began = time.monotonic()
            try:
                return work(*arguments, **options)
            finally:
                now = time.monotonic()
                self._rested_at = now + min(now - began, self.MOST_REST_SECONDS)

        return super().submit(paced)
