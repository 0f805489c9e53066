"""An error's HTTP status, and its field under the name that the client knows. Each API has its own shape for it."""

from collections.abc import Mapping

from tandem.cluster.gateway.body_budget import ReadTimeout
from tandem.workers.errors import InvalidRequest, RequestError, UnknownModel


class NotFound(InvalidRequest):
    """The request names something that this server does not have."""


class Unsupported(InvalidRequest):
    """The request has a parameter that could change the answer, and that Tandem lacks."""


class TooLarge(InvalidRequest):
    """The body is longer than any request may be."""


class NotJson(InvalidRequest):
    """The body is not declared to be JSON. Any web page may send such a request to a port on loopback."""


_BY_CLASS = {NotFound: 404, UnknownModel: 404, ReadTimeout: 408, TooLarge: 413, NotJson: 415}
# SDKs retry 429 and 5xx, so a field that the engine lacks is 400, not 501.
_BY_CODE = {
    "INVALID_ARGUMENT": 400,
    "UNIMPLEMENTED": 400,
    "UNAUTHENTICATED": 401,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def status_of(error: RequestError) -> int:
    return _BY_CLASS.get(type(error)) or _BY_CODE.get(error.code, 500)


def renamed(error: RequestError, names: Mapping[str, str]) -> RequestError:
    """`names` maps paths in `Request` to paths in the body. The longest that fits applies, and keeps an index."""
    steps = error.field.split(".")
    for length in range(len(steps), 0, -1):
        if name := names.get(".".join(steps[:length])):
            index = [step for step in steps[length : length + 1] if step.isdigit()]
            field = ".".join([name, *index])
            error.field, error.args = field, (field + str(error).removeprefix(error.field),)
            break
    return error
