"""Arrays for kernels: aligned, and taking no memory until they are written."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

CACHE_LINE = 64
HUGE_PAGE = 2 * 2**20


def zeros(count: int, dtype: DTypeLike) -> NDArray[Any]:
    """A large one asks for huge pages: a stream of weights then seldom misses the TLB."""
    size = max(count * np.dtype(dtype).itemsize, 1)
    if size < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype, count)
    region = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE)
    start = -np.frombuffer(region, np.uint8).ctypes.data % HUGE_PAGE
    with suppress(OSError):  # a kernel that was built without them
        region.madvise(mmap.MADV_HUGEPAGE, start, size)
    return np.frombuffer(region, dtype, count, start)


class Arena:
    """Bytes for many matrices out of a few large arrays, so that small matrices lie on huge pages too."""

    SLAB = 256 * 2**20

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._rest):
            self._rest = zeros(max(size, self.SLAB), np.uint8)
        taken, self._rest = self._rest[:size], self._rest[round_up(size, 128) :]
        return taken


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
