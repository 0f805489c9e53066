"""Instruments for the device: its bandwidth, its activity, the host's waits for it, and its kernels' registers."""

import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile
from triton.runtime import JITFunction

from benchmarks.gpu.results import Result, at_most, skipped
from tandem.workers.transfer import Moment

SYNC_WARNING = "synchronizing CUDA operation"


class Activity(NamedTuple):
    busy_seconds: float
    pageable_copies: int


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def median_seconds(work: Callable[[], object], count: int, device: torch.device) -> float:
    """Of `work` and all that it queues, after one call that is not timed."""
    times = []
    for _ in range(count + (device.type == "cuda")):
        synchronize(device)
        start = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[-count:])


def device_seconds(work: Callable[[], object], count: int, device: torch.device) -> float:
    """For work that is too short to hide its own launch: the time in which the device runs it."""
    if device.type == "cuda":
        work()
    return activity(lambda: [work() for _ in range(count)], device).busy_seconds / count


def bandwidth(device: torch.device, size: int) -> float:
    """The bytes a second of a copy, read and written, or of a sum if that is faster."""
    source = torch.rand(size // 4, device=device)
    copy = torch.empty_like(source)
    copying, adding = (device_seconds(work, 20, device) for work in (lambda: copy.copy_(source), source.sum))
    return max(2 * size / copying, size / adding)


def activity(work: Callable[[], object], device: torch.device) -> Activity:
    """From torch's profiler. On a CPU its operations stand in for kernels."""
    kind = device.type.upper()
    synchronize(device)
    with profile(activities=[getattr(ProfilerActivity, kind)], acc_events=True) as profiler:
        work()
        synchronize(device)
    events = [event for event in profiler.events() if event.device_type == getattr(DeviceType, kind)]
    if not events:
        raise RuntimeError("torch's profiler saw no kernel: it needs CUPTI, and no other profiler may be attached")
    microseconds = covered((event.time_range.start, event.time_range.end) for event in events)
    return Activity(microseconds / 1e6, sum("Pageable" in event.name for event in events))


def covered(intervals: Iterable[tuple[float, float]]) -> float:
    """The length of their union."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(intervals):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def count_waits(work: Callable[[], object], device: torch.device) -> int:
    """The times that the host waits for an event that has not come yet, or that torch waits within an operation."""
    wait, waits = Moment.wait, 0

    def counting(moment: Moment) -> None:
        nonlocal waits
        waits += not moment.has_come()
        wait(moment)

    with mock.patch.object(Moment, "wait", counting), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with _warning_of_syncs(device):
            work()
    return waits + sum(SYNC_WARNING in str(warning.message) for warning in caught)


@contextmanager
def _warning_of_syncs(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("warn")
    yield
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("default")


def spills(name: str, device: torch.device) -> Result:
    """Of Tandem's kernels that this process has run."""
    name = f"kernels that spill registers, {name}"
    if device.type != "cuda":
        return skipped(name, "the interpreter compiles nothing")
    kernels = list(_loaded_kernels())
    spilling = [f"{kernel.name} ({4 * kernel.n_spills} bytes)" for kernel in kernels if kernel.n_spills]
    detail = f"of {len(kernels)}, with at most {max(kernel.n_regs for kernel in kernels)} registers"
    return at_most(name, len(spilling), 0, "", ": ".join(filter(None, [detail, ", ".join(sorted(set(spilling)))])))


def _loaded_kernels() -> Iterator[Any]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("tandem.")]
    functions = {id(each): each for module in modules for each in vars(module).values() if type(each) is JITFunction}
    for function in functions.values():
        for compiled, *_ in function.device_caches.values():
            yield from (kernel for kernel in compiled.values() if hasattr(kernel, "n_spills"))
