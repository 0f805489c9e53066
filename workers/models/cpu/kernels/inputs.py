"""How the input of a matrix product lies in memory: [chunk, row, depth], with CHUNK depths to a chunk.

Depth is the index that a product sums over. Each weight format names the input format that it takes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

from tandem.workers.models.cpu.jit.emit import F32, I8, I16, I32, Function, Pointer, Value
from tandem.workers.models.cpu.kernels.vector_math import VECTOR, max_abs, round_to_int16

CHUNK = 256


@dataclass(frozen=True)
class InputFormat(ABC):
    chunk_bytes: ClassVar[int]  # of one row
    group: ClassVar[int]  # depths that are converted together

    def row_bytes(self, depth: int) -> int:
        return -(-depth // CHUNK) * self.chunk_bytes

    def write(
        self, f: Function, values: Callable[[Value], Value], width: Value, x: Pointer, rows: Value, row: Value
    ) -> None:
        """Store one row. `values(depth)` gives VECTOR of its numbers."""
        with f.loop(0, width, self.group) as depth:
            parts = [values(depth + offset) for offset in range(0, self.group, VECTOR)]
            self.store(x + (depth // CHUNK * rows + row) * self.chunk_bytes, depth % CHUNK, parts)

    @abstractmethod
    def store(self, chunk: Pointer, depth: Value, parts: list[Value]) -> None: ...


class FloatInputs(InputFormat):
    chunk_bytes, group = 4 * CHUNK, VECTOR

    def store(self, chunk: Pointer, depth: Value, parts: list[Value]) -> None:
        (chunk.cast(F32) + depth).store(parts[0])


class Int16Inputs(InputFormat):
    """Rounded to 16 bits. A float32 scale for each group follows the chunk's numbers."""

    chunk_bytes, group = 2 * CHUNK + 16, 64

    def store(self, chunk: Pointer, depth: Value, parts: list[Value]) -> None:
        scale = max_abs(parts) / 32767 + 1e-30
        inverse = 1 / scale
        (chunk + 2 * CHUNK).cast(F32)[depth // self.group] = scale
        for index, part in enumerate(parts):
            (chunk.cast(I16) + depth + index * VECTOR).store(round_to_int16(part * inverse))


@dataclass(frozen=True)
class Int8Inputs(InputFormat):
    """Rounded to 8 bits. The chunk's numbers are followed by three words for each group: its scale, sum and bias."""

    group: int  # type: ignore[misc]
    sum_factor: int  # a weight format's constant zero is folded into the sum

    @property
    def chunk_bytes(self) -> int:  # type: ignore[override]
        return CHUNK + 12 * CHUNK // self.group

    def store(self, chunk: Pointer, depth: Value, parts: list[Value]) -> None:
        scale = max_abs(parts) / 127 + 1e-30
        inverse = 1 / scale
        rounded = [round_to_int16(part * inverse) for part in parts]
        for index, part in enumerate(rounded):
            (chunk + depth + index * VECTOR).store(part.to(I8))
        total = reduce(Value.__add__, rounded).fold(Value.__add__).to(I32)
        for index, word in enumerate((scale, (total * self.sum_factor).to(F32) * scale, total * -128)):
            (self._words(chunk, depth // self.group) + index).store(word)

    def quads(self, chunk: Pointer, depth: Value) -> Callable[[int], Value]:
        """Each four bytes from `depth` on, repeated in every lane."""
        lanes = chunk.f.chip.lanes
        return lambda index: ((chunk + depth).cast(I32) + index).load().splat(lanes).bits_as(I8, 4 * lanes)

    def scale(self, chunk: Pointer, group: Value) -> Value:
        return self._words(chunk, group)[0]

    def sum(self, chunk: Pointer, group: Value) -> Value:
        """Of the group's rounded inputs, times `sum_factor`."""
        return self._words(chunk, group)[1]

    def bias(self, chunk: Pointer, group: Value) -> Value:
        """-128 times the sum of the group's bytes."""
        return (self._words(chunk, group) + 2).cast(I32).load()

    def _words(self, chunk: Pointer, group: Value) -> Pointer:
        return (chunk + CHUNK).cast(F32) + group * 3
