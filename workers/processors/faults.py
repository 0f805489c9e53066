"""What a plugin's code raised, as the error of its own request."""

import logging
import threading
import traceback

from tandem.workers.errors import InvalidRequest, ProcessorError, RequestError

log = logging.getLogger(__name__)


def describe(error: BaseException) -> str:
    """The exception on one printable line. A person's Ctrl-C is no fault of a plugin's, and goes on its way."""
    if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
        raise error
    try:
        text = " ".join(str(error)[:300].split())
    except Exception:
        text = ""
    text = "".join(char if char.isprintable() else "?" for char in text)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def blame(name: str, error: BaseException, *, quiet: bool = False) -> RequestError:
    """A plugin that raises `InvalidRequest` says that the client is at fault. Anything else is its own."""
    cause = describe(error)
    if isinstance(error, InvalidRequest):
        return InvalidRequest(f"processor {name!r}: {cause.partition(': ')[2]}")
    if not quiet:
        # The frames alone: the exception's own text may hold a client's, with line breaks.
        log.warning("processor %r raised %s\n%s", name, cause, "".join(traceback.format_tb(error.__traceback__)))
    return ProcessorError(f"processor {name!r} raised {cause}")
