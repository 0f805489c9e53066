"""Which gateways of a deployment are alive. Each observer times them on its own clock."""

import logging

from tandem.cluster.fleet.change_log import ChangeLog, Presence
from tandem.cluster.tasks import HeartbeatTimer

log = logging.getLogger(__name__)


class Peers:
    def __init__(self, changes: ChangeLog, own_id: str = "") -> None:
        self._changes, self._own_id = changes, own_id
        self._seen: dict[str, tuple[int, HeartbeatTimer]] = {}  # each one's last beat, and the time since

    async def alive(self) -> list[Presence]:
        """The other gateways. One that has died counts until this has been called for its `timeout`."""
        others = await self._changes.gateways()
        others.pop(self._own_id, None)
        self._seen = {key: seen for key, seen in self._seen.items() if key in others and others[key].beat == seen[0]}
        alive = []
        for key, presence in others.items():
            _, silence = self._seen.setdefault(key, (presence.beat, HeartbeatTimer()))
            if silence.elapsed() <= presence.timeout:
                alive.append(presence)
            else:
                log.warning("going on without the gateway %s: silent for %g s", presence.where, presence.timeout)
                await self._changes.forget(key)
        return alive
