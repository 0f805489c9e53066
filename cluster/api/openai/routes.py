"""OpenAI's HTTP API. It turns a body into the one `Request`, and the gateway's answer into OpenAI's shapes."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import astuple, replace
from typing import Any

import fastapi
from fastapi.responses import JSONResponse, Response
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tandem.cluster.answer import LARGE_ANSWER, Answer, Usage
from tandem.cluster.api.openai.bodies import Body, ChatBody, CompletionBody
from tandem.cluster.api.openai.errors import UnknownModel, describe, error_body, error_response
from tandem.cluster.api.openai.replies import ChatReply, CompletionReply, Reply
from tandem.cluster.api.openai.transport import EventStream, event, large_json, read_body, while_connected
from tandem.cluster.gateway.body_budget import SMALL_BODY_BYTES
from tandem.cluster.gateway.gateway import Gateway
from tandem.cluster.gateway.stream import Stream, read_whole
from tandem.cluster.request_builder import build_request, parse_request
from tandem.workers.errors import RequestError, quote
from tandem.workers.request import Request

_LARGE_BODIES = ThreadPoolExecutor(1, "large-bodies")  # one at a time, which bounds the memory that parsing takes
_declare_key = HTTPBearer(auto_error=False)  # for the OpenAPI document; the gateway does the checking


def routes(gateway: Gateway) -> fastapi.APIRouter:
    router, started = fastapi.APIRouter(), int(time.time())
    keyed: dict[str, Any] = {"dependencies": [fastapi.Depends(_declare_key)], "tags": ["OpenAI"]}

    def describe_model(http: fastapi.Request, name: str | None = None) -> dict[str, Any]:
        gateway.authorize(http.headers.get("authorization"))
        _check_model(gateway, name)
        about = {"id": gateway.model, "object": "model", "created": started, "owned_by": "tandem"}
        return {**about, "max_model_len": gateway.preprocessor.max_context}

    @router.post("/v1/chat/completions", openapi_extra=_documented(ChatBody, gateway.model), **keyed)
    async def create_chat_completion(http: fastapi.Request) -> Response:
        return await _complete(gateway, http, ChatBody)

    @router.post("/v1/completions", openapi_extra=_documented(CompletionBody, gateway.model), **keyed)
    async def create_completion(http: fastapi.Request) -> Response:
        return await _complete(gateway, http, CompletionBody)

    @router.get("/v1/models", **keyed)
    async def list_models(http: fastapi.Request) -> Response:
        return JSONResponse({"object": "list", "data": [describe_model(http)]})

    @router.get("/v1/models/{model:path}", **keyed)
    async def retrieve_model(http: fastapi.Request, model: str) -> Response:
        return JSONResponse(describe_model(http, model))

    @router.get("/health")
    async def health() -> Response:
        """200 while a worker can answer, else 503. It needs no key."""
        return JSONResponse({"status": "ok"}) if gateway.ready else JSONResponse({"status": "unavailable"}, 503)

    return router


def install(app: fastapi.FastAPI, gateway: Gateway) -> None:
    """Give every error OpenAI's shape, an unknown path's too."""

    async def refused(_: fastapi.Request, error: RequestError) -> Response:
        return error_response(error)

    async def unrouted(http: fastapi.Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {http.method} {quote(http.url.path)}"
        return JSONResponse(error_body(message), error.status_code, error.headers)

    async def failed(_: fastapi.Request, error: Exception) -> Response:
        """Starlette raises the error again afterwards, and uvicorn logs it."""
        failure = RequestError(f"the server failed with {type(error).__name__}: see its log")
        gateway.count_refusal(failure)
        return error_response(failure)

    app.exception_handler(Exception)(failed)
    app.exception_handler(RequestError)(refused)
    app.exception_handler(HTTPException)(unrouted)


def _documented(kind: type[Body], model: str) -> dict[str, Any]:
    """The routes read their own bodies, after the key and off the event loop, so FastAPI must be told of them."""
    schema = kind.model_json_schema()
    definitions = schema.pop("$defs")
    schema["properties"]["model"] = {"type": "string", "enum": [model]}

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(inlined, node))
        if not isinstance(node, dict):
            return node
        named = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else {}
        return {key: inlined(value) for key, value in (named | node).items() if key != "$ref"}

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inlined(schema)}}}}


def _check_model(gateway: Gateway, name: str | None) -> None:
    if name is not None and name != gateway.model:
        raise UnknownModel(f"this server has only {gateway.model!r} (got {quote(name)})", "model")


async def _complete(gateway: Gateway, http: fastapi.Request, kind: type[Body]) -> Response:
    names: dict[str, str] = {}

    async def work(data: bytes, closing: ExitStack) -> Response:
        with ExitStack() as arrival:
            with gateway.counting_refusals():
                arrival.enter_context(gateway.arrival())
                large = _LARGE_BODIES if len(data) > SMALL_BODY_BYTES else None
                body = await asyncio.get_running_loop().run_in_executor(large, kind.read, data)
                names.update(_client_names(body))
                _check_model(gateway, body.model)
                reply, requests = await asyncio.to_thread(_prepare, gateway, body)
            streams = [closing.enter_context(await gateway.open(each, has_arrived=True)) for each in requests]
        return await _respond(body, reply, streams, closing)

    try:
        gateway.authorize(http.headers.get("authorization"))
        with gateway.counting_refusals():
            data = await read_body(http)
        with ExitStack() as closing:
            return await while_connected(http.receive, work(data, closing))
    except RequestError as error:
        return error_response(error, names)
    except ClientDisconnect:
        return Response(status_code=499)


def _prepare(gateway: Gateway, body: Body) -> tuple[Reply, list[Request]]:
    model_info = gateway.preprocessor.model_info
    if isinstance(body, ChatBody):
        reply: Reply = ChatReply(body, gateway.model, model_info.end_token_ids)
        return reply, [parse_request(body.request_fields() | {"request_id": reply.id})]
    assert isinstance(body, CompletionBody)
    fields = body.request_fields()
    echoes: list[str] = []
    reply = CompletionReply(body, gateway.model, model_info.end_token_ids, echoes)
    requests = [build_request(prompt, fields | {"request_id": reply.id}) for prompt in body.prompt]
    if body.echo:
        echoes += (each.prompt or model_info.tokenizer.decode(each.prompt_token_ids) for each in requests)
    return reply, requests


def _client_names(body: Body) -> dict[str, str]:
    """What this client called those fields of `Request` that it gave in another form."""
    names = {"prompt_token_ids": "prompt"}
    if body.response_format.type != "text":
        names["json_schema"] = "response_format"
    if isinstance(body, ChatBody):
        names["allowed_tools"] = "tool_choice"
        if body.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        if body.tools and body.grammar is None:
            names["grammar"] = "tools"
    return names


async def _respond(body: Body, reply: Reply, streams: Sequence[Stream], closing: ExitStack) -> Response:
    parts = aiter(streams[0]) if len(streams) == 1 else _interleaved([aiter(each) for each in streams], body.n)
    if not body.stream:
        whole = await read_whole(parts, *streams)
        if whole.size > LARGE_ANSWER:
            content = await asyncio.to_thread(lambda: large_json(reply.whole(whole)))
            return Response(content, media_type="application/json")
        return await asyncio.to_thread(lambda: JSONResponse(reply.whole(whole)))
    first = await anext(parts)  # until the first token, an error can still have its own status
    prompt_tokens = sum(len(stream.job.prompt) for stream in streams)

    async def events() -> AsyncIterator[str]:
        part: Answer | None = first
        try:
            while part is not None:
                if chunks := "".join(map(event, reply.chunks(part, prompt_tokens))):
                    yield chunks
                part = await anext(parts, None)
        except RequestError as error:
            yield event(describe(error, _client_names(body))[1])
        yield "data: [DONE]\n\n"

    return EventStream(events(), closing.pop_all().close)


async def _interleaved(streams: Sequence[AsyncIterator[Answer]], n: int) -> AsyncIterator[Answer]:
    """The streams of several prompts as one: choices numbered through, and the usage summed."""

    async def next_of(position: int) -> tuple[int, Answer | RequestError]:
        try:
            return position, await anext(streams[position])
        except RequestError as error:
            return position, error

    waiting = {asyncio.create_task(next_of(position)) for position in range(len(streams))}
    usages: list[tuple[int, ...]] = []
    try:
        while waiting:
            done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            for position, part in (task.result() for task in done):
                if isinstance(part, RequestError):
                    raise part
                if part.usage:
                    usages.append(astuple(part.usage))
                else:
                    waiting.add(asyncio.create_task(next_of(position)))
                total = Usage(*map(sum, zip(*usages, strict=True))) if len(usages) == len(streams) else None
                choices = [replace(choice, index=position * n + choice.index) for choice in part.choices]
                yield replace(part, choices=choices, usage=total)
    finally:
        for task in waiting:
            task.cancel()
