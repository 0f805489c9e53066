"""The tokens of KV cache that a set of attempts needs in order to start."""

from bisect import bisect_left
from collections import Counter

from tandem.cluster.messages import Attempt
from tandem.cluster.router.affinity import BLOCK_TOKENS
from tandem.workers.protocol import BLOCK_SIZE


class Footprint:
    """A prefix that several prompts have is counted once, as the prefix cache holds it once."""

    def __init__(self) -> None:
        self.tokens = 0
        self._holders = Counter[int]()  # by prefix hash

    def more_for(self, attempt: Attempt) -> int:
        """What the attempt would add. The hashes are chained, so those that are held come first."""
        shared = bisect_left(attempt.prefixes, True, key=lambda block: block not in self._holders)
        return attempt.prompt_tokens - shared * BLOCK_TOKENS + attempt.output_tokens + attempt.choices * BLOCK_SIZE

    def add(self, attempt: Attempt) -> None:
        self.tokens += self.more_for(attempt)
        self._holders.update(attempt.prefixes)

    def remove(self, attempt: Attempt) -> None:
        for block in attempt.prefixes:
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
        self.tokens -= self.more_for(attempt)
