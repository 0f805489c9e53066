"""The attempts that wait for a worker."""

from collections import OrderedDict
from collections.abc import Iterator

from tandem.cluster.messages import Attempt


class RequestQueue:
    """Resumed attempts go first. The rest wait in buckets by prompt length, which are served round-robin.

    So a short prompt waits for at most one longer prompt per bucket, and no long one starves either.
    """

    def __init__(self) -> None:
        self._resumed: OrderedDict[str, Attempt] = OrderedDict()
        self._buckets: OrderedDict[int, OrderedDict[str, Attempt]] = OrderedDict()  # none is empty
        self._bucket_of: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._resumed) + len(self._bucket_of)

    def __iter__(self) -> Iterator[Attempt]:
        for bucket in (self._resumed, *self._buckets.values()):
            yield from bucket.values()

    def add(self, attempt: Attempt) -> None:
        if attempt.resumed:
            self._resumed[attempt.id] = attempt
        else:
            bucket = ((attempt.prompt_tokens // 128).bit_length() + 1) // 2  # under 128, 512, 2048...
            self._bucket_of[attempt.id] = bucket
            self._buckets.setdefault(bucket, OrderedDict())[attempt.id] = attempt

    def take(self, attempt: Attempt) -> None:
        """Remove the first attempt, and move its bucket to the back."""
        if attempt.id in self._bucket_of:
            self._buckets.move_to_end(self._bucket_of[attempt.id])
        self.discard(attempt.id)

    def discard(self, attempt_id: str) -> None:
        self._resumed.pop(attempt_id, None)
        if (bucket := self._bucket_of.pop(attempt_id, None)) is not None:
            del self._buckets[bucket][attempt_id]
            if not self._buckets[bucket]:
                del self._buckets[bucket]
