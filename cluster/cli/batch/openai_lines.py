"""A line of OpenAI's Batch API, and its result. Bodies and replies are those of the HTTP routes."""

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from tandem.cluster.answer import Answer, join
from tandem.cluster.api.http.bodies import Json
from tandem.cluster.api.http.errors import Unsupported, renamed
from tandem.cluster.api.openai.bodies import Body, ChatBody, CompletionBody
from tandem.cluster.api.openai.errors import describe
from tandem.cluster.api.openai.replies import Prompt, renumbered, reply_to
from tandem.cluster.cli.batch.files import Line
from tandem.workers.errors import InvalidRequest, RequestError, Unauthenticated, Unavailable, quote
from tandem.workers.request import Request

BODIES: dict[str, type[Body]] = {"/v1/chat/completions": ChatBody, "/v1/completions": CompletionBody}

Send = Callable[[Request], Awaitable[Answer]]


async def outcome(line: Line, defaults: Mapping[str, Any], model: str, send: Send) -> Json:
    """A request that fails has both its `response` and an `error`, since readers look at one or the other."""
    names: dict[str, str] = {}
    request_id, error = f"batch_req_{line.key}", None
    try:
        status, reply = 200, await _reply(_body(line), names, defaults, model, send)
    except (Unavailable, Unauthenticated):
        raise
    except RequestError as failure:
        status, reply = describe(renamed(failure, names))
        error = {key: reply["error"][key] for key in ("code", "message")}
    response = {"status_code": status, "request_id": reply.get("id", request_id), "body": reply}
    return {"id": request_id, "custom_id": line.custom_id, "response": response, "error": error}


def _body(line: Line) -> Body:
    if line.fault:
        raise InvalidRequest(line.fault)
    method, url, fields = line.fields.get("method", "POST"), line.fields.get("url"), line.fields.get("body")
    if unknown := line.fields.keys() - {"custom_id", "method", "url", "body"}:
        raise InvalidRequest(f"has {quote(min(unknown))} beside custom_id: put the request in body, and name its url")
    if line.custom_id is None:
        raise InvalidRequest(
            f"must be a text that is not empty (got {quote(line.fields.get('custom_id'))})", "custom_id"
        )
    if method != "POST":
        raise InvalidRequest(f"must be 'POST' (got {quote(method)})", "method")
    if not isinstance(url, str) or url not in BODIES:
        raise Unsupported(f"must be {' or '.join(BODIES)} (got {quote(url)})", "url")
    if not isinstance(fields, dict):
        raise InvalidRequest(f"must be a JSON object (got {quote(fields)})", "body")
    body = BODIES[url].read(json.dumps(fields).encode())
    if body.stream:
        raise Unsupported("a batch has only whole answers", "stream")
    return body


async def _reply(body: Body, names: dict[str, str], defaults: Mapping[str, Any], model: str, send: Send) -> Json:
    reply, answers, prompts = reply_to(body, body.model or model, None), [], []
    for request in body.requests(names, defaults):
        echo = body.known_echo(request)
        if (echo is None or body.return_token_ids) and request.prompt_logprobs is None:
            request = request.model_copy(update={"prompt_logprobs": 0})  # there is no tokenizer here
        answers.append(await send(request))
        scores = answers[-1].choices[0].prompt_logprobs
        echo = b"".join(entry.token for entry in scores).decode(errors="replace") if echo is None else echo
        prompts.append(Prompt([entry.token_id for entry in scores], echo))
    reply.begin(prompts)
    usages = [answer.usage for answer in answers if answer.usage]
    return reply.whole(join(renumbered(answer, index * body.n, usages) for index, answer in enumerate(answers)))
