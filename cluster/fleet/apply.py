"""Ask a deployment for a change, and follow it. The gateways carry it out, with or without the one who asked."""

import asyncio
import uuid
from collections.abc import Callable, Mapping

from tandem.cluster.fleet.change_log import Change, ChangeLog, Outcome
from tandem.cluster.fleet.peers import Peers
from tandem.cluster.fleet.plan import Plan, describe
from tandem.cluster.model_settings import FleetSettings, Spec
from tandem.workers.errors import StartupError, TandemError

POLL_SECONDS = 0.25


class ChangeFailed(TandemError):
    def __init__(self, reason: object) -> None:
        super().__init__(f"nothing was changed: {reason}")


class Applier:
    """Applies one change. `tell` gets a line whenever what the change waits for is something new."""

    def __init__(self, changes: ChangeLog, tell: Callable[[str], None]) -> None:
        self._changes, self._tell = changes, tell
        self._peers = Peers(changes)
        self._id = uuid.uuid4().hex
        self._number = 0
        self._told: dict[str, None] = {}

    async def apply(self, wanted: FleetSettings, timeout: float) -> list[str]:
        """Returns what has changed, once every gateway serves it. Raises `ChangeFailed`."""
        before = await self._ask(wanted, timeout)
        if error := (await self._outcome(self._number)).error:
            raise ChangeFailed(error)
        while any(gateway.serving < self._number for gateway in await self._peers.alive()):
            await asyncio.sleep(POLL_SECONDS)
        return describe(before, await self._changes.plan(self._number) or before)

    async def withdraw(self) -> bool:
        """Whether nothing has changed. It is too late for that once the gateways have agreed."""
        change = await self._changes.change(self._number)
        if change is None or change.id != self._id:
            return True
        return bool((await self._changes.decide(self._number, "it was withdrawn")).error)

    async def _ask(self, wanted: FleetSettings, timeout: float) -> Plan:
        """Returns the plan that the change follows."""
        change = Change(self._id, wanted.specs(), timeout)
        while True:
            decided, current = await self._changes.catch_up()
            if current is None:
                raise StartupError("the deployment has yet to start: try again once a gateway is ready")
            if not (wanted.names_a_model or _sources(change.specs) == _sources(current.specs)):
                raise ChangeFailed("the file names no model, and the default one would replace all that are served")
            self._number = decided + 1
            if (await self._changes.ask(self._number, change)).id == self._id:
                return current
            self._say("waiting for an earlier change to end")
            await self._outcome(self._number)

    async def _outcome(self, number: int) -> Outcome:
        while (outcome := await self._changes.outcome(number)) is None:
            if not (gateways := await self._peers.alive()):
                return await self._changes.decide(number, "no gateway is running: start one, and apply this again")
            for gateway in gateways:
                self._say(gateway.detail)
            await asyncio.sleep(POLL_SECONDS)
        return outcome

    def _say(self, line: str) -> None:
        if line and line not in self._told:
            self._told[line] = None
            self._tell(line)


def _sources(specs: Mapping[str, Spec]) -> dict[str, str]:
    return {name: spec["model"] for name, spec in specs.items()}
