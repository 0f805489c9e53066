"""A list of kernel calls that runs to its end without Python."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandem.workers.models.cpu.jit.chip import Chip
from tandem.workers.models.cpu.jit.emit import F32
from tandem.workers.models.cpu.jit.kernel import Kernel
from tandem.workers.models.cpu.jit.thread_pool import CALL_WORDS, ThreadPool

# A string names a parameter, which each run gives a value. None is the null pointer.
Argument = int | float | str | NDArray[Any] | None

SHARED_WORK = 2**20  # multiplications; fewer are done sooner than another thread wakes


class Program:
    def __init__(self, chip: Chip, threads: ThreadPool) -> None:
        self.chip, self.threads = chip, threads
        self._words: list[int] = []
        self._parameters: dict[int, str] = {}
        self._arrays: list[NDArray[Any]] = []  # kept alive for as long as their addresses are
        self._table: NDArray[np.int64] | None = None

    def add(self, kernel: Kernel, *variant: Hashable, units: int | str, **arguments: Argument) -> None:
        """Append a call. Its units may run in any order and at once; the next call starts when all are done."""
        if arguments.keys() != kernel.parameters.keys():
            raise TypeError(f"{kernel.write.__name__} takes {list(kernel.parameters)}, not {list(arguments)}")
        end = len(self._words) + CALL_WORDS
        self._words.append(kernel.address(self.chip, *variant))
        self._append(units)
        for name, (_, element) in kernel.parameters.items():
            argument = arguments[name]
            is_number = element == F32 and isinstance(argument, float)
            self._append(int(np.float32(argument).view(np.int32)) if is_number else argument)  # type: ignore[arg-type]
        self._words += [0] * (end - len(self._words))
        self._table = None

    def run(self, parameters: Mapping[str, int], *, work: int) -> None:
        """`work` is a rough count of its multiplications. One thread at a time may run a program."""
        if self._table is None:
            self._table = np.array(self._words, np.int64)
            self._address = self._table.ctypes.data
            self._names = list(set(self._parameters.values()))
            self._positions = np.array(list(self._parameters), np.intp)
            self._sources = np.array([self._names.index(name) for name in self._parameters.values()], np.intp)
        self._table[self._positions] = np.array([parameters[name] for name in self._names], np.int64)[self._sources]
        self.threads.run(self._address, len(self._table) // CALL_WORDS, alone=work < SHARED_WORK)

    def keep(self, array: NDArray[Any]) -> int:
        """The array's address, which holds for as long as the program lives."""
        self._arrays.append(array)
        return array.ctypes.data

    def _append(self, argument: Argument) -> None:
        if isinstance(argument, str):
            self._parameters[len(self._words)] = argument
            self._words.append(0)
        elif isinstance(argument, np.ndarray):
            self._words.append(self.keep(argument))
        else:
            self._words.append(int(argument or 0))
