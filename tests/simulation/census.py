"""What a process holds, counted without a list of where to look: a leak in a field that is added later shows too."""

import asyncio
from collections import Counter, deque

from pydantic import BaseModel

from tandem.cluster.deployment_config import DeploymentConfig
from tandem.cluster.fleet.peers import Peers
from tandem.cluster.gateway.metrics import Metrics
from tandem.cluster.router.affinity import PrefixIndex
from tandem.cluster.router.standby import RouterElection

# Settings, and what has a limit of its own: counters, a cache, and what the last look at Ray has shown.
BOUNDED = (BaseModel, DeploymentConfig, Metrics, PrefixIndex, Peers, RouterElection)
LOADS = ("choices", "tokens", "_prefill_tokens", "arriving", "_parsing")  # numbers that are 0 when idle


def census(process, root):
    """Its tasks, its threads, and the items in each field of each of Tandem's objects that `root` leads to."""
    counts = Counter(task.get_coro().__qualname__ for task in asyncio.all_tasks(process))
    counts["threads"] = len(process.threads)
    seen, waiting = set(), [root]
    while waiting:
        if id(one := waiting.pop()) in seen:
            continue
        seen.add(id(one))
        for name, value in _fields(one):
            if isinstance(value, dict | list | set | deque):
                counts[f"{type(one).__name__}.{name}"] += len(value)
                waiting += value.values() if isinstance(value, dict) else value
            elif name in LOADS:
                counts[f"{type(one).__name__}.{name}"] += value
            else:
                waiting.append(value)
    return +counts


def _fields(one):
    if not type(one).__module__.startswith("tandem.cluster.") or isinstance(one, BOUNDED):
        return []
    return [(name, getattr(one, name)) for name in getattr(one, "__slots__", None) or getattr(one, "__dict__", ())]
