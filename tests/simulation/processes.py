"""Processes that share one real thread and a virtual clock.

Each process is an event loop of its own, so that one can be frozen or killed while the others go on. Its threads are
greenlets, which switch only where they block. Callbacks take no time, and the clock jumps to the next one that is due.
"""

import asyncio
import contextlib
import contextvars
import heapq
import itertools
import math
from collections import deque

from greenlet import getcurrent, greenlet


class Callback:
    __slots__ = ("arguments", "context", "function", "process")

    def __init__(self, process, function, arguments, context):
        self.process, self.function, self.arguments = process, function, arguments
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.function = self.arguments = None


class Clock:
    def __init__(self):
        self.now = 1000.0
        self.current = None  # the process that is running
        self.processes = []  # those that are alive
        self.errors = []  # exceptions that no code of a live process handled
        self.ready = deque()
        self.scheduler = getcurrent()
        self._timers = []
        self._order = itertools.count()
        self._pids = itertools.count(100)

    def next_pid(self):
        return next(self._pids)

    def schedule(self, when, callback):
        heapq.heappush(self._timers, (when, next(self._order), callback))

    def run(self, task):
        """Run all processes until the task has ended, and then kill them."""
        try:
            while not (task.done() or self.errors):
                self._turn()
            if self.errors:
                raise self.errors[0]
            return task.result()
        finally:
            self._timers.clear()
            for process in list(self.processes):
                process.kill()
            while self.ready:
                self._turn()
            asyncio._set_running_loop(None)

    def _turn(self):
        if self.ready:
            callback = self.ready.popleft()
        else:
            when, _, callback = heapq.heappop(self._timers)
            self.now = max(self.now, when)
        process = callback.process
        if callback.function is None or process.ended:
            return
        if process.frozen:
            process.held.append(callback)
            return
        if process is not self.current:
            self.current = process
            asyncio._set_running_loop(process)
        try:
            callback.context.run(callback.function, *callback.arguments)
        except SystemExit:
            process.kill()

    def sleep(self, seconds):
        self.current.block([], seconds)


class Process(asyncio.AbstractEventLoop):
    def __init__(self, clock, name):
        self.clock, self.name, self.pid = clock, name, clock.next_pid()
        self.alive, self.ended, self.frozen = True, False, False
        self.held = []  # callbacks that came due while it was frozen
        self.threads = {}
        self.on_death = []
        clock.processes.append(self)

    def freeze(self):
        self.frozen = self.alive

    def thaw(self):
        self.frozen = False
        self.clock.ready.extend(self.held)
        self.held = []

    def kill(self):
        if self.alive:
            self.alive = self.frozen = False
            self.clock.processes.remove(self)
            self.clock.ready.appendleft(Callback(self, self._unwind, (), None))
            for notify in self.on_death:
                notify()

    def _unwind(self):
        """Run its `finally` blocks now, not when the garbage collector would. Nothing that they send leaves it."""
        self.ended = True
        for task in asyncio.all_tasks(self):
            with contextlib.suppress(Exception):
                task.get_coro().close()
        for thread in list(self.threads):
            thread.throw()
        self.held = []

    def start_thread(self, function, *arguments):
        def run():
            try:
                function(*arguments)
            finally:
                del self.threads[thread]

        thread = greenlet(run, self.clock.scheduler)
        self.threads[thread] = None
        self.call_soon(thread.switch)

    def block(self, waiters, seconds=math.inf):
        """Suspend the calling thread until the time is up, or the function that it adds to `waiters` is called."""
        thread = getcurrent()
        assert thread is not self.clock.scheduler, f"{self.name} blocks its event loop"
        wakings = [self.call_later(seconds, thread.switch)] if seconds < math.inf else []

        def wake():
            wakings.append(self.call_soon(thread.switch))

        waiters.append(wake)
        self.clock.scheduler.switch()
        for waking in wakings:
            waking.cancel()
        if wake in waiters:
            waiters.remove(wake)

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()

        def run():
            try:
                settle, outcome = future.set_result, function(*arguments)
            except Exception as error:
                settle, outcome = future.set_exception, error
            if not future.done():
                settle(outcome)
                future.exception()  # the result need not be awaited

        self.start_thread(run)
        return future

    def time(self):
        return self.clock.now

    def call_soon(self, callback, *arguments, context=None):
        self.clock.ready.append(scheduled := Callback(self, callback, arguments, context))
        return scheduled

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *arguments, context=None):
        # A real clock moves on by itself, so code may wait for a remainder that is too small to add to this one.
        return self.call_at(self.clock.now + max(delay, 1e-6), callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        self.clock.schedule(when, scheduled := Callback(self, callback, arguments, context))
        return scheduled

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        return asyncio.Task(coroutine, loop=self, **options)

    def call_exception_handler(self, context):
        if self.alive:
            self.clock.errors.append(context.get("exception") or AssertionError(f"{self.name}: {context}"))

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False


class Thread:
    """`threading.Thread`."""

    ident = None

    def __init__(self, clock, target, args=(), **_):
        self.start = lambda: clock.current.start_thread(target, *args)


class Event:
    """`threading.Event`."""

    def __init__(self, clock):
        self._changed, self._is_set = Condition(clock), False

    def set(self):
        self._is_set = True
        self._changed.notify_all()

    def clear(self):
        self._is_set = False

    def is_set(self):
        return self._is_set

    def wait(self, timeout=None):
        return self._changed.wait_for(self.is_set, timeout)


class Condition(contextlib.nullcontext):
    """`threading.Condition`. It needs no lock, since no thread is ever preempted."""

    def __init__(self, clock, lock=None):
        super().__init__()
        self._clock, self._waiters = clock, []

    def wait_for(self, predicate, timeout=None):
        deadline = math.inf if timeout is None else self._clock.now + timeout
        while not predicate() and self._clock.now < deadline:
            self._clock.current.block(self._waiters, deadline - self._clock.now)
        return predicate()

    def notify(self):
        if self._waiters:
            self._waiters.pop(0)()

    def notify_all(self):
        while self._waiters:
            self.notify()
