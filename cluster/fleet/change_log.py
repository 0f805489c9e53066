"""The numbered changes of a deployment, in Ray's key-value store, which no client can reach.

Change N has three records. Each is written once, by whoever comes first, so all readers agree on it and no process
leads: what was asked, the plan that is made of it, and the outcome. Change N+1 is asked only once N has its outcome.
The deployment serves the plan of the last change that succeeded.
"""

import itertools
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

from tandem.cluster.fleet.plan import Plan
from tandem.cluster.model_settings import Spec
from tandem.cluster.runtime.deployment import Deployment
from tandem.cluster.tasks import in_thread

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Change:
    id: str
    specs: dict[str, Spec]
    timeout: float


@dataclass(frozen=True, slots=True)
class Outcome:
    error: str = ""  # empty: the change is applied


@dataclass(slots=True)
class Presence:
    """What one gateway says of itself, once a second."""

    where: str
    timeout: float  # after this long with the same `beat`, the others go on without it
    beat: int = 0
    serving: int = -1  # the number of the plan that its new requests go to
    prepared: int = -1  # the number of the last plan that it has been ready to serve
    holds: list[str] = field(default_factory=list)  # the generations that it uses
    detail: str = ""  # what it waits for in a change


class ChangeLog:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment

    async def change(self, number: int) -> Change | None:
        return await self._read(Change, f"change/{number}")

    async def plan(self, number: int) -> Plan | None:
        return await self._read(Plan, f"plan/{number}")

    async def outcome(self, number: int) -> Outcome | None:
        return await self._read(Outcome, f"outcome/{number}")

    async def ask(self, number: int, change: Change) -> Change:
        """This and the next two return the record that counts, which is another's if that came first."""
        return await self._settle(f"change/{number}", change)

    async def agree(self, plan: Plan) -> Plan:
        return await self._settle(f"plan/{plan.number}", plan)

    async def decide(self, number: int, error: str = "") -> Outcome:
        return await self._settle(f"outcome/{number}", Outcome(error))

    async def catch_up(self, decided: int = 0) -> tuple[int, Plan | None]:
        """The last change with an outcome, and the plan of the last applied one, looking from `decided` on.

        There is no plan if none of those after `decided` was applied, or, from 0, if the deployment has none.
        """
        applied = None if decided else 0
        while outcome := await self.outcome(decided + 1):
            decided += 1
            applied = applied if outcome.error else decided
        return decided, None if applied is None else await self.plan(applied)

    async def has_been_given(self, specs: dict[str, Spec]) -> bool:
        """Whether the deployment began with these models, or was asked for them since, with any outcome."""
        for number in itertools.count():
            record = await (self.change(number) if number else self.plan(0))
            if record is None or record.specs == specs:
                break
        return record is not None

    async def announce(self, gateway_id: str, presence: Presence) -> None:
        await in_thread(self._deployment.write, self._key(f"gateway/{gateway_id}"), asdict(presence))

    async def forget(self, gateway_id: str) -> None:
        await in_thread(self._deployment.delete, self._key(f"gateway/{gateway_id}"))

    async def gateways(self) -> dict[str, Presence]:
        """By id. Some may be dead."""
        records = await in_thread(self._deployment.read_all, self._key("gateway/"))
        return {gateway_id: Presence(**record) for gateway_id, record in records.items()}

    def _key(self, name: str) -> str:
        """With the id, what a gateway writes after its deployment was stopped means nothing to the next one."""
        return f"{self._deployment.id}/{name}"

    async def _read(self, kind: type[T], name: str) -> T | None:
        record = await in_thread(self._deployment.read, self._key(name))
        return None if record is None else _adapter(kind).validate_python(record)

    async def _settle(self, name: str, record: Any) -> Any:
        stored = await in_thread(self._deployment.setdefault, self._key(name), asdict(record))
        return _adapter(type(record)).validate_python(stored)


_adapter: Any = cache(TypeAdapter)
