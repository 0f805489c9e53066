"""The routes of the Responses API."""

import fastapi
from fastapi.responses import JSONResponse, Response

from tandem.cluster.api.http.exchange import Api, Exchange
from tandem.cluster.api.openai.errors import as_body
from tandem.cluster.api.openai.responses.bodies import CountBody, ResponseBody
from tandem.cluster.api.openai.responses.replies import ResponseReply
from tandem.cluster.gateway.gateway import Gateway


def routes(gateway: Gateway) -> fastapi.APIRouter:
    api = Api(gateway, fastapi.APIRouter(), "OpenAI", as_body)

    @api.post("/v1/responses", ResponseBody)
    async def create_response(exchange: Exchange[ResponseBody]) -> Response:
        """Answers a conversation. Nothing is stored."""
        return await exchange.answer(ResponseReply, streamed=exchange.body.stream)

    @api.post("/v1/responses/input_tokens", CountBody)
    async def count_input_tokens(exchange: Exchange[CountBody]) -> Response:
        """The tokens of the prompt, whether or not they fit the context."""
        return JSONResponse({"object": "response.input_tokens", "input_tokens": len(await exchange.tokenize())})

    api.refuse_below("/v1/responses", "Tandem stores no response, so keep the reply to POST /v1/responses")
    return api.router
