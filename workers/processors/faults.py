"""Turns an exception from a processor into an error that ends only its own request."""

import logging
import threading
import traceback

from tandem.workers.errors import InvalidRequest, ProcessorError, RequestError

log = logging.getLogger(__name__)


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
    if not quiet:
        # Only the frames are logged raw: the exception's message may hold a client's text, with line breaks.
        log.warning("processor %r raised %s\n%s", name, cause, "".join(traceback.format_tb(error.__traceback__)))
    return ProcessorError(f"processor {name!r} raised {cause}")
