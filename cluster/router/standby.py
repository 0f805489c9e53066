"""Which actor is the router: of those that live, the one with the lowest number.

The next one is started ahead of need, and does nothing until a gateway turns to it. So a router's death costs no
process start. Every call here blocks.
"""

from typing import Any

import ray

from tandem.cluster.messages import Plan
from tandem.cluster.router.actor import Router
from tandem.cluster.runtime.deployment import HEAD_NODE, ROUTER_PREFIX, find_actor


class Succession:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._class = ray.remote(Router)
        self._dead: Any = None

    def bury(self, router: Any) -> None:
        """Ray may list a router for a moment after its death."""
        self._dead = router

    def current(self) -> Any:
        living, next_number = self._survey()
        return living[0] if living else self._start(next_number)

    def prepare_standby(self) -> None:
        living, next_number = self._survey()
        if len(living) == 1:
            self._start(next_number)

    def _survey(self) -> tuple[list[Any], int]:
        names = [name for name in ray.util.list_named_actors() if name.startswith(ROUTER_PREFIX)]
        numbers = sorted(int(name.removeprefix(ROUTER_PREFIX)) for name in names)
        actors = [find_actor(f"{ROUTER_PREFIX}{number}") for number in numbers]
        return [actor for actor in actors if actor and actor != self._dead], max(numbers, default=0) + 1

    def _start(self, number: int) -> Any:
        # Losing the head ends a deployment anyway, so a router there adds no way to fail. Other nodes come and go.
        return self._class.options(
            name=f"{ROUTER_PREFIX}{number}",
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            resources={HEAD_NODE: 0.001},
            enable_task_events=False,
        ).remote(self._plan)
