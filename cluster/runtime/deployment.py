"""One deployment's footprint in Ray: a namespace of detached actors, and the terms that its gateways agree on.

The terms are JSON in Ray's own store, so that any release can read them and stop the actors. Every call here blocks.
"""

import json
import logging
import socket
import time
from typing import Any

import ray
from ray.experimental import internal_kv

from tandem.workers.errors import StartupError, quote

log = logging.getLogger(__name__)

ROUTER_PREFIX = "router-"
WORKER_PREFIX = "worker-"
HEAD_NODE = "node:__internal_head__"
_SUBJECTS = ("settings", "placement", "processors")


class Deployment:
    def __init__(self, name: str) -> None:
        self.name = name
        self.namespace = f"tandem-{name}"
        self.founded_here = False
        self._agreed: dict[str, dict[str, Any]] = {}

    def connect(self, address: str) -> None:
        # Ray prints a paragraph for each process that dies. The router says the same in a line.
        ray._private.worker.print_to_stdstream = lambda data, ignore_prefix: log.debug("Ray: %s", *data["lines"][:1])
        try:
            if address != "auto":  # Ray would keep trying for minutes
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), timeout=30).close()
            ray.init(address=address, namespace=self.namespace, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # Ray raises built-in types and its own
            cause = " ".join(str(error).split())[:300]
            raise StartupError(
                f"cannot join Ray at {quote(address)} ({cause}): this machine must be a node of a running cluster"
            ) from None

    def disconnect(self) -> None:
        ray.shutdown()

    def join(self, settings: dict[str, Any]) -> None:
        """Found the deployment, or join it if it has the same settings."""
        if self._read("settings") not in (None, settings) and not ray.util.list_named_actors():
            self._forget()  # terms that have outlived their actors bind no one
        self.founded_here = self._read("settings") is None
        self.agree("settings", settings)

    def settle(self, subject: str, proposal: dict[str, Any]) -> dict[str, Any]:
        """The first proposal that any gateway made."""
        internal_kv._internal_kv_put(subject, json.dumps(proposal), overwrite=False, namespace=self.namespace)
        settled = self._read(subject)
        return proposal if settled is None else settled

    def agree(self, subject: str, ours: dict[str, Any]) -> None:
        theirs = self.settle(subject, ours)
        if theirs != ours:
            raise StartupError(
                f"deployment {self.name!r} is running with other {subject} ({differences(ours, theirs)}): "
                "match them, take it down with `tandem stop`, or choose another --name"
            )
        self._agreed[subject] = ours

    def stands(self) -> bool:
        """Whether the deployment that this process joined has been neither stopped nor replaced."""
        return all(self._read(subject) == terms for subject, terms in self._agreed.items())

    def stop(self) -> int:
        """End every actor, and say how many there were. With the terms gone, no gateway makes them anew."""
        self._forget()
        stopped: set[str] = set()
        while names := ray.util.list_named_actors():
            for name in sorted(names, key=lambda name: not name.startswith(ROUTER_PREFIX)):
                if actor := find_actor(name):
                    ray.kill(actor)
            stopped.update(names)
            time.sleep(0.2)
        return len(stopped)

    def _forget(self) -> None:
        for subject in _SUBJECTS:
            internal_kv._internal_kv_del(subject, namespace=self.namespace)

    def _read(self, subject: str) -> dict[str, Any] | None:
        stored = internal_kv._internal_kv_get(subject, namespace=self.namespace)
        return None if stored is None else dict(json.loads(stored))


def find_actor(name: str) -> Any | None:
    try:
        return ray.get_actor(name)
    except ValueError:
        return None


def differences(here: dict[str, Any], there: dict[str, Any]) -> str:
    def show(terms: dict[str, Any], key: str) -> str:
        return quote(terms[key]) if key in terms else "missing"

    keys = [key for key in sorted(here.keys() | there.keys()) if here.get(key, ...) != there.get(key, ...)]
    return "; ".join(f"{key} is {show(here, key)} here and {show(there, key)} in the deployment" for key in keys[:5])
