"""`/v1/models`, which OpenAI's and Anthropic's APIs both have, each in a shape of its own."""

from datetime import UTC, datetime
from typing import Any

import fastapi
from fastapi.responses import JSONResponse, Response

from tandem.cluster.api.anthropic import errors as anthropic_errors
from tandem.cluster.api.anthropic.routes import KEY_HEADER
from tandem.cluster.api.http.exchange import Api
from tandem.cluster.api.openai import errors as openai_errors
from tandem.cluster.gateway.gateway import Gateway
from tandem.cluster.gateway.served_model import ServedModel
from tandem.workers.errors import RequestError


def routes(gateway: Gateway) -> fastapi.APIRouter:
    router = fastapi.APIRouter()
    openai = Api(gateway, router, "OpenAI", openai_errors.as_body, KEY_HEADER)
    anthropic = Api(gateway, router, "Anthropic", anthropic_errors.as_body, KEY_HEADER)
    keyed: dict[str, Any] = {"dependencies": openai.declared_keys(), "tags": [openai.name, anthropic.name]}

    def reply(http: fastapi.Request, name: str | None) -> Response:
        api = anthropic if "anthropic-version" in http.headers else openai
        try:
            api.authorize(http)
            models = [gateway.model(name)] if name else gateway.served()
        except RequestError as error:
            return api.refusal(error)
        entries = [_as_anthropic(model) if api is anthropic else _as_openai(model) for model in models]
        if name:
            return JSONResponse(entries[0])
        if api is anthropic:
            page = {"has_more": False, "first_id": models[0].name, "last_id": models[-1].name}
            return JSONResponse(page | {"data": entries})
        return JSONResponse({"object": "list", "data": entries})

    @router.get("/models", **keyed)
    @router.get("/v1/models", **keyed)
    async def list_models(http: fastapi.Request) -> Response:
        """In Anthropic's shape if the request has the header `anthropic-version`, else in OpenAI's."""
        return reply(http, None)

    @router.get("/v1/models/{model:path}", **keyed)
    async def retrieve_model(http: fastapi.Request, model: str) -> Response:
        return reply(http, model)

    return router


def _as_openai(model: ServedModel) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "tandem",
        "max_model_len": model.preprocessor.max_context,
    }


def _as_anthropic(model: ServedModel) -> dict[str, Any]:
    return {
        "id": model.name,
        "type": "model",
        "display_name": model.name,
        "lifecycle": "active",
        "max_input_tokens": model.preprocessor.max_context,
        "created_at": datetime.fromtimestamp(model.created, UTC).isoformat(),
    }
