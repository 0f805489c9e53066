"""A guess at what each worker's prefix cache holds. A wrong guess costs a prefill, never a wrong token."""

from collections import OrderedDict
from collections.abc import Sequence

BLOCK_TOKENS = 32
REMEMBERED_BLOCKS = 16_384


def prefix_hashes(prompt: Sequence[int]) -> tuple[int, ...]:
    """One chained hash per whole block. Python hashes tuples of integers alike in every process."""
    hashes = [0]
    for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], *prompt[end - BLOCK_TOKENS : end])))
    return tuple(hashes[1:])


class Prefixes:
    """The prompts that one worker was sent most recently."""

    def __init__(self) -> None:
        self._seen: OrderedDict[int, None] = OrderedDict()

    def remember(self, hashes: Sequence[int]) -> None:
        for block in reversed(hashes):  # so that a prompt is forgotten from its end, as a cache evicts it
            self._seen[block] = None
            self._seen.move_to_end(block)
        while len(self._seen) > REMEMBERED_BLOCKS:
            self._seen.popitem(last=False)

    def cached_tokens(self, hashes: Sequence[int]) -> int:
        return BLOCK_TOKENS * next((i for i, block in enumerate(hashes) if block not in self._seen), len(hashes))
