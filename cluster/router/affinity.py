"""Prefix-aware routing: an estimate of each worker's prefix cache. An error costs a prefill, never a wrong token."""

from collections import OrderedDict
from collections.abc import Sequence
from zlib import crc32

BLOCK_TOKENS = 32
MAX_BLOCKS = 16_384


def prefix_hashes(prompt: Sequence[int], salt: str = "") -> tuple[int, ...]:
    """One chained hash per whole block. Python hashes tuples of integers alike in every process."""
    hashes = [crc32(salt.encode())]
    for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], *prompt[end - BLOCK_TOKENS : end])))
    return tuple(hashes[1:])


class PrefixIndex:
    """The prompts that one worker was sent most recently."""

    def __init__(self) -> None:
        self._seen: OrderedDict[int, None] = OrderedDict()

    def add(self, hashes: Sequence[int]) -> None:
        for block in reversed(hashes):  # so that a prompt is evicted from its end, as in the real cache
            self._seen[block] = None
            self._seen.move_to_end(block)
        while len(self._seen) > MAX_BLOCKS:
            self._seen.popitem(last=False)

    def cached_tokens(self, hashes: Sequence[int]) -> int:
        return BLOCK_TOKENS * next((i for i, block in enumerate(hashes) if block not in self._seen), len(hashes))
