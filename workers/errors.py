"""Every error that Tandem reports. A request's error carries the name of its gRPC status code."""

import re
import reprlib
from collections.abc import Collection
from typing import ClassVar, Self

from pydantic import ValidationError


class TandemError(Exception):
    """The base of all errors whose message is meant for a person."""


class StartupError(TandemError):
    """A deployment or an engine cannot start. The message is one line that says what to change."""


class RequestError(TandemError):
    """One request has failed; the others go on. `field` is the path of the field at fault, if one is."""

    code: ClassVar[str] = "INTERNAL"

    def __init__(self, detail: str = "", field: str = "") -> None:
        super().__init__(f"{field}: {detail}" if field else detail)
        self.detail, self.field = detail, field.partition(" (")[0]  # a remark may follow the path


class InvalidRequest(RequestError):
    """The request is at fault, and would fail again."""

    code = "INVALID_ARGUMENT"


class ContextLengthExceeded(InvalidRequest):
    """The prompt leaves no room for an answer."""


class UnknownModel(InvalidRequest):
    """The request names a model that is not served."""

    @classmethod
    def among(cls, served: Collection[str], name: str) -> Self:
        return cls(f"this server has only {', '.join(map(repr, served))} (got {quote(name)})", "model")


class FieldError(ValueError):
    """For a validator of a whole model, to which pydantic gives no field."""

    def __init__(self, detail: str, field: str) -> None:
        super().__init__(detail)
        self.field = field


class ProcessorError(RequestError):
    """A logits processor raised, or returned something that is not a row of logits."""


class Unimplemented(RequestError):
    """The request sets a field that this deployment's engine does not honour."""

    code = "UNIMPLEMENTED"


class ModelChanged(RequestError):
    """A stream cannot be resumed, because other weights have its model's name by now. Send the request anew."""

    code = "FAILED_PRECONDITION"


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


# What pydantic says of Python's types: the branch of a union in a path, and a class in a message.
_TYPE_TAG = re.compile(r"str|int|float|bool|constrained-\w+|[\w-]*\[.*\]")
_CLASS_NAME = re.compile(r" or instance of \w+| after validation")
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80


def quote(value: object) -> str:
    """A user's value as one short line, safe to put in a message or a log."""
    return _SHORT.repr(value)


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


def explain(error: ValidationError, within: str = "") -> str:
    """The first faults that pydantic found, on one line: the field, the limit and the value."""
    return "; ".join(f"{field}: {text}" if field else text for field, text in _faults(error, within))


def invalid(error: ValidationError) -> InvalidRequest:
    """The same as an error that carries the first fault's field."""
    field = _faults(error, "")[0][0]
    return InvalidRequest(explain(error).removeprefix(f"{field}: "), field)


def _faults(error: ValidationError, within: str) -> list[tuple[str, str]]:
    faults = []
    for fault in error.errors(include_url=False)[:3]:
        is_key = fault["type"] == "extra_forbidden"
        path = [p for p in fault["loc"] if (is_key and p is fault["loc"][-1]) or not _TYPE_TAG.fullmatch(str(p))]
        parts = [str(p) if str(p).isalnum() or str(p).isidentifier() else quote(p) for p in path]
        text = _CLASS_NAME.sub("", fault["msg"].removeprefix("Value error, ")).replace("Tuple should", "List should")
        if isinstance(cause := fault.get("ctx", {}).get("error"), FieldError):
            parts.append(cause.field)
        elif parts and fault["type"] != "missing":
            text += f" (got {quote(fault['input'])})"
        faults.append(
            (
                ".".join(filter(None, [within, *(part[:80] for part in parts)])),
                text.replace("valid tuple", "valid list"),
            )
        )
    return faults
