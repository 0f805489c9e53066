"""Commands waiting to be sent to an actor. One call is in flight at a time, so a cancel never precedes its attempt."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import count
from typing import NoReturn

from tandem.cluster.messages import Attempt, Commands


class Outbox:
    def __init__(self) -> None:
        self._commands: Commands = {}
        self._waiting = asyncio.Event()

    def submit(self, attempt: Attempt) -> None:
        self._commands[attempt.id] = attempt
        self._waiting.set()

    def cancel(self, attempt_id: str) -> None:
        if self._commands.pop(attempt_id, None) is None:
            self._commands[attempt_id] = None
            self._waiting.set()

    def clear(self) -> None:
        self._commands = {}

    async def run(self, send: Callable[[int, Commands], Awaitable[object]]) -> NoReturn:
        """Deliver until `send` raises. It gets the number of the call, too."""
        numbers = count(1)
        while True:
            await self._waiting.wait()
            self._waiting.clear()
            commands, self._commands = self._commands, {}
            if commands:
                await send(next(numbers), commands)
