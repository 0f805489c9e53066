"""The total size of the request bodies that one gateway holds, through either port."""

import gc
from typing import Self

from tandem.workers import limits
from tandem.workers.errors import DeadlineExceeded, Overloaded

SMALL_BODY_BYTES = 64 * 2**10
LARGE_SHARE = 0.75  # of the total, that larger bodies may fill: the rest keeps ordinary requests coming
VALUE_BYTES = 32  # added for each value of a larger body, which parsing makes an object of its own
COLLECT_AFTER_BYTES = 32 * 2**20


class ReadTimeout(DeadlineExceeded):
    def __init__(self) -> None:
        super().__init__(f"the request must arrive whole within {limits.MAX_READ_SECONDS} s")


class BodyBudget:
    def __init__(self) -> None:
        self.used = 0
        self._uncollected = 0

    def hold(self) -> "Held":
        return Held(self)

    def release(self, size: int) -> None:
        """A request that failed stays in a reference cycle, through its traceback, until the garbage collector runs.

        Python starts that by the number of new containers and not by their size, so large requests would pile up.
        """
        self.used -= size
        self._uncollected += size if size > SMALL_BODY_BYTES else 0
        if self._uncollected >= COLLECT_AFTER_BYTES:
            self._uncollected = 0
            gc.collect()


class Held:
    """One request's part, from its first byte to the end of its answer: what it is parsed into lives that long."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self.size = 0

    def resize(self, size: int) -> None:
        """If the total has no room for the growth, it frees this part for the others and raises `Overloaded`."""
        used = self._budget.used - self.size + size
        most = int(limits.MAX_HELD_BODY_BYTES * (LARGE_SHARE if size > SMALL_BODY_BYTES else 1))
        if size > self.size and used > most:
            self._release()
            raise Overloaded(f"this server holds at most {most} bytes of such requests at once: try again later")
        self._budget.used, self.size = used, size

    def add_values(self, count: int) -> None:
        """Call it once a larger body is whole, before it is parsed. Raises `Overloaded` as `resize` does."""
        self.resize(self.size + count * VALUE_BYTES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def _release(self) -> None:
        size, self.size = self.size, 0
        self._budget.release(size)


def write_seconds(body_bytes: int) -> float | None:
    """How long one write of an answer may take. A client that never reads must not hold a large part for ever."""
    return limits.MAX_UNREAD_SECONDS + 1 if body_bytes > SMALL_BODY_BYTES else None
