"""Orders on their way to an actor: in batches, one at a time, so that a cancel never overtakes its ticket."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn

from tandem.cluster.messages import Orders, Ticket


class Courier:
    def __init__(self) -> None:
        self._orders: Orders = {}
        self._waiting = asyncio.Event()

    def submit(self, ticket: Ticket) -> None:
        self._orders[ticket.id] = ticket
        self._waiting.set()

    def cancel(self, ticket_id: str) -> None:
        if self._orders.pop(ticket_id, None) is None:
            self._orders[ticket_id] = None
            self._waiting.set()

    def clear(self) -> None:
        self._orders = {}

    async def run(self, send: Callable[[Orders], Awaitable[object]]) -> NoReturn:
        """Deliver until `send` raises."""
        while True:
            await self._waiting.wait()
            self._waiting.clear()
            orders, self._orders = self._orders, {}
            if orders:
                await send(orders)
