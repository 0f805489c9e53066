"""The routes of the Messages API."""

import fastapi
from fastapi.responses import JSONResponse, Response

from tandem.cluster.api.anthropic.bodies import CountBody, MessageBody
from tandem.cluster.api.anthropic.errors import as_body
from tandem.cluster.api.anthropic.replies import MessageReply
from tandem.cluster.api.http.exchange import Api, Exchange
from tandem.cluster.gateway.gateway import Gateway

KEY_HEADER = "x-api-key"


def routes(gateway: Gateway) -> fastapi.APIRouter:
    api = Api(gateway, fastapi.APIRouter(), "Anthropic", as_body, key_header=KEY_HEADER)

    @api.post("/v1/messages", MessageBody)
    async def create_message(exchange: Exchange[MessageBody]) -> Response:
        """Answers a conversation, or continues its last turn if that is the assistant's."""
        return await exchange.answer(MessageReply, streamed=exchange.body.stream)

    @api.post("/v1/messages/count_tokens", CountBody)
    async def count_tokens(exchange: Exchange[CountBody]) -> Response:
        """The tokens of the prompt, whether or not they fit the context."""
        return JSONResponse({"input_tokens": len(await exchange.tokenize())})

    api.refuse_below("/v1/messages", "this API has POST /v1/messages and POST /v1/messages/count_tokens")
    return api.router
