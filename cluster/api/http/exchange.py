"""The course of one POST: its key, its body, its `Request`, and its reply or error. It stops if its client leaves."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import fastapi
from fastapi.responses import JSONResponse, Response
from fastapi.security import APIKeyHeader, HTTPBearer
from starlette.requests import ClientDisconnect

from tandem.cluster.answer import LARGE_ANSWER, Answer
from tandem.cluster.api.http.blocks import BlockReply
from tandem.cluster.api.http.bodies import Body, Json, Names, documented
from tandem.cluster.api.http.errors import HEADERS, NotFound, renamed, status_of
from tandem.cluster.api.http.transport import EventStream, read_body, typed_event, while_connected, write_in_thread
from tandem.cluster.gateway.body_budget import SMALL_BODY_BYTES
from tandem.cluster.gateway.gateway import Gateway
from tandem.cluster.gateway.served_model import ServedModel
from tandem.cluster.gateway.stream import Stream, read_whole
from tandem.cluster.tasks import PacedThread
from tandem.workers.errors import RequestError, quote
from tandem.workers.request import Request

log = logging.getLogger(__name__)

B = TypeVar("B", bound=Body)

LARGE_BODIES = PacedThread("large-bodies")  # one at a time, which bounds the memory that parsing takes


class Exchange(Generic[B]):
    """What a route is given: its `body`, the `model` that this names, and the ways to answer it."""

    body: B
    model: ServedModel

    def __init__(self, gateway: Gateway, closing: ExitStack, headers: Mapping[str, str]) -> None:
        self.names: Names = {}
        self._gateway, self._closing, self._headers = gateway, closing, headers
        self._arrival = closing.enter_context(ExitStack())
        self._requests: list[Request] = []
        self._is_large = False

    async def read(self, kind: type[B], data: bytes) -> None:
        def parse() -> None:
            self.body = kind.read(data)
            if not self._is_large:
                convert()

        def convert() -> None:
            self._requests = self.body.requests(self.names)

        self._is_large = len(data) > SMALL_BODY_BYTES
        with self._gateway.parsing():
            await self.in_thread(parse)
            if self._is_large:  # each holds the GIL, so the event loop gets a turn between them
                await self.in_thread(convert)
        self.model = self._gateway.model(self.body.model)
        self._arrival.enter_context(self.model.arrival())

    async def in_thread(self, work: Callable[[], Any]) -> Any:
        """For work that grows with the body."""
        return await asyncio.get_running_loop().run_in_executor(LARGE_BODIES if self._is_large else None, work)

    async def tokenize(self) -> tuple[int, ...]:
        self._arrival.close()  # the model counts it from here
        with self._gateway.counting_refusals():
            return await self.model.tokenize(self._requests[0]) if self._requests else ()

    async def open(self) -> list[Stream]:
        """One for each of the body's requests. They are closed when the exchange ends."""
        with self._arrival:
            keep = self._closing.enter_context
            opening = partial(self.model.open, has_arrived=True, headers=self._headers)
            return [keep(await opening(request)) for request in self._requests]

    def event_stream(self, events: AsyncIterator[str]) -> Response:
        """The streams stay open until this response ends."""
        return EventStream(events, self._closing.pop_all().close)

    async def answer(self, make_reply: Callable[[B, Stream, ServedModel], BlockReply], *, streamed: bool) -> Response:
        [stream] = await self.open()
        reply = make_reply(self.body, stream, self.model)
        if not streamed:
            whole = await read_whole(stream, stream)
            content = await write_in_thread(whole.size, partial(reply.whole, whole))
            return Response(content, media_type="application/json")
        first = await anext(stream)  # until the first token, an error can still have its own status
        return self.event_stream(self._events(reply, first, stream))

    async def _events(self, reply: BlockReply, first: Answer, stream: Stream) -> AsyncIterator[str]:
        def encode(events: Any, large: bool) -> str:
            return "".join(typed_event(each, large) for each in events)

        part: Answer | None = first
        try:
            while part is not None:
                # The first and the last events may repeat the request, and the last the whole answer.
                repeats = part is first or part.usage
                if part.size > LARGE_ANSWER or (repeats and (self._is_large or reply.size > LARGE_ANSWER)):
                    size = part.size + (reply.size if repeats else 0)
                    yield await write_in_thread(size, partial(encode, reply.events(part), True))
                elif text := encode(reply.events(part), False):
                    yield text
                part = await anext(stream, None)
        except RequestError as error:
            stream.close(error.code)
            yield await write_in_thread(reply.size, partial(encode, reply.failure(renamed(error, self.names)), True))


@dataclass(frozen=True, slots=True)
class Api:
    """Adds routes to `router` that take the key, and write errors, in one API's way."""

    gateway: Gateway
    router: fastapi.APIRouter
    name: str
    error_body: Callable[[RequestError], Json]
    key_header: str | None = None  # that it reads before `Authorization`

    def post(self, path: str, kind: type[B]) -> Callable[[Callable[[Exchange[B]], Awaitable[Response]]], None]:
        def add(route: Callable[[Exchange[B]], Awaitable[Response]]) -> None:
            async def serve(http: fastapi.Request) -> Response:
                return await self._serve(http, kind, route)

            self.router.post(
                path,
                name=route.__name__,
                description=route.__doc__,
                tags=[self.name],
                dependencies=self.declared_keys(),
                openapi_extra=documented(kind),
            )(serve)

        return add

    def declared_keys(self) -> list[Any]:
        """These are for the OpenAPI document; `authorize` does the checking."""
        keys: list[Any] = [HTTPBearer(auto_error=False)]
        keys += [APIKeyHeader(name=self.key_header, auto_error=False)] if self.key_header else []
        return list(map(fastapi.Depends, keys))

    def authorize(self, http: fastapi.Request) -> None:
        key = self.key_header and http.headers.get(self.key_header)
        self.gateway.authorize(f"Bearer {key}" if key else http.headers.get("authorization"))

    def refuse_below(self, path: str, reason: str) -> None:
        """Give 404 for whatever no earlier route takes, at `path` and below it."""

        async def refuse(http: fastapi.Request) -> Response:
            return self.refusal(NotFound(f"{http.method} {quote(http.url.path)} is not a route: {reason}"))

        methods = ["GET", "POST", "PUT", "PATCH", "DELETE"]
        self.router.add_api_route(path + "/{rest:path}", refuse, methods=methods, include_in_schema=False)
        self.router.add_api_route(path, refuse, methods=methods, include_in_schema=False)

    async def _serve(
        self, http: fastapi.Request, kind: type[B], route: Callable[[Exchange[B]], Awaitable[Response]]
    ) -> Response:
        async def work(data: bytes) -> Response:
            with self.gateway.counting_refusals():
                await exchange.read(kind, data)
            return await route(exchange)

        with ExitStack() as closing:
            exchange: Exchange[B] = Exchange(self.gateway, closing, http.headers)
            try:
                self.authorize(http)
                with self.gateway.counting_refusals():
                    data = await read_body(http)
                return await while_connected(http.receive, work(data))
            except RequestError as error:
                return self.refusal(renamed(error, exchange.names))
            except ClientDisconnect:
                return Response(status_code=499)
            except Exception as error:
                log.exception("an HTTP request failed")
                failure = RequestError(f"the server failed with {type(error).__name__}: see its log")
                self.gateway.count_refusal(failure)
                return self.refusal(failure)

    def refusal(self, error: RequestError) -> Response:
        return JSONResponse(self.error_body(error), status := status_of(error), HEADERS.get(status))
