"""Typed clients of a running server, over gRPC."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self, Unpack

import grpc
from pydantic import BaseModel

from tandem.cluster import wire
from tandem.cluster.answer import Answer
from tandem.cluster.client.calls import Calls, Model
from tandem.cluster.client.endpoint import Endpoint
from tandem.cluster.client.failover import Call, Connections, StreamCall
from tandem.cluster.client.options import Options
from tandem.cluster.client.results import AsyncStream, Completion, ProcessorInfo, Stream, completion_of, processor_infos
from tandem.cluster.request_builder import Input, Messages, build_request, conversation
from tandem.protos import inference_pb2 as pb
from tandem.workers.request import Request


class _Remote:
    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        tls: bool | str | Path = False,
        resume_timeout: float = 30.0,
        heartbeat_timeout: float = 15.0,
    ) -> None:
        self._endpoint = Endpoint(address, api_key, timeout, tls, resume_timeout, heartbeat_timeout)
        self._connect()

    def _connect(self) -> None:
        """Open the channel, unless it has to wait for an event loop."""


class Client(_Remote, Calls):
    """One connection, safe to share between threads. A call that fails raises a `RequestError`.

    `address` is the gRPC host and port: by default `TANDEM_SERVER`, else 127.0.0.1:50051. `api_key` defaults to
    `TANDEM_API_KEY`. `timeout` is each call's deadline in seconds. `tls` is True to trust the usual authorities,
    or the path of the one certificate to trust.

    `address` may be a list of a deployment's gateways, or one that is balanced over them. A call that loses its gateway
    goes on through the next, which it looks for during `resume_timeout` seconds. A gateway that answers no ping for
    `heartbeat_timeout` seconds counts as lost.
    """

    def _connect(self) -> None:
        self._connections = Connections(self._endpoint, grpc)

    def tokenize(self, prompt: str | Messages, **options: Unpack[Options]) -> list[int]:
        """The ids that the model would see, with the chat template's for a list of messages."""
        return list(self._call("Tokenize", _tokenize_message(prompt, options)).token_ids)

    def processors(self, model: str | None = None) -> list[ProcessorInfo]:
        """The processors that a request may name."""
        return processor_infos(self._call("ListProcessors", pb.ListProcessorsRequest(model=model)).processors)

    def status(self, model: str | None = None) -> pb.GetStatusResponse:
        """Of one model, or of all."""
        return self._call("GetStatus", pb.GetStatusRequest(model=model))

    def close(self) -> None:
        for channel in self._connections.take_all():
            channel.close()

    def _call(self, method: str, message: object) -> Any:
        with Call(self._connections, method, message) as call:
            while True:
                try:
                    return call.attempt()
                except grpc.RpcError as failure:
                    self._pause(call, failure)

    def _pause(self, call: Call, failure: grpc.RpcError) -> None:
        try:
            time.sleep(call.pause_after(failure))
        finally:
            for channel in self._connections.take_unused():
                channel.close()

    def _answer(self, request: Request) -> Answer:
        return wire.answer_from_proto(self._call("Generate", wire.request_to_proto(request)))

    def _open(self, request: Request, schema: type[BaseModel] | None) -> Stream[Any]:
        call = StreamCall(self._connections, wire.request_to_proto(request))
        return Stream(self._pieces(call, call.attempt()), call.end, schema)

    def _pieces(self, call: StreamCall, replies: Any) -> Iterator[Answer]:
        with call:
            while True:
                try:
                    yield from map(call.receive, replies)
                    return
                except grpc.RpcError as failure:
                    if call.is_complete:
                        return
                    self._pause(call, failure)
                replies = call.attempt()


class AsyncClient(_Remote):
    """`Client` for asyncio. It belongs to the event loop that makes its first call."""

    async def generate(
        self, prompt: Input, *, schema: type[Model] | None = None, **options: Unpack[Options]
    ) -> Completion[Model]:
        """Continue a text or token ids as they are, or answer a list of messages."""
        return completion_of(await self._answer(build_request(prompt, options, schema)), schema)

    async def chat(
        self, messages: str | Messages, *, schema: type[Model] | None = None, **options: Unpack[Options]
    ) -> Completion[Model]:
        """Answer a conversation through the model's chat template. A text is one message from the user."""
        return await self.generate(conversation(messages), schema=schema, **options)

    def stream(
        self, prompt: Input, *, schema: type[Model] | None = None, **options: Unpack[Options]
    ) -> AsyncStream[Model]:
        """`generate`, piece by piece: `async for piece in client.stream(...)`."""
        call = StreamCall(self._connections, wire.request_to_proto(build_request(prompt, options, schema)))
        return AsyncStream(self._pieces(call, call.attempt()), call.end, schema)

    async def send(self, request: Request) -> Completion[None]:
        """Answer a request that is already built."""
        return completion_of(await self._answer(request))

    async def tokenize(self, prompt: str | Messages, **options: Unpack[Options]) -> list[int]:
        """The ids that the model would see, with the chat template's for a list of messages."""
        reply = await self._call("Tokenize", _tokenize_message(prompt, options))
        return list(reply.token_ids)

    async def processors(self, model: str | None = None) -> list[ProcessorInfo]:
        """The processors that a request may name."""
        reply = await self._call("ListProcessors", pb.ListProcessorsRequest(model=model))
        return processor_infos(reply.processors)

    async def status(self, model: str | None = None) -> pb.GetStatusResponse:
        """Of one model, or of all."""
        return await self._call("GetStatus", pb.GetStatusRequest(model=model))

    async def close(self) -> None:
        for channel in self._connections.take_all():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @cached_property
    def _connections(self) -> Connections:
        return Connections(self._endpoint, grpc.aio)

    async def _answer(self, request: Request) -> Answer:
        return wire.answer_from_proto(await self._call("Generate", wire.request_to_proto(request)))

    async def _call(self, method: str, message: object) -> Any:
        with Call(self._connections, method, message) as call:
            while True:
                try:
                    return await call.attempt()
                except grpc.RpcError as failure:
                    await self._pause(call, failure)

    async def _pieces(self, call: StreamCall, replies: Any) -> AsyncIterator[Answer]:
        with call:
            while True:
                try:
                    while (reply := await replies.read()) is not grpc.aio.EOF:
                        yield call.receive(reply)
                    return
                except grpc.RpcError as failure:
                    if call.is_complete:
                        return
                    await self._pause(call, failure)
                replies = call.attempt()

    async def _pause(self, call: Call, failure: grpc.RpcError) -> None:
        try:
            await asyncio.sleep(call.pause_after(failure))
        finally:
            for channel in self._connections.take_unused():
                await channel.close()


def _tokenize_message(prompt: str | Messages, options: Options) -> pb.TokenizeRequest:
    """With those of the options that can change a prompt."""
    names = set(pb.TokenizeRequest.DESCRIPTOR.fields_by_name)
    return pb.TokenizeRequest(**build_request(prompt, options).model_dump(include=names, exclude_defaults=True))
