"""`/v1/models`, which OpenAI's and Anthropic's APIs both have, each in a shape of its own."""

import time
from datetime import UTC, datetime
from typing import Any

import fastapi
from fastapi.responses import JSONResponse, Response

from tandem.cluster.api.anthropic import errors as anthropic_errors
from tandem.cluster.api.anthropic.routes import KEY_HEADER
from tandem.cluster.api.http.exchange import Api, check_model
from tandem.cluster.api.openai import errors as openai_errors
from tandem.cluster.gateway.gateway import Gateway
from tandem.workers.errors import RequestError


def routes(gateway: Gateway) -> fastapi.APIRouter:
    router, started = fastapi.APIRouter(), int(time.time())
    openai = Api(gateway, router, "OpenAI", openai_errors.as_body, KEY_HEADER)
    anthropic = Api(gateway, router, "Anthropic", anthropic_errors.as_body, KEY_HEADER)
    keyed: dict[str, Any] = {"dependencies": openai.declared_keys(), "tags": [openai.name, anthropic.name]}

    def reply(http: fastapi.Request, name: str | None) -> Response:
        api = anthropic if "anthropic-version" in http.headers else openai
        try:
            api.authorize(http)
            check_model(gateway, name)
        except RequestError as error:
            return api.refusal(error)
        model, context = gateway.model, gateway.preprocessor.max_context
        about: dict[str, Any]
        page: dict[str, Any]
        if api is anthropic:
            about = {"type": "model", "display_name": model, "lifecycle": "active", "max_input_tokens": context}
            about["created_at"] = datetime.fromtimestamp(started, UTC).isoformat()
            page = {"has_more": False, "first_id": model, "last_id": model}
        else:
            about = {"object": "model", "created": started, "owned_by": "tandem", "max_model_len": context}
            page = {"object": "list"}
        about = {"id": model, **about}
        return JSONResponse(page | {"data": [about]} if name is None else about)

    @router.get("/models", **keyed)
    @router.get("/v1/models", **keyed)
    async def list_models(http: fastapi.Request) -> Response:
        """In Anthropic's shape if the request has the header `anthropic-version`, else in OpenAI's."""
        return reply(http, None)

    @router.get("/v1/models/{model:path}", **keyed)
    async def retrieve_model(http: fastapi.Request, model: str) -> Response:
        return reply(http, model)

    return router
