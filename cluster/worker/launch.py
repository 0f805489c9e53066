"""Starting and ending a worker in Ray. Every call blocks."""

from collections.abc import Collection
from typing import Any

import ray

from tandem.cluster.deployment_config import DeploymentConfig
from tandem.cluster.runtime.deployment import WORKER_PREFIX
from tandem.cluster.runtime.placement_groups import create_group, place_of, remove_group, remove_groups
from tandem.cluster.worker.actor import Worker


class Launcher:
    def __init__(self, config: DeploymentConfig) -> None:
        self._config = config
        self._worker_class = ray.remote(Worker)
        self._is_split = config.placement.stages > 1

    def start(self, worker_id: str) -> Any:
        """The actor of a split worker is its last stage, and starts the others."""
        name, placement = self._config.actor_name(worker_id), self._config.placement
        strategy = place_of(create_group(name, placement), placement.stages - 1) if self._is_split else "SPREAD"
        return self._worker_class.options(
            name=name,
            lifetime="detached",
            num_cpus=placement.cpus,
            num_gpus=placement.gpus,
            max_concurrency=4,
            scheduling_strategy=strategy,
            enable_task_events=False,
        ).remote(worker_id, self._config)

    def stop(self, worker_id: str, actor: Any) -> None:
        if self._is_split:
            remove_group(self._config.actor_name(worker_id))
        ray.kill(actor)  # fails if it is dead already

    def release_all_but(self, worker_ids: Collection[str]) -> None:
        """Free what was reserved for the workers that ended, or were never started, while there was no router."""
        if self._is_split:
            name = self._config.actor_name
            remove_groups(name(WORKER_PREFIX), but=[name(worker_id) for worker_id in worker_ids])
