"""Typed clients of a running server, over gRPC."""

from collections.abc import AsyncIterator, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self, Unpack

import grpc
from pydantic import BaseModel

from tandem.cluster import wire
from tandem.cluster.answer import Answer
from tandem.cluster.client.calls import Calls, Model
from tandem.cluster.client.endpoint import Endpoint
from tandem.cluster.client.options import Options
from tandem.cluster.client.results import AsyncStream, Completion, ProcessorInfo, Stream, completion_of, processor_infos
from tandem.cluster.request_builder import Input, Messages, build_request, conversation
from tandem.protos import inference_pb2 as pb
from tandem.protos.inference_pb2_grpc import InferenceStub
from tandem.workers.request import Request


class _Remote:
    def __init__(
        self,
        address: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        tls: bool | str | Path = False,
    ) -> None:
        self._endpoint = Endpoint(address, api_key, timeout, tls)
        self._connect()

    def _connect(self) -> None:
        """Open the channel, unless it has to wait for an event loop."""


class Client(_Remote, Calls):
    """One connection, safe to share between threads. A call that fails raises a `RequestError`.

    `address` is the gRPC host and port: by default `TANDEM_SERVER`, else 127.0.0.1:50051. `api_key` defaults to
    `TANDEM_API_KEY`. `timeout` is each call's deadline in seconds. `tls` is True to trust the usual authorities,
    or the path of the one certificate to trust.
    """

    def _connect(self) -> None:
        self._channel = self._endpoint.channel(grpc)
        self._stub = InferenceStub(self._channel)

    def tokenize(self, prompt: str | Messages, **options: Unpack[Options]) -> list[int]:
        """The ids that the model would see, with the chat template's for a list of messages."""
        return list(self._call(self._stub.Tokenize, _tokenize_message(prompt, options)).token_ids)

    def processors(self, model: str | None = None) -> list[ProcessorInfo]:
        """The processors that a request may name."""
        return processor_infos(self._call(self._stub.ListProcessors, pb.ListProcessorsRequest(model=model)).processors)

    def status(self, model: str | None = None) -> pb.GetStatusResponse:
        """Of one model, or of all."""
        return self._call(self._stub.GetStatus, pb.GetStatusRequest(model=model))

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: Any, message: object) -> Any:
        with self._endpoint.translated():
            return method(message, **self._endpoint.call)

    def _answer(self, request: Request) -> Answer:
        return wire.answer_from_proto(self._call(self._stub.Generate, wire.request_to_proto(request)))

    def _open(self, request: Request, schema: type[BaseModel] | None) -> Stream[Any]:
        call = self._stub.GenerateStream(wire.request_to_proto(request), **self._endpoint.call)

        def pieces() -> Iterator[Answer]:
            with self._endpoint.translated():
                yield from map(wire.answer_from_proto, call)

        return Stream(pieces(), call.cancel, schema)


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
        message = wire.request_to_proto(build_request(prompt, options, schema))
        call = self._stub.GenerateStream(message, **self._endpoint.call)

        async def pieces() -> AsyncIterator[Answer]:
            with self._endpoint.translated():
                while (reply := await call.read()) is not grpc.aio.EOF:
                    yield wire.answer_from_proto(reply)

        return AsyncStream(pieces(), call.cancel, schema)

    async def send(self, request: Request) -> Completion[None]:
        """Answer a request that is already built."""
        return completion_of(await self._answer(request))

    async def tokenize(self, prompt: str | Messages, **options: Unpack[Options]) -> list[int]:
        """The ids that the model would see, with the chat template's for a list of messages."""
        reply = await self._call(self._stub.Tokenize, _tokenize_message(prompt, options))
        return list(reply.token_ids)

    async def processors(self, model: str | None = None) -> list[ProcessorInfo]:
        """The processors that a request may name."""
        reply = await self._call(self._stub.ListProcessors, pb.ListProcessorsRequest(model=model))
        return processor_infos(reply.processors)

    async def status(self, model: str | None = None) -> pb.GetStatusResponse:
        """Of one model, or of all."""
        return await self._call(self._stub.GetStatus, pb.GetStatusRequest(model=model))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @cached_property
    def _channel(self) -> Any:
        return self._endpoint.channel(grpc.aio)

    @cached_property
    def _stub(self) -> InferenceStub:
        return InferenceStub(self._channel)

    async def _answer(self, request: Request) -> Answer:
        return wire.answer_from_proto(await self._call(self._stub.Generate, wire.request_to_proto(request)))

    async def _call(self, method: Any, message: object) -> Any:
        with self._endpoint.translated():
            return await method(message, **self._endpoint.call)


def _tokenize_message(prompt: str | Messages, options: Options) -> pb.TokenizeRequest:
    """With those of the options that can change a prompt."""
    names = set(pb.TokenizeRequest.DESCRIPTOR.fields_by_name)
    return pb.TokenizeRequest(**build_request(prompt, options).model_dump(include=names, exclude_defaults=True))
