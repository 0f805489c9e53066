"""One deployment in Ray: a namespace of detached actors, and records of what all its gateways must agree on.

The records are JSON in Ray's key-value store, so that any release can read them and stop the actors. Every call blocks.
"""

import contextlib
import json
import logging
import socket
import time
import uuid
from collections.abc import Collection
from typing import Any

import ray

from tandem.cluster.runtime.placement_groups import group_names, remove_groups
from tandem.cluster.runtime.ray_internals import kv_delete, kv_get, kv_keys, kv_put, redirect_messages
from tandem.workers.errors import StartupError, quote

log = logging.getLogger(__name__)

ROUTER_PREFIX = "router-"
WORKER_PREFIX = "worker-"
_NAMESPACE_PREFIX = "tandem-"
_OF_GENERATION = "generation/"


class Deployment:
    """With a `generation`, it stands for the records and the actors of that generation of a model alone."""

    def __init__(self, name: str, generation: str = "") -> None:
        self.name, self.generation = name, generation
        self.namespace = _NAMESPACE_PREFIX + name
        self.id = ""  # once joined; a deployment that is stopped and created again has another
        self._prefix = generation and f"{_OF_GENERATION}{generation}/"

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

    def join(self, version: str) -> None:
        """Create the deployment, or join it if it runs the same release."""
        ours = {"version": version, "id": uuid.uuid4().hex[:8]}
        theirs = self.setdefault("settings", ours)
        if theirs["version"] != version or "id" not in theirs:
            if self.has_actors():
                raise StartupError(
                    f"deployment {self.name!r} runs another release of Tandem ({theirs['version']}, and this is "
                    f"{version}): install that one, take it down with `tandem stop`, or choose another --name"
                )
            self.stop()  # with no actors left, the records are stale
            theirs = self.setdefault("settings", ours)
        self.id = theirs["id"]

    def find(self, version: str) -> None:
        """Join the deployment, but never create it."""
        if self.read("settings") is None:
            raise StartupError(f"no deployment is named {self.name!r} on this Ray: give its --address and --name")
        self.join(version)

    def read(self, key: str) -> dict[str, Any] | None:
        stored = kv_get(self._prefix + key, namespace=self.namespace)
        return None if stored is None else dict(json.loads(stored))

    def read_all(self, prefix: str) -> dict[str, dict[str, Any]]:
        """The records whose keys start with `prefix`, by the rest of their keys."""
        records = {key.removeprefix(prefix): self.read(key) for key in self._keys(prefix)}
        return {key: record for key, record in records.items() if record is not None}

    def write(self, key: str, value: dict[str, Any]) -> None:
        kv_put(self._prefix + key, json.dumps(value), overwrite=True, namespace=self.namespace)

    def delete(self, key: str) -> None:
        kv_delete(self._prefix + key, namespace=self.namespace)

    def setdefault(self, kind: str, value: dict[str, Any]) -> dict[str, Any]:
        """Store `value` unless the record exists, and return what the record holds."""
        kv_put(self._prefix + kind, json.dumps(value), overwrite=False, namespace=self.namespace)
        stored = self.read(kind)
        return value if stored is None else stored

    def require_same(self, kind: str, ours: dict[str, Any]) -> None:
        theirs = self.setdefault(kind, ours)
        if theirs != ours:
            raise StartupError(
                f"deployment {self.name!r} is running with other {kind} ({differences(ours, theirs)}): "
                "match them, take it down with `tandem stop`, or choose another --name"
            )

    @classmethod
    def of_actor(cls, generation: str) -> "Deployment":
        """The deployment that the calling actor belongs to."""
        return cls(ray.get_runtime_context().namespace.removeprefix(_NAMESPACE_PREFIX), generation)

    def agree_on_context(self, fitting: int) -> int:
        """The first worker to load its model chooses the context for all."""
        return int(self.setdefault("context", {"tokens": fitting})["tokens"])

    def context(self) -> int | None:
        """None until a worker has chosen it, and where the settings fix it."""
        return (self.read("context") or {}).get("tokens")

    def is_current(self) -> bool:
        """Whether the deployment that this process joined has been neither stopped nor replaced."""
        return (self.read("settings") or {}).get("id") == self.id

    def has_actors(self) -> bool:
        return bool(ray.util.list_named_actors())

    def generations(self) -> list[str]:
        """Those that have an actor, a record or a placement group. A router may make a group as it is being ended."""
        names = [key.removeprefix(_OF_GENERATION) for key in self._keys(_OF_GENERATION)] + ray.util.list_named_actors()
        names += group_names(f"{self.id}-")
        return sorted({name.partition("/")[0] for name in names if "/" in name})

    def stop(self) -> int:
        """End every actor, of the generation if this stands for one, and say how many there were."""
        if not self.generation:
            self.delete("settings")  # first, so that no gateway starts them again
        scope = f"{self.generation}/" if self.generation else ""
        stopped: set[str] = set()
        while actors := _named_actors(scope):
            for name in sorted(filter(actors.get, actors), key=lambda name: ROUTER_PREFIX not in name):
                ray.kill(actors[name])
            stopped.update(actors)
            time.sleep(0.2)
        remove_groups(scope)
        for key in self._keys(""):
            self.delete(key)
        return len(stopped)

    def _keys(self, prefix: str) -> list[str]:
        keys = kv_keys(self._prefix + prefix, namespace=self.namespace)
        return sorted(key.decode().removeprefix(self._prefix) for key in keys)


def find_actors(generation: str, prefix: str = "", known: Collection[str] = ()) -> dict[str, Any]:
    """A generation's actors by their names within it, with None for one that has ended since Ray listed it.

    Each takes a call to the head, so those that are `known` are None too.
    """
    scope = f"{generation}/"
    actors = _named_actors(scope + prefix, {scope + name for name in known})
    return {name.removeprefix(scope): actor for name, actor in actors.items()}


def _named_actors(prefix: str, known: Collection[str] = ()) -> dict[str, Any]:
    actors = dict.fromkeys(name for name in ray.util.list_named_actors() if name.startswith(prefix))
    for name in [name for name in actors if name not in known]:
        with contextlib.suppress(ValueError):
            actors[name] = ray.get_actor(name)
    return actors


def differences(here: dict[str, Any], there: dict[str, Any]) -> str:
    def show(record: dict[str, Any], key: str) -> str:
        return quote(record[key]) if key in record else "missing"

    keys = [key for key in sorted(here.keys() | there.keys()) if here.get(key, ...) != there.get(key, ...)]
    return "; ".join(f"{key} is {show(here, key)} here and {show(there, key)} in the deployment" for key in keys[:5])
