"""How many workers a deployment should have."""

import math

from tandem.cluster.deployment_config import DeploymentConfig

SPARE_LOAD = 0.5  # a worker is spare if the others would be no fuller than this without it


class Scaler:
    def __init__(self, config: DeploymentConfig, workers: int = 0) -> None:
        self.target = workers
        self._queued_since: float | None = None
        self._spare_since: float | None = None
        self.reconfigure(config)

    def reconfigure(self, config: DeploymentConfig) -> None:
        """The target moves only as far as the new bounds require."""
        self._config = config
        self.target = min(max(self.target, config.placement.min_workers), config.placement.max_workers)

    def update(self, now: float, running: float, queued: float, ready: int) -> int:
        """`running` and `queued` are loads, of which `max_sequences` fill a worker. `ready` counts workers."""
        config = self._config
        # A queue that waits for a worker which is already starting does not ask for another, unless it would fill it.
        needed = max(math.ceil((running + queued) / config.max_sequences), ready + 1) if queued else 0
        short = self.target < min(needed, config.placement.max_workers)
        room = SPARE_LOAD * config.max_sequences * (self.target - 1)
        spare = self.target > config.placement.min_workers and running + queued <= room and not queued
        self._queued_since = _since(self._queued_since, short, now)
        self._spare_since = _since(self._spare_since, spare, now)
        if self._queued_since is not None and now - self._queued_since >= config.scale_up_after:
            self.target, self._queued_since = min(needed, config.placement.max_workers), None
        elif self._spare_since is not None and now - self._spare_since >= config.scale_down_after:
            self.target, self._spare_since = self.target - 1, now  # each step down waits its own time
        return self.target


def _since(since: float | None, holds: bool, now: float) -> float | None:
    return None if not holds else now if since is None else since
