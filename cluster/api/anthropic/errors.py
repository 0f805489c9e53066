"""Tandem's errors in Anthropic's shape. It has no place for a field, so the message begins with it."""

from tandem.cluster.api.http.bodies import Json
from tandem.cluster.api.http.errors import status_of
from tandem.workers.errors import ContextLengthExceeded, RequestError, Unauthenticated

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def as_body(error: RequestError) -> Json:
    message = str(error)
    if isinstance(error, Unauthenticated):
        message = "the API key is missing or wrong: send it as 'x-api-key: KEY' or 'authorization: Bearer KEY'"
    elif isinstance(error, ContextLengthExceeded):  # clients look for these words, and then shorten the conversation
        message = f"{error.field}: prompt is too long: {error.detail}"
    about: Json = {"type": _TYPES.get(status_of(error), "invalid_request_error"), "message": message}
    if error.field == "thread":  # the SDK's tool runner asks for one, and at this code goes on without it
        about["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": about}
