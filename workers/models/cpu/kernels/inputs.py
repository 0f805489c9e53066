"""How the input of a matrix product lies in memory: [chunk, row, depth], with CHUNK depths to a chunk.

Depth is the index that a product sums over. Each weight format names the input format that it takes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from tandem.workers.models.cpu.jit.emit import F32, I16, Function, Pointer, Value
from tandem.workers.models.cpu.kernels.vector_math import VECTOR, max_abs, round_to_int16

CHUNK = 256


@dataclass(frozen=True)
class InputFormat(ABC):
    chunk_bytes: ClassVar[int]  # of one row
    group: ClassVar[int]  # depths that are converted together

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
