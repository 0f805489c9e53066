"""Turns an exception from a processor into an error that ends only its own request."""

import logging
import threading
import traceback

import torch

from tandem.workers.errors import InvalidRequest, Overloaded, ProcessorError, RequestError

log = logging.getLogger(__name__)

_logged: set[tuple[str, str, type]] = set()


class ProcessorOutOfMemory(Overloaded):
    """The device's memory ran out inside a processor. The engine tries the row again in a smaller step, if it can."""


def describe(error: BaseException) -> str:
    """The exception on one printable line. Ctrl-C on the main thread is raised again: no processor caused it."""
    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
        raise error
    try:
        text = " ".join(str(error)[:300].split())
    except Exception:
        text = ""
    text = "".join(char if char.isprintable() else "?" for char in text)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def to_request_error(name: str, error: BaseException, *, quiet: bool = False) -> RequestError:
    """`InvalidRequest` from a processor stays a client error. Anything else becomes a `ProcessorError`."""
    cause = describe(error)
    if isinstance(error, InvalidRequest):
        return InvalidRequest(f"processor {name!r}: {cause.partition(': ')[2]}")
    if isinstance(error, torch.OutOfMemoryError):
        return ProcessorOutOfMemory(f"the GPU ran out of memory in processor {name!r}: try again")
    if quiet:
        log_survived(name, "on a proposal", error)
    else:
        log.warning("processor %r raised %s\n%s", name, cause, _frames(error))
    return ProcessorError(f"processor {name!r} raised {cause}")


def log_survived(name: str, where: str, error: BaseException) -> None:
    """Log an exception that costs only speed. It may recur in every step, so each kind is a warning only once."""
    cause, kind = describe(error), (name, where, type(error))
    level = logging.DEBUG if kind in _logged else logging.WARNING
    _logged.add(kind)
    if log.isEnabledFor(level):
        log.log(level, "processor %r raised %s %s, which costs speed\n%s", name, cause, where, _frames(error))


def _frames(error: BaseException) -> str:
    """Only the frames are logged raw: the exception's message may hold a client's text, with line breaks."""
    return "".join(traceback.format_tb(error.__traceback__))
