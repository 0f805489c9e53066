"""The HTTP under every API: a bounded body, server-sent events, and work that stops when its client leaves."""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tandem.cluster.api.http.errors import NotJson, TooLarge
from tandem.cluster.tasks import race
from tandem.workers import limits
from tandem.workers.errors import quote

Result = TypeVar("Result")

HUGE_REPLY = 2**15  # tokens and logprobs
_huge_replies = ThreadPoolExecutor(1, "huge-replies")


async def read_body(http: Request) -> bytes:
    declared = http.headers.get("content-type", "")
    if declared.partition(";")[0].strip().lower() != "application/json":
        raise NotJson(f"set the header Content-Type to application/json (got {quote(declared)})")
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > limits.MAX_MESSAGE_BYTES:
            raise TooLarge(f"the body must be at most {limits.MAX_MESSAGE_BYTES} bytes")
    return bytes(body)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, Result]) -> Result:
    """The result of `work`. If the client leaves first, cancel it and raise `ClientDisconnect`."""

    async def leaves() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    return await race(work, leaves())


async def write_in_thread(size: int, write: Callable[[], Result]) -> Result:
    """A huge reply takes seconds and much memory, so they go one at a time, on a thread that no other request needs."""
    return await asyncio.get_running_loop().run_in_executor(_huge_replies if size > HUGE_REPLY else None, write)


def large_json(payload: object) -> bytes:
    """For a thread. `json.dumps` is quicker, but holds the GIL from start to end."""
    written = io.BytesIO()  # `join` would first hold every value as an object of its own
    for piece in json.JSONEncoder(separators=(",", ":"), allow_nan=False).iterencode(payload):
        written.write(piece.encode())
    return written.getvalue()


def typed_event(payload: dict[str, Any], large: bool = False) -> str:
    """An event that is named for its `type`. A `large` one is for a thread."""
    return f"event: {payload['type']}\n" + (f"data: {large_json(payload).decode()}\n\n" if large else event(payload))


def event(payload: object) -> str:
    # Escaped to ASCII: some clients split lines at U+2028 and U+0085 too.
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n"


class EventStream(StreamingResponse):
    """Calls `close` however the response ends, even if its body was never started."""

    def __init__(self, events: AsyncIterator[str], close: Callable[[], object]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, media_type="text/event-stream", headers=headers)
        self._close = close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(receive, self.stream_response(send))
        except (ClientDisconnect, OSError):
            pass
        finally:
            self._close()
