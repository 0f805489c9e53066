"""The attempts that wait for a worker."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from tandem.cluster.messages import Attempt


class Bucket(NamedTuple):
    resumed: bool
    tokens: int  # 0 under 128, 1 under 512, 2 under 2048...
    choices: int  # 0 for 1, 1 for 2, 2 up to 4...


class RequestQueue:
    """Attempts wait in buckets by their tokens and choices, which are served round-robin, the resumed ones first.

    So a small request waits for at most one larger request per bucket, and no large one starves either.
    """

    def __init__(self) -> None:
        self._buckets: OrderedDict[Bucket, OrderedDict[str, Attempt]] = OrderedDict()  # none is empty
        self._bucket_of: dict[str, Bucket] = {}

    def __len__(self) -> int:
        return len(self._bucket_of)

    def __iter__(self) -> Iterator[Attempt]:
        for bucket in self._buckets.values():
            yield from bucket.values()

    def heads(self) -> list[Attempt]:
        """The first attempt of each bucket, in the order in which they are due."""
        heads = (next(iter(bucket.values())) for bucket in self._buckets.values())
        return sorted(heads, key=lambda attempt: not attempt.resumed)

    def add(self, attempt: Attempt) -> None:
        tokens = (((attempt.prompt_tokens + attempt.output_tokens) // 128).bit_length() + 1) // 2
        bucket = self._bucket_of[attempt.id] = Bucket(attempt.resumed, tokens, (attempt.choices - 1).bit_length())
        self._buckets.setdefault(bucket, OrderedDict())[attempt.id] = attempt

    def take(self, attempt: Attempt) -> None:
        """Remove one of the heads, and move its bucket to the back."""
        self._buckets.move_to_end(self._bucket_of[attempt.id])
        self.discard(attempt.id)

    def discard(self, attempt_id: str) -> None:
        if (bucket := self._bucket_of.pop(attempt_id, None)) is not None:
            del self._buckets[bucket][attempt_id]
            if not self._buckets[bucket]:
                del self._buckets[bucket]
