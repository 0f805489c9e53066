"""The gRPC port: the RPCs, standard health, and reflection."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NoReturn, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tandem.cluster import wire
from tandem.cluster.answer import LARGE_ANSWER, Answer, Received
from tandem.cluster.api.bounded_reads import MessageReader
from tandem.cluster.api.ports import Tls, cannot_listen, join_host
from tandem.cluster.api.value_counts import count_proto_values
from tandem.cluster.gateway.body_budget import SMALL_BODY_BYTES, write_seconds
from tandem.cluster.gateway.gateway import Gateway
from tandem.cluster.gateway.stream import Stream, read_whole
from tandem.cluster.tasks import PacedThread
from tandem.protos import inference_pb2 as pb
from tandem.workers import limits
from tandem.workers.errors import DeadlineExceeded, InvalidRequest, RequestError, Unimplemented
from tandem.workers.request import Request

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Message)
T = TypeVar("T")
Context = grpc.aio.ServicerContext

OPTIONS = (
    ("grpc.so_reuseport", 0),  # else a second server shares a busy port with no error
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    ("grpc.http2.bdp_probe", 0),  # it would widen the window of a call that is not being read, from 64 KiB to megabytes
    ("grpc.max_send_message_length", -1),
    # Clients may ping as often as they like, with or without a call, and a client that has vanished is noticed.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Clients reconnect, and so spread over gateways that have come since. Calls under way are left to finish.
    ("grpc.max_connection_age_ms", 600_000),
    # The router's queue refuses a burst, with a reason. By default gRPC cancels calls past 1,000, or after 30 s.
    ("grpc.server.max_pending_requests", 16_384),
    ("grpc.server.max_pending_requests_hard_limit", 32_768),
    ("grpc.server_max_unrequested_time_in_server", 600),
)
LONGEST_DETAILS = 2000  # bytes: escaped, they still fit the 8 KiB of metadata that a client accepts
IDS_PER_TURN = 2**16  # of the event loop, copied into a response
_LARGE_MESSAGES = PacedThread("large-messages")
_HEALTH = health_pb2.HealthCheckResponse


class GrpcServer:
    def __init__(self, gateway: Gateway, tls: Tls | None) -> None:
        self._gateway = gateway
        self._server = grpc.aio.server(options=OPTIONS)
        self._health = health.aio.HealthServicer()  # type: ignore[attr-defined]
        self._health_names: dict[str, None] = {}  # a removed model stays, as NOT_SERVING, for those who watch it
        self._reader = MessageReader()
        # On the wire a stream of one message is a unary request, and this way the handler does the reading.
        unary, streaming = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        # Requests arrive as bytes: none is read before its key is checked, and a malformed one gets a reason.
        methods: dict[str, Any] = {
            "Generate": unary(self._handler(self._generate, pb.GenerateRequest)),
            "GenerateStream": streaming(self._handler(self._generate_stream, pb.GenerateRequest)),
            "ResumeStream": streaming(self._handler(self._resume_stream, pb.ResumeRequest)),
            "Tokenize": unary(self._handler(self._tokenize, pb.TokenizeRequest)),
            "ListProcessors": unary(self._handler(self._list_processors, pb.ListProcessorsRequest)),
            "GetStatus": unary(self._handler(self._get_status, pb.GetStatusRequest)),
        }
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE, methods)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection([wire.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)
        host, port = gateway.settings.host, gateway.settings.port
        try:
            if tls:
                credentials = grpc.ssl_server_credentials([(tls.key, tls.cert)])
                self.port = self._server.add_secure_port(join_host(host, port), credentials)
            else:
                self.port = self._server.add_insecure_port(join_host(host, port))
        except RuntimeError:
            raise cannot_listen(host, port, "--port", "gRPC could not bind it") from None

    async def start(self) -> None:
        await self._show_health()
        await self._server.start()

    async def keep_health(self) -> NoReturn:
        while True:
            await self._gateway.changed.wait()
            self._gateway.changed.clear()
            await self._show_health()

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)

    async def _show_health(self) -> None:
        gateway = self._gateway
        self._health_names |= dict.fromkeys(gateway.models)
        answers = {name: gateway.can_answer(name) for name in self._health_names}
        for service, serving in (answers | {"": gateway.ready, wire.SERVICE: gateway.ready}).items():
            await self._health.set(service, _HEALTH.SERVING if serving else _HEALTH.NOT_SERVING)

    def _handler(
        self, method: Callable[[bytes, Context], Awaitable[Message | None]], kind: type[Message]
    ) -> Callable[..., Any]:
        async def call(_: object, context: Context) -> bytes | None:
            try:
                keys = (str(value) for name, value in context.invocation_metadata() or () if name == "authorization")
                self._gateway.authorize(next(keys, None))
                with self._gateway.bodies.hold() as held:
                    with self._gateway.counting_refusals():
                        data = await self._reader.read(context.read, held)
                        if len(data) > SMALL_BODY_BYTES:
                            counting = _LARGE_MESSAGES.submit(count_proto_values, data, kind)
                            held.add_values(await asyncio.wrap_future(counting))
                    response = await method(data, context)
                return None if response is None else response.SerializeToString()
            except RequestError as error:
                failure = error
            except (grpc.aio.BaseError, asyncio.InvalidStateError):  # a write to a client that has just left
                return None
            except TimeoutError:
                failure = DeadlineExceeded(f"the client read nothing for {limits.MAX_UNREAD_SECONDS} s")
            except Exception as error:
                log.exception("a gRPC call failed")
                failure = RequestError(f"the server failed with {type(error).__name__}: see its log")
            short = str(failure).encode(errors="backslashreplace")[:LONGEST_DETAILS].decode(errors="ignore")
            return await context.abort(grpc.StatusCode[failure.code], short, wire.error_metadata(failure))

        return call

    async def _generate(self, data: bytes, context: Context) -> Message:
        with self._gateway.counting_refusals():
            request = await _read(pb.GenerateRequest, data, _request)
        with _closing(await self._gateway.open(request, headers=_headers(context)), context) as stream:
            return await _as_proto(await read_whole(stream, stream))

    async def _generate_stream(self, data: bytes, context: Context) -> None:
        with self._gateway.counting_refusals():
            request = await _read(pb.GenerateRequest, data, _request)
        await self._stream(request, None, write_seconds(len(data)), context)

    async def _resume_stream(self, data: bytes, context: Context) -> None:
        with self._gateway.counting_refusals():
            request, received = await _read(pb.ResumeRequest, data, _resumed_request)
        await self._stream(request, received, write_seconds(len(data)), context)

    async def _stream(
        self, request: Request, received: Received | None, seconds: float | None, context: Context
    ) -> None:
        """`seconds` is how long one write may take."""
        stream = await self._gateway.open(request, headers=_headers(context), resumable=True, received=received)
        with _closing(stream, context):
            async for part in stream:
                writing = context.write((await _as_proto(part)).SerializeToString())
                await (asyncio.wait_for(writing, seconds) if seconds else writing)

    async def _tokenize(self, data: bytes, context: Context) -> Message:
        ids = await self._gateway.tokenize(await _read(pb.TokenizeRequest, data, _request))
        response = pb.TokenizeResponse()
        for start in range(0, len(ids), IDS_PER_TURN):
            response.token_ids.extend(ids[start : start + IDS_PER_TURN])
            await asyncio.sleep(0)
        return response

    async def _list_processors(self, data: bytes, context: Context) -> Message:
        return self._gateway.model(_decode(pb.ListProcessorsRequest, data).model).processors()

    async def _get_status(self, data: bytes, context: Context) -> Message:
        return await self._gateway.status(_decode(pb.GetStatusRequest, data).model)


async def _as_proto(answer: Answer) -> Message:
    if answer.size > LARGE_ANSWER:
        return await asyncio.to_thread(wire.answer_to_proto, answer)
    return wire.answer_to_proto(answer)


@contextlib.contextmanager
def _closing(stream: Stream, context: Context) -> Iterator[Stream]:
    try:
        yield stream
    finally:
        # A client cancels at its own deadline, and the server's copy of it is later by the network delay.
        left = context.time_remaining()
        stream.close("DEADLINE_EXCEEDED" if left is not None and left < 0.1 else "CANCELLED")


def _headers(context: Context) -> dict[str, Any]:
    return dict(context.invocation_metadata() or ())


async def _read(kind: type[M], data: bytes, convert: Callable[[M], T]) -> T:
    """Large messages are parsed off the event loop, and one at a time."""

    def parse() -> T:
        return convert(_decode(kind, data))

    if len(data) <= SMALL_BODY_BYTES:
        return parse()
    return await asyncio.get_running_loop().run_in_executor(_LARGE_MESSAGES, parse)


def _decode(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequest(f"the message is not a valid {kind.__name__}; its strings must be UTF-8") from None


def _request(message: pb.GenerateRequest | pb.TokenizeRequest) -> Request:
    turns = message.messages[: limits.MAX_MESSAGES]
    calls = (call for turn in turns for call in turn.tool_calls[: limits.MAX_TOOLS])
    processors = getattr(message, "processors", ())[: limits.MAX_PROCESSORS]
    _refuse_unknown_fields(message, *processors, *message.tools[: limits.MAX_TOOLS], *turns, *calls)
    if isinstance(message, pb.TokenizeRequest) and message.HasField("prompt") == bool(message.messages):
        raise InvalidRequest(f"set exactly one of prompt, messages (got {'both' if message.messages else 'none'})")
    return wire.request_from_proto(message)


def _resumed_request(message: pb.ResumeRequest) -> tuple[Request, Received]:
    _refuse_unknown_fields(message, *message.choices[: limits.MAX_CHOICES])
    return _request(message.request), wire.received_from_proto(message)


def _refuse_unknown_fields(*parts: Message) -> None:
    for part in parts:
        if len(unknown := UnknownFieldSet(part)):
            raise Unimplemented(
                f"field {unknown[0].field_number} of {part.DESCRIPTOR.name} is not known to this server's release"
            )
