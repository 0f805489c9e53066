"""One deployment in Ray: a namespace of detached actors, and records of what all its gateways must agree on.

The records are JSON in Ray's key-value store, so that any release can read them and stop the actors. Every call blocks.
"""

import contextlib
import json
import logging
import socket
import time
from typing import Any

import ray

from tandem.cluster.runtime.ray_internals import kv_delete, kv_get, kv_put, redirect_messages
from tandem.workers.errors import StartupError, quote

log = logging.getLogger(__name__)

ROUTER_PREFIX = "router-"
WORKER_PREFIX = "worker-"
_NAMESPACE_PREFIX = "tandem-"
_RECORDS = ("settings", "placement", "processors", "context", "revision", "weights")


class Deployment:
    def __init__(self, name: str, generation: str = "") -> None:
        self.name, self.generation = name, generation
        self.namespace = _NAMESPACE_PREFIX + name
        self.created_here = False
        self._agreed: dict[str, dict[str, Any]] = {}

    def connect(self, address: str) -> None:
        redirect_messages(log)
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
        """Create the deployment, or join it if it has the same settings."""
        if self._read("settings") not in (None, settings) and not ray.util.list_named_actors():
            self._delete_records()  # with no actors left, the records are stale
        self.created_here = self._read("settings") is None
        self.require_same("settings", settings)

    def setdefault(self, kind: str, value: dict[str, Any]) -> dict[str, Any]:
        """Store `value` unless the record exists, and return what the record holds."""
        kv_put(kind, json.dumps(value), overwrite=False, namespace=self.namespace)
        stored = self._read(kind)
        return value if stored is None else stored

    def require_same(self, kind: str, ours: dict[str, Any]) -> None:
        theirs = self.setdefault(kind, ours)
        if theirs != ours:
            raise StartupError(
                f"deployment {self.name!r} is running with other {kind} ({differences(ours, theirs)}): "
                "match them, take it down with `tandem stop`, or choose another --name"
            )
        self._agreed[kind] = ours

    @classmethod
    def of_actor(cls, generation: str) -> "Deployment":
        """The deployment that the calling actor belongs to."""
        return cls(ray.get_runtime_context().namespace.removeprefix(_NAMESPACE_PREFIX), generation)

    def agree_on_context(self, fitting: int) -> int:
        """The first worker to load its model chooses the context for all."""
        return int(self.setdefault("context", {"tokens": fitting})["tokens"])

    def context(self) -> int | None:
        """None until a worker has chosen it, and where the settings fix it."""
        return (self._read("context") or {}).get("tokens")

    def is_current(self) -> bool:
        """Whether the deployment that this process joined has been neither stopped nor replaced."""
        return all(self._read(kind) == record for kind, record in self._agreed.items())

    def stop(self) -> int:
        """End every actor, and say how many there were. With the records gone, no gateway starts them again."""
        self._delete_records()
        stopped: set[str] = set()
        while actors := find_actors(self.generation):
            for name in sorted(filter(actors.get, actors), key=lambda name: not name.startswith(ROUTER_PREFIX)):
                ray.kill(actors[name])
            stopped.update(actors)
            time.sleep(0.2)
        return len(stopped)

    def _delete_records(self) -> None:
        for kind in _RECORDS:
            kv_delete(kind, namespace=self.namespace)

    def _read(self, kind: str) -> dict[str, Any] | None:
        stored = kv_get(kind, namespace=self.namespace)
        return None if stored is None else dict(json.loads(stored))


def find_actors(generation: str, prefix: str = "") -> dict[str, Any]:
    """A generation's actors by their names within it, with None for one that has ended since Ray listed it."""
    scope = f"{generation}/"
    listed = ray.util.list_named_actors()
    actors = dict.fromkeys(name.removeprefix(scope) for name in listed if name.startswith(scope + prefix))
    for name in actors:
        with contextlib.suppress(ValueError):
            actors[name] = ray.get_actor(scope + name)
    return actors


def differences(here: dict[str, Any], there: dict[str, Any]) -> str:
    def show(record: dict[str, Any], key: str) -> str:
        return quote(record[key]) if key in record else "missing"

    keys = [key for key in sorted(here.keys() | there.keys()) if here.get(key, ...) != there.get(key, ...)]
    return "; ".join(f"{key} is {show(here, key)} here and {show(there, key)} in the deployment" for key in keys[:5])
