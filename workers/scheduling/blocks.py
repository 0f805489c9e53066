"""The KV pool's blocks: who holds them, and which hold a prefix worth keeping."""

from array import array
from collections import OrderedDict
from hashlib import blake2b

from tandem.workers.models.base import BLOCK_SIZE


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def extend_hashes(hashes: list[bytes], tokens: list[int]) -> None:
    """Give each whole block a hash of all the tokens up to its end. No client can craft a collision."""
    for index in range(len(hashes), len(tokens) // BLOCK_SIZE):
        own = array("i", tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]).tobytes()
        hashes.append(blake2b((hashes[-1] if hashes else b"") + own, digest_size=20).digest())


class BlockPool:
    """One block id names a block in the target's pool and its twin in the draft's.

    A block is held, or blank, or idle: held by no one but still in the prefix cache.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.drafted = [False] * total  # whether the draft's twin is filled as well
        self._holders = [0] * total
        self._blank = list(reversed(range(total)))  # a stack, so that memory is touched only as needed
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        """A block to write in. There must be a free one."""
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hash_of.pop(block)]
        self._holders[block], self.drafted[block] = 1, False
        return block

    def find(self, hashes: list[bytes]) -> list[int]:
        """The cached blocks for the longest run of `hashes` from the start."""
        found = []
        for key in hashes:
            if key not in self._by_hash:
                break
            found.append(self._by_hash[key])
        return found

    def count_idle(self, blocks: list[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._idle.pop(block, None)

    def publish(self, block: int, key: bytes) -> None:
        """Enter a block that the target has filled with committed tokens into the cache."""
        if key not in self._by_hash:
            self._by_hash[key], self._hash_of[block] = block, key

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix's tail is evicted before its head
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._blank.append(block)
