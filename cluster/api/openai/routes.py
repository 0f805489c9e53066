"""OpenAI's HTTP API. It turns a body into the one `Request`, and the gateway's answer into OpenAI's shapes."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any

import fastapi
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from tandem.cluster.answer import LARGE_ANSWER, Answer, Usage
from tandem.cluster.api.http.errors import renamed
from tandem.cluster.api.http.exchange import Api, Exchange
from tandem.cluster.api.http.transport import event, large_json, write_in_thread
from tandem.cluster.api.openai.bodies import Body, ChatBody, CompletionBody
from tandem.cluster.api.openai.errors import describe, error_body, error_response
from tandem.cluster.api.openai.replies import Prompt, Reply, renumbered, reply_to
from tandem.cluster.api.openai.tokens import decode
from tandem.cluster.gateway.gateway import Gateway
from tandem.cluster.gateway.served_model import ServedModel
from tandem.cluster.gateway.stream import Stream, read_whole
from tandem.workers.errors import RequestError, quote


def routes(gateway: Gateway) -> fastapi.APIRouter:
    router = fastapi.APIRouter()
    api = Api(gateway, router, "OpenAI", lambda error: describe(error)[1])

    async def create_chat_completion(exchange: Exchange[ChatBody]) -> Response:
        return await _complete(exchange)

    for path in ("/v1/chat/completions", "/chat/completions"):  # llama.cpp's clients may leave /v1 out
        api.post(path, ChatBody)(create_chat_completion)

    @api.post("/v1/completions", CompletionBody)
    async def create_completion(exchange: Exchange[CompletionBody]) -> Response:
        return await _complete(exchange)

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


async def _complete(exchange: Exchange[Any]) -> Response:
    body, model, streams = exchange.body, exchange.model, await exchange.open()
    reply = reply_to(body, model.name, model.preprocessor.model_info.end_token_ids)
    try:
        prompts = (_prompt(model, body, stream) for stream in streams)
        reply.begin(await asyncio.to_thread(list, prompts) if body.echo else list(prompts))
    except RequestError as error:
        for stream in streams:
            stream.close(error.code)
        raise
    parts = aiter(streams[0]) if len(streams) == 1 else _interleaved([aiter(each) for each in streams], body.n)
    if not body.stream:
        whole = await read_whole(parts, *streams)
        if (size := reply.size(whole)) > LARGE_ANSWER:
            content = await write_in_thread(size, lambda: large_json(reply.whole(whole)))
            return Response(content, media_type="application/json")
        return await asyncio.to_thread(lambda: JSONResponse(reply.whole(whole)))
    first = await anext(parts)  # until the first piece, an error can still have its own status
    prompt_tokens = sum(len(stream.job.prompt) for stream in streams)

    async def events() -> AsyncIterator[str]:
        part: Answer | None = first
        try:
            while part is not None:
                if (size := reply.size(part)) > LARGE_ANSWER:
                    chunks = await write_in_thread(size, partial(_large_events, reply, part, prompt_tokens))
                else:
                    chunks = "".join(map(event, reply.chunks(part, prompt_tokens)))
                if chunks:
                    yield chunks
                part = await anext(parts, None)
        except RequestError as error:
            yield event(describe(renamed(error, exchange.names))[1])
        yield "data: [DONE]\n\n"

    return exchange.event_stream(events())


def _prompt(model: ServedModel, body: Body, stream: Stream) -> Prompt:
    ids, echo = stream.job.prompt, body.known_echo(stream.job.request)
    return Prompt(ids, decode(ids, model.preprocessor.model_info) if echo is None else echo)


def _large_events(reply: Reply, part: Answer, prompt_tokens: int) -> str:
    return "".join(f"data: {large_json(chunk).decode()}\n\n" for chunk in reply.chunks(part, prompt_tokens))


async def _interleaved(streams: Sequence[AsyncIterator[Answer]], n: int) -> AsyncIterator[Answer]:
    """The streams of several prompts as one: choices numbered through, and the usage summed."""

    async def next_of(position: int) -> tuple[int, Answer | RequestError]:
        try:
            return position, await anext(streams[position])
        except RequestError as error:
            return position, error

    waiting = {asyncio.create_task(next_of(position)) for position in range(len(streams))}
    usages: list[Usage] = []
    try:
        while waiting:
            done, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            for position, part in (task.result() for task in done):
                if isinstance(part, RequestError):
                    raise part
                if part.usage:
                    usages.append(part.usage)
                else:
                    waiting.add(asyncio.create_task(next_of(position)))
                yield renumbered(part, position * n, usages if len(usages) == len(streams) else ())
    finally:
        for task in waiting:
            task.cancel()
