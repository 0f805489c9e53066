"""The placement group of a worker that has stages. It has the worker's name, and outlives a router as the worker does.

Ray removes no such group by itself, and each holds its CPUs and GPUs until it is removed. Every call blocks.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tandem.cluster.deployment_config import Placement


def create_group(name: str, placement: Placement) -> Any:
    """Room for all stages or for none, so that two workers never hold half each. It is on as few nodes as will do."""
    bundle = {resource: amount for resource, amount in (("CPU", placement.cpus), ("GPU", placement.gpus)) if amount}
    bundle = bundle or {"memory": 1}  # on a private Ray a stage reserves nothing, and a bundle must not be empty
    return ray.util.placement_group([bundle] * placement.stages, "PACK", name, lifetime="detached")


def place_of(group: Any, stage: int) -> PlacementGroupSchedulingStrategy:
    return PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=stage)


def remove_group(name: str) -> None:
    """This also ends the actors in it."""
    with suppress(ValueError):  # it is gone, or is another namespace's
        ray.util.remove_placement_group(ray.util.get_placement_group(name))


def group_names(prefix: str) -> list[str]:
    """Ray lists those of every namespace."""
    groups = ray.util.placement_group_table().values()
    return [group["name"] for group in groups if group["state"] != "REMOVED" and group["name"].startswith(prefix)]


def remove_groups(prefix: str, but: Collection[str] = ()) -> None:
    for name in group_names(prefix):
        if name not in but:
            remove_group(name)
