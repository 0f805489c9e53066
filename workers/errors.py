"""Every error that Tandem reports. A request's error carries the name of its gRPC status code."""

import reprlib
from typing import ClassVar

from pydantic import ValidationError


class TandemError(Exception):
    """The base of all errors whose message is meant for a person."""


class StartupError(TandemError):
    """A deployment or an engine cannot start. The message is one line that says what to change."""


class RequestError(TandemError):
    """One request has failed; the others go on."""

    code: ClassVar[str] = "INTERNAL"


class InvalidRequest(RequestError):
    """The request is at fault, and would fail again."""

    code = "INVALID_ARGUMENT"


class ProcessorError(RequestError):
    """A logits processor raised, or returned something that is not a row of logits."""


class Unimplemented(RequestError):
    """The request sets a field that this deployment's engine does not honour."""

    code = "UNIMPLEMENTED"


class Overloaded(RequestError):
    """The queue is full. Try again later."""

    code = "RESOURCE_EXHAUSTED"


class Unavailable(RequestError):
    """No worker, or no server, can answer now. Try again later."""

    code = "UNAVAILABLE"


class DeadlineExceeded(RequestError):
    """The request's deadline passed."""

    code = "DEADLINE_EXCEEDED"


class Unauthenticated(RequestError):
    """The API key is missing or wrong."""

    code = "UNAUTHENTICATED"


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80


def quote(value: object) -> str:
    """A user's value as one short line, safe to put in a message or a log."""
    return _SHORT.repr(value)


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


def explain(error: ValidationError, within: str = "") -> str:
    """The first faults that pydantic found, on one line: the field, the limit and the value."""
    faults = []
    for fault in error.errors(include_url=False)[:3]:
        parts = [str(p) if str(p).isalnum() or str(p).isidentifier() else quote(p) for p in fault["loc"]]
        field = ".".join(filter(None, [within, *(part[:80] for part in parts)]))
        text = fault["msg"].removeprefix("Value error, ")
        if parts and fault["type"] != "missing":
            text += f" (got {quote(fault['input'])})"
        faults.append(f"{field}: {text}" if field else text)
    return "; ".join(faults)
