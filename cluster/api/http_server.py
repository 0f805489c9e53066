"""The HTTP port: probes and metrics, which need no key, and the OpenAI and Anthropic APIs."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

import tandem
from tandem.cluster.api import model_routes
from tandem.cluster.api.anthropic import routes as anthropic_api
from tandem.cluster.api.bounded_reads import BoundedBodies
from tandem.cluster.api.http.discarding import DiscardingInTurns, Turns
from tandem.cluster.api.openai import routes as openai_api
from tandem.cluster.api.openai import tokens as tokens_api
from tandem.cluster.api.openai.responses import routes as responses_api
from tandem.cluster.api.ports import BACKLOG
from tandem.cluster.gateway.gateway import Gateway
from tandem.cluster.tasks import wait_for

KEEP_ALIVE_SECONDS = 75  # longer than the usual load balancer's, so that it never reuses a connection as it closes
_NOT_READY: dict[int | str, Any] = {404: {"description": "No such model"}, 503: {"description": "Not ready"}}


def make_app(gateway: Gateway) -> FastAPI:
    # The interactive pages are off: they would load scripts from another host.
    app = FastAPI(title="Tandem", version=tandem.__version__, docs_url=None, redoc_url=None)

    @app.get("/livez", response_class=PlainTextResponse)
    async def livez() -> Response:
        """The process runs. It says nothing of the workers, so that their failure restarts no gateway."""
        return PlainTextResponse("alive\n")

    @app.get("/readyz", response_class=PlainTextResponse, responses=_NOT_READY)
    async def readyz(model: str = "") -> Response:
        """A worker can answer, of that model if one is named, and this gateway is not shutting down."""
        if model and gateway.is_unknown(model):
            return PlainTextResponse("no such model\n", 404)
        ready = gateway.can_answer(model) if model else gateway.ready
        return PlainTextResponse("ready\n") if ready else PlainTextResponse("not ready\n", 503)

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(await gateway.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    app.add_middleware(BoundedBodies, budget=gateway.bodies)
    for api in (openai_api, responses_api, anthropic_api, model_routes, tokens_api):
        app.include_router(api.routes(gateway))
    openai_api.install(app, gateway)
    app.openapi = partial(_with_model_names, app.openapi, gateway)  # type: ignore[method-assign]
    return app


def _with_model_names(make_document: Callable[[], dict[str, Any]], gateway: Gateway) -> dict[str, Any]:
    """FastAPI makes the OpenAPI document once, and the models change."""
    document = make_document()
    for path in document["paths"].values():
        if body := path.get("post", {}).get("requestBody"):
            model = body["content"]["application/json"]["schema"]["properties"]["model"]
            model["enum"] = list(gateway.models or gateway.settings.served())
    return document


def with_cors(app: ASGIApp, origins: Sequence[str] | None) -> ASGIApp:
    """Around the whole app, so that a page can read an error too. The key travels in a header, so cookies stay off."""
    if not origins:
        return app
    return CORSMiddleware(app, origins, ["GET", "POST"], allow_headers=["*"], expose_headers=["Retry-After"])


class HttpServer(uvicorn.Server):
    """uvicorn on the gateway's loop, with signals left to the server."""

    def __init__(self, gateway: Gateway, listener: socket.socket) -> None:
        settings = gateway.settings
        config = uvicorn.Config(
            with_cors(make_app(gateway), settings.cors_origins),
            lifespan="off",
            http=partial(DiscardingInTurns, Turns()),  # type: ignore[arg-type]  # it is only called
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        super().__init__(config)
        self._closing = asyncio.Event()
        self._serving = asyncio.create_task(self.serve([listener]))

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second. Once is enough for the date header."""
        while not self._closing.is_set():
            await self.on_tick(0)
            await wait_for(self._closing, 1)

    async def stop(self, grace: float) -> None:
        self._closing.set()
        await asyncio.wait([self._serving], timeout=grace)
