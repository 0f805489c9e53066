"""The total size of the request bodies that one gateway holds, through either port."""

from typing import Self

from tandem.workers import limits
from tandem.workers.errors import DeadlineExceeded, Overloaded

SMALL_BODY_BYTES = 64 * 2**10
LARGE_SHARE = 0.75  # of the total, that larger bodies may fill: the rest keeps ordinary requests coming


class ReadTimeout(DeadlineExceeded):
    def __init__(self) -> None:
        super().__init__(f"the request must arrive whole within {limits.MAX_READ_SECONDS} s")


class BodyBudget:
    def __init__(self) -> None:
        self.used = 0

    def hold(self) -> "Held":
        return Held(self)


class Held:
    """One request's part, from its first byte to the end of its answer: what it is parsed into lives that long."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self.size = 0

    def resize(self, size: int) -> None:
        """Raises `Overloaded` if the total has no room for the growth."""
        used = self._budget.used - self.size + size
        most = int(limits.MAX_HELD_BODY_BYTES * (LARGE_SHARE if size > SMALL_BODY_BYTES else 1))
        if size > self.size and used > most:
            raise Overloaded(f"this server holds at most {most} bytes of such requests at once: try again later")
        self._budget.used, self.size = used, size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)


def write_seconds(body_bytes: int) -> float | None:
    """How long one write of an answer may take. A client that never reads must not hold a large part for ever."""
    return limits.MAX_UNREAD_SECONDS + 1 if body_bytes > SMALL_BODY_BYTES else None
