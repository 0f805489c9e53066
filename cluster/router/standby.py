"""Which actor is the router: the live one with the lowest number.

A standby is started in advance, and is idle until a gateway calls it. So replacing a router needs no process start.
Every call here blocks.
"""

from typing import Any

import ray

from tandem.cluster.deployment_config import DeploymentConfig
from tandem.cluster.router.actor import Router
from tandem.cluster.runtime.deployment import ROUTER_PREFIX, find_actors
from tandem.cluster.runtime.ray_internals import HEAD_NODE


class RouterElection:
    def __init__(self, config: DeploymentConfig) -> None:
        self._config = config
        self._class = ray.remote(Router)
        self._dead: list[Any] = []

    def mark_dead(self, router: Any) -> None:
        """Ray may list a router for a moment after its death."""
        self._dead.append(router)

    def current(self) -> Any:
        live, next_number = self._list_routers()
        return live[0] if live else self._start(next_number)

    def prepare_standby(self) -> None:
        """Exactly one. Gateways that look at different moments can each start one, under different numbers."""
        live, next_number = self._list_routers()
        if len(live) == 1:
            self._start(next_number)
        for surplus in live[2:]:
            ray.kill(surplus)

    def _list_routers(self) -> tuple[list[Any], int]:
        found = find_actors(self._config.generation, ROUTER_PREFIX)
        routers = {int(name.removeprefix(ROUTER_PREFIX)): actor for name, actor in found.items()}
        self._dead = [actor for actor in self._dead if actor in routers.values()]
        live = [actor for _, actor in sorted(routers.items()) if actor and actor not in self._dead]
        return live, max(routers, default=0) + 1

    def _start(self, number: int) -> Any:
        # Losing the head ends a deployment anyway, so a router there adds no way to fail. Other nodes come and go.
        return self._class.options(
            name=self._config.actor_name(f"{ROUTER_PREFIX}{number}"),
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            resources={HEAD_NODE: 0.001},
            enable_task_events=False,
        ).remote(self._config)
