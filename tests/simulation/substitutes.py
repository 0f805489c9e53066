"""All that `tandem.cluster` gets from the machine, and what stands in for it. No line of its logic is replaced."""

import asyncio
import concurrent.futures
import contextlib
import gc
import logging
import os
import sys
import threading
import time
import uuid
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import ray

from tandem.cluster import tasks
from tandem.cluster.gateway import stream
from tandem.cluster.runtime import ray_internals
from tandem.cluster.worker import actor
from tests.simulation import model, processes

MAX_UNREAD = 64  # so that a short answer is enough to make a client lag


class Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module, **replaced):
        vars(self).update(vars(module) | replaced)


def nothing(*_, **__):
    return None


@contextlib.contextmanager
def installed(clock, fake_ray, random, on_log):
    """Replace each real thing under whatever name a module of `tandem.cluster` has imported it."""

    def exit_process(status):
        if status:
            clock.errors.append(sys.exception() or AssertionError(f"{clock.current.name} exited with {status}"))
        clock.current.kill()
        raise SystemExit

    def in_thread(function, *arguments):
        return asyncio.get_running_loop().run_in_executor(None, function, *arguments)

    process = {"getpid": lambda: clock.current.pid, "getppid": lambda: int(clock.current.has_raylet)}
    threads = {
        "Thread": partial(processes.Thread, clock),
        "Condition": partial(processes.Condition, clock),
        "Event": partial(processes.Event, clock),
        "Lock": contextlib.nullcontext,
    }
    pairs = [
        (time, Overlay(time, monotonic=lambda: clock.now, time=lambda: clock.now, sleep=clock.sleep)),
        (uuid, Overlay(uuid, uuid4=lambda: uuid.UUID(int=random.getrandbits(128)))),
        (os, Overlay(os, _exit=exit_process, environ={}, **process)),
        (sys, Overlay(sys, setswitchinterval=nothing)),
        (gc, Overlay(gc, disable=nothing, enable=nothing, collect=nothing, freeze=nothing)),
        (threading, Overlay(threading, **threads)),
        (concurrent.futures.ThreadPoolExecutor, lambda *_: SimpleNamespace(submit=nothing, shutdown=nothing)),
        (tasks.in_thread, in_thread),
        (ray, fake_ray),
        *((getattr(ray_internals, name), getattr(fake_ray, name)) for name in fake_ray.INTERNALS),
    ]
    by_id = {id(real): substitute for real, substitute in pairs}
    handler = logging.Handler()
    handler.emit = on_log
    with contextlib.ExitStack() as stack:
        for module in [module for name, module in sys.modules.items() if name.startswith("tandem.cluster.")]:
            if found := {name: by_id[id(value)] for name, value in vars(module).items() if id(value) in by_id}:
                stack.enter_context(mock.patch.multiple(module, **found))
        # A worker adds a handler to its process's logger, and here all processes have the same one.
        stack.enter_context(mock.patch.object(actor, "logging", Overlay(logging, getLogger=logging.Logger)))
        stack.enter_context(mock.patch.object(actor, "fingerprint", str))
        patches = stack.enter_context(pytest.MonkeyPatch.context())
        patches.setitem(sys.modules, "tandem.workers.models.pipeline.stage", model)
        stack.enter_context(mock.patch.object(stream, "MAX_UNREAD", MAX_UNREAD))
        logger = logging.getLogger("tandem")
        stack.enter_context(mock.patch.multiple(logger, handlers=[handler], propagate=False))
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO)
        yield
