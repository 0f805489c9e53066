"""Every use of Ray's private API, which any release of Ray may change. Check this file when Ray is upgraded."""

import logging
from typing import Any

import ray
from ray.core.generated.gcs_pb2 import ActorTableData
from ray.experimental import internal_kv

HEAD_NODE = "node:__internal_head__"  # a resource that only the head has
kv_get, kv_put, kv_delete = internal_kv._internal_kv_get, internal_kv._internal_kv_put, internal_kv._internal_kv_del
kv_keys = internal_kv._internal_kv_list
draining_nodes = ray._private.state.state.get_draining_nodes


def is_alive(actor: Any) -> bool:
    return bool(actor._get_local_state() == ActorTableData.ALIVE)


def redirect_messages(log: logging.Logger) -> None:
    """Ray prints a paragraph for each process that dies, which the router already logs in one line."""
    ray._private.worker.print_to_stdstream = lambda data, ignore_prefix: log.debug("Ray: %s", *data["lines"][:1])


def start_local(folder: str, resources: dict[str, Any]) -> str:
    """Start a Ray of one node, and return its address."""
    # `ray.init` has no switch for the autoscaler, the log relay or the usage reporter. Each is a Python process that
    # delays the start by a second and then polls for ever.
    for unneeded in ("start_monitor", "start_log_monitor", "start_api_server"):
        setattr(ray._private.node.Node, unneeded, lambda *_, **__: None)
    options = {"include_dashboard": False, "log_to_driver": False, "object_store_memory": 256 * 2**20} | resources
    return str(ray.init(address="local", _temp_dir=folder, **options).address_info["gcs_address"])
