"""The cores and memory that this process may use. A container's limits count, which the system's totals hide."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# The KV cache's usual share of the memory that is free once the weights are loaded. A host's memory is shared with the
# system, the gateway and Ray, which kills workers when it runs short.
POOL_SHARE = {"cpu": 0.5, "cuda": 0.9}


def most_pool_share(device: str) -> float:
    """The share that the KV cache may grow to, in order to hold one full context."""
    return (1 + POOL_SHARE[device]) / 2


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return max(cores, 1)


def free_ram() -> int:
    free = psutil.virtual_memory().available
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # Cached files count as used, but the system drops them on demand.
            cached = sum(int(stat.get(f"total_{k}", stat.get(k, 0))) for k in ("active_file", "inactive_file"))
            free = min(free, int(limit[0]) - int(used[0]) + cached)
    return max(free, 0)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, in either version of cgroups."""
    for line in _words(MEMBERSHIP):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text().split()
    return []
