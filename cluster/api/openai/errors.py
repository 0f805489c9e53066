"""Tandem's errors in OpenAI's shape, with its status codes."""

import re
from collections.abc import Mapping
from typing import Any

from fastapi.responses import JSONResponse

from tandem.cluster.gateway.body_budget import ReadTimeout
from tandem.workers.errors import ContextLengthExceeded, InvalidRequest, RequestError


class UnknownModel(InvalidRequest):
    """The request names another model than the one that is served."""


class Unsupported(InvalidRequest):
    """The request has a parameter that could change the answer, and that Tandem lacks."""


class TooLarge(InvalidRequest):
    """The body is longer than any request may be."""


class NotJson(InvalidRequest):
    """The body is not declared to be JSON. Any web page may send such a request to a port on loopback."""


_CLIENT = "invalid_request_error"
# Status, type and code. SDKs retry 429 and 5xx, so a field that the engine lacks is 400, not 501.
_BY_CLASS: dict[type[RequestError], tuple[int, str, str]] = {
    UnknownModel: (404, _CLIENT, "model_not_found"),
    ReadTimeout: (408, _CLIENT, "request_timeout"),
    ContextLengthExceeded: (400, _CLIENT, "context_length_exceeded"),
    Unsupported: (400, _CLIENT, "unsupported_parameter"),
    TooLarge: (413, _CLIENT, "request_too_large"),
    NotJson: (415, _CLIENT, "unsupported_media_type"),
}
_BY_CODE = {
    "INVALID_ARGUMENT": (400, _CLIENT, "invalid_value"),
    "UNIMPLEMENTED": (400, _CLIENT, "unsupported_parameter"),
    "UNAUTHENTICATED": (401, _CLIENT, "invalid_api_key"),
    "RESOURCE_EXHAUSTED": (429, "rate_limit_error", "rate_limit_exceeded"),
    "INTERNAL": (500, "server_error", "internal_error"),
    "UNAVAILABLE": (503, "server_error", "unavailable"),
    "DEADLINE_EXCEEDED": (504, "server_error", "timeout"),
}
_HEADERS = {
    408: {"Connection": "close"},
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
# Where OpenAI nests what `Request` does not.
_NESTED = re.compile(
    r"^(tools\.\d+|messages\.\d+\.tool_calls\.\d+)\.(name|description|parameters|arguments)(?:_json)?$"
)


def describe(error: RequestError, names: Mapping[str, str] = {}) -> tuple[int, dict[str, Any]]:
    """The status and the body. `names` says what the client called the fields of `Request`."""
    status, kind, code = _BY_CLASS.get(type(error)) or _BY_CODE.get(error.code, _BY_CODE["INTERNAL"])
    if status >= 500 or not error.field:
        return status, error_body(str(error), kind, code)
    head, dot, rest = _NESTED.sub(r"\1.function.\2", error.field).partition(".")
    param = names.get(head, head) + dot + rest
    return status, error_body(param + str(error).removeprefix(error.field), kind, code, param)


def error_body(message: str, kind: str = _CLIENT, code: str | None = None, param: str | None = None) -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: RequestError, names: Mapping[str, str] = {}) -> JSONResponse:
    status, body = describe(error, names)
    return JSONResponse(body, status, _HEADERS.get(status))
