"""Reads a request within the gateway's total for bodies, and within the read timeout: on HTTP and on gRPC."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tandem.cluster.api.value_counts import JsonCounter
from tandem.cluster.gateway.body_budget import SMALL_BODY_BYTES, BodyBudget, Held, ReadTimeout, write_seconds
from tandem.workers import limits
from tandem.workers.errors import InvalidRequest

UNMEASURED_READS = 8
GRACE_SECONDS = 0.2


class BoundedBodies:
    """ASGI middleware, so that it covers every route. Its errors are raised where the route reads the body."""

    def __init__(self, app: ASGIApp, budget: BodyBudget) -> None:
        self._app, self._budget = app, budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        deadline: float | None = asyncio.get_running_loop().time() + limits.MAX_READ_SECONDS
        counter, received = JsonCounter(), 0

        async def bounded_receive() -> Message:
            nonlocal deadline, received
            if deadline is None:  # the body is whole, and the route waits for its client to leave
                return await receive()
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise ReadTimeout from None
            received += len(chunk := message.get("body", b""))
            # A large body takes all its room at once. If a burst of them grew together, all would be refused.
            held.resize(max(received, _declared_bytes(scope)) if received > SMALL_BODY_BYTES else received)
            counter.feed(chunk)
            if not message.get("more_body"):
                deadline = None
                if received > SMALL_BODY_BYTES:
                    held.add_values(counter.values)
            return message

        def bounded_send(message: Message) -> Awaitable[None]:
            return asyncio.wait_for(send(message), seconds) if (seconds := write_seconds(held.size)) else send(message)

        with self._budget.hold() as held:
            await self._app(scope, bounded_receive, bounded_send)


def _declared_bytes(scope: Scope) -> int:
    """The server has checked that it is a number."""
    return min(int(Headers(scope=scope).get("content-length", 0)), limits.MAX_MESSAGE_BYTES)


class MessageReader:
    """gRPC tells a message's size only once it is whole, and buffers little of one that is not being read.

    So only a few reads run unmeasured, each for a moment. One that takes longer counts as the largest message.
    """

    def __init__(self) -> None:
        self._unmeasured = 0
        self._waiting: list[asyncio.Future[None]] = []

    async def read(self, read: Callable[[], Awaitable[object]], held: Held) -> bytes:
        reading = None
        try:
            async with asyncio.timeout(limits.MAX_READ_SECONDS):
                await self._take_turn()
                try:
                    reading = asyncio.ensure_future(read())
                    await asyncio.wait([reading], timeout=GRACE_SECONDS)
                finally:
                    self._end_turn()
                if not reading.done():
                    held.resize(limits.MAX_MESSAGE_BYTES)
                data = await reading
        except TimeoutError:
            raise ReadTimeout from None
        finally:
            if reading:
                reading.cancel()
        if not isinstance(data, bytes):
            raise InvalidRequest("the call ended without a request message")
        held.resize(len(data))
        return data

    async def _take_turn(self) -> None:
        while self._unmeasured >= UNMEASURED_READS:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            try:
                await turn
            except asyncio.CancelledError:
                self._wake()
                raise
        self._unmeasured += 1

    def _end_turn(self) -> None:
        self._unmeasured -= 1
        self._wake()

    def _wake(self) -> None:
        """The newest first, so that a call does not wait behind a burst of uploads that have stalled."""
        while self._waiting:
            if not (turn := self._waiting.pop()).done():
                return turn.set_result(None)
        return None
