"""`/tokenize` and `/detokenize`, in the shapes that vLLM gives them beside OpenAI's API."""

from collections.abc import Sequence
from typing import Annotated, Any

import fastapi
from fastapi.responses import Response
from pydantic import Field, SkipValidation, ValidationError

from tandem.cluster.api.http.bodies import Body, Json, Names, with_fields
from tandem.cluster.api.http.exchange import Api, Exchange
from tandem.cluster.api.http.transport import large_json, write_in_thread
from tandem.cluster.api.openai.bodies import ChatBody, ChatMessage, Tool
from tandem.cluster.api.openai.errors import describe
from tandem.cluster.gateway.gateway import Gateway
from tandem.workers import limits
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.errors import InvalidRequest, invalid
from tandem.workers.request import TEMPLATE_FIELDS, TokenId

_OF_CHAT = ("messages", "tools", "tool_choice", "response_format", *TEMPLATE_FIELDS)
_TemplateFields: Any = with_fields(Body, TEMPLATE_FIELDS)


class TokenizeBody(_TemplateFields, Body):
    """`ChatBody` validates a conversation, so that it is read as a chat completion reads it."""

    neutral = {"return_token_strs": (False,)}
    hints = {"content": "use prompt", "add_special": "use add_special_tokens"}

    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: SkipValidation[list[ChatMessage] | None] = None
    tools: SkipValidation[list[Tool] | None] = None
    tool_choice: SkipValidation[str | Json | None] = None
    response_format: SkipValidation[Json | None] = None

    def request_fields(self, names: Names) -> Json | None:
        chat = {name: getattr(self, name) for name in _OF_CHAT if name in self.model_fields_set}
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest(f"set exactly one of prompt, messages (got {'both' if self.messages else 'none'})")
        if self.prompt is not None:
            if chat:
                raise InvalidRequest("needs messages, as a prompt has no chat template", next(iter(chat)))
            return {"prompt": self.prompt, "add_special_tokens": self.add_special_tokens} if self.prompt else None
        try:
            body = ChatBody.model_validate(chat)
        except ValidationError as error:
            raise invalid(error) from None
        names["allowed_tools"] = "tool_choice"
        return body.request_fields() | {"add_special_tokens": self.add_special_tokens}


class DetokenizeBody(Body):
    tokens: Annotated[list[TokenId], Field(fail_fast=True)]


def routes(gateway: Gateway) -> fastapi.APIRouter:
    api = Api(gateway, fastapi.APIRouter(), "Tokens", lambda error: describe(error)[1])

    @api.post("/tokenize", TokenizeBody)
    async def tokenize(exchange: Exchange[TokenizeBody]) -> Response:
        """The ids that the model would be given, whether or not they fit the context."""
        ids = await exchange.tokenize()
        reply = {"tokens": ids, "count": len(ids), "max_model_len": exchange.model.preprocessor.max_context}
        return Response(await write_in_thread(len(ids), lambda: large_json(reply)), media_type="application/json")

    @api.post("/detokenize", DetokenizeBody)
    async def detokenize(exchange: Exchange[DetokenizeBody]) -> Response:
        """The text of token ids, with the names of special tokens."""
        ids, model_info = exchange.body.tokens, exchange.model.preprocessor.model_info
        with gateway.counting_refusals():
            content = await exchange.in_thread(lambda: large_json({"prompt": decode(ids, model_info)}))
        return Response(content, media_type="application/json")

    return api.router


def decode(ids: Sequence[int], model_info: ModelInfo) -> str:
    """Token by token: the tokenizer's own `decode` would hold the GIL throughout, and has no bound on its result."""
    if ids and max(ids) >= model_info.vocab_size:
        text = f"a token id must be below the vocabulary's size, {model_info.vocab_size} (got {max(ids)})"
        raise InvalidRequest(text, "tokens")
    pieces = [model_info.token_bytes.token(token) for token in ids]
    if (size := sum(map(len, pieces))) > limits.MAX_MESSAGE_BYTES:
        raise InvalidRequest(f"must stand for at most {limits.MAX_MESSAGE_BYTES} bytes (got {size})", "tokens")
    text = b"".join(pieces).decode(errors="replace")
    return text.removeprefix(" ") if model_info.token_bytes.adds_prefix_space else text
