"""Tandem's errors in OpenAI's shape."""

import re
from typing import Any

from fastapi.responses import JSONResponse

from tandem.cluster.api.http.errors import HEADERS, Unsupported, status_of
from tandem.workers.errors import ContextLengthExceeded, RequestError, Unimplemented, UnknownModel

_CLIENT = "invalid_request_error"
_CODE_BY_CLASS: dict[type[RequestError], str] = {
    UnknownModel: "model_not_found",
    ContextLengthExceeded: "context_length_exceeded",
    Unsupported: "unsupported_parameter",
    Unimplemented: "unsupported_parameter",
}
_TYPE_AND_CODE = {
    400: (_CLIENT, "invalid_value"),
    401: (_CLIENT, "invalid_api_key"),
    404: (_CLIENT, "not_found"),
    408: (_CLIENT, "request_timeout"),
    413: (_CLIENT, "request_too_large"),
    415: (_CLIENT, "unsupported_media_type"),
    429: ("rate_limit_error", "rate_limit_exceeded"),
    500: ("server_error", "internal_error"),
    503: ("server_error", "unavailable"),
    504: ("server_error", "timeout"),
}
# Where chat completions nest what `Request` does not.
_NESTED = re.compile(
    r"^(tools\.\d+|messages\.\d+\.tool_calls\.\d+)\.(name|description|parameters|arguments)(?:_json)?$"
)


def as_body(error: RequestError) -> dict[str, Any]:
    status = status_of(error)
    kind, code = _TYPE_AND_CODE[status]
    param = error.field if status < 500 and error.field else None
    return error_body(str(error), kind, _CODE_BY_CLASS.get(type(error), code), param)


def describe(error: RequestError) -> tuple[int, dict[str, Any]]:
    """The status and the body, for completions."""
    body = as_body(error)
    if body["error"]["param"]:
        param = _NESTED.sub(r"\1.function.\2", error.field)
        body["error"] |= {"param": param, "message": param + str(error).removeprefix(error.field)}
    return status_of(error), body


def error_body(message: str, kind: str = _CLIENT, code: str | None = None, param: str | None = None) -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: RequestError) -> JSONResponse:
    status, body = describe(error)
    return JSONResponse(body, status, HEADERS.get(status))
