"""The blocks of the paged KV cache, and the prefix cache.

A whole block of committed tokens is cached under a hash of all the tokens up to its end. A new sequence shares the
cached blocks that match its start, and computes only the rest. Unused blocks are evicted least recently used first.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b

from tandem.workers.models.base import BLOCK_SIZE


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def extend_hashes(hashes: list[bytes], tokens: list[int], salt: str = "") -> None:
    """Give each whole block a hash of the salt and all the tokens up to its end. No client can craft a collision."""
    for index in range(len(hashes), len(tokens) // BLOCK_SIZE):
        own = array("i", tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]).tobytes()
        before = hashes[-1] if hashes else blake2b(salt.encode(), digest_size=20, person=b"salt").digest()
        hashes.append(blake2b(before + own, digest_size=20).digest())


class BlockPool:
    """One block id names a block of the target's KV cache and the same block of the draft model's.

    A block is in use, or empty, or evictable: used by no sequence but still in the prefix cache.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.drafted = [False] * total  # whether the draft model has filled its block as well
        self._ref_counts = [0] * total
        self._empty = list(reversed(range(total)))  # a stack, so that memory is touched only as needed
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_hash

    def allocate(self) -> int:
        """A block to write in. There must be a free one."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_hash[self._hash_of.pop(block)]
        self._ref_counts[block], self.drafted[block] = 1, False
        return block

    def cached_prefix(self, hashes: list[bytes]) -> list[int]:
        """The cached blocks for the longest run of `hashes` from the start."""
        found = []
        for key in hashes:
            if key not in self._by_hash:
                break
            found.append(self._by_hash[key])
        return found

    def count_evictable(self, blocks: list[int]) -> int:
        return sum(block in self._evictable for block in blocks)

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._ref_counts[block] += 1
            self._evictable.pop(block, None)

    def cache(self, block: int, key: bytes) -> None:
        """Enter a block that the target has filled with committed tokens into the prefix cache."""
        if key not in self._by_hash:
            self._by_hash[key], self._hash_of[block] = block, key

    def forget(self, key: bytes) -> None:
        """Take a block out of the prefix cache, unless it is in use."""
        if key in self and (block := self._by_hash[key]) in self._evictable:
            del self._evictable[block], self._by_hash[key], self._hash_of[block]
            self._empty.append(block)

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix's tail is evicted before its head
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)
