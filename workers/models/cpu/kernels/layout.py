"""How weights and their inputs lie in memory.

A matrix is cut into panels of `chip.panel` output columns. Columns and depth (the index that a product sums over) are
padded with zeros to a multiple of GROUP. A *line* is one depth of one panel:

- float32, float16: the columns in order.
- bfloat16: two vectors of columns share one vector of 32-bit words, one in the low halves and one in the high.
- int8: a line holds two depths, side by side for each column. Each group of depths has a scale per column.

The lines, panel after panel, are dealt in turn to PLANES regions of memory. A product thus reads four streams at once,
which keeps more of the memory's banks busy than one does. int8's scales are a fifth region, laid out as bfloat16.

The input of a product is cut into chunks of CHUNK depths, as [chunk, row, depth]. For int8 weights it is rounded to
16 bits, with a float32 scale per group after each row of a chunk.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from tandem.workers.models.cpu.jit.chip import Chip
from tandem.workers.models.cpu.jit.emit import F16, F32, I16, I32, Pointer, Value

GROUP = 64
CHUNK = 4 * GROUP
PLANES = 4


class Format(Enum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    INT8 = "int8"

    @property
    def group_turns(self) -> int:
        """Lines that one group of depths has in each plane."""
        return (GROUP // 2 if self is Format.INT8 else GROUP) // PLANES

    @property
    def column_bytes(self) -> int:
        """Of one column in one line."""
        return 4 if self is Format.FLOAT32 else 2

    def line_bytes(self, chip: Chip) -> int:
        return chip.panel * self.column_bytes

    def group_bytes(self, chip: Chip) -> int:
        """Of one group of one panel, in one plane."""
        return self.group_turns * self.line_bytes(chip)

    @property
    def input_bytes(self) -> int:
        """Of one row in one chunk of the input."""
        return 2 * CHUNK + 16 if self is Format.INT8 else 4 * CHUNK


@dataclass(frozen=True)
class Lines:
    """A packed matrix from some group of some panel on."""

    form: Format
    first: Pointer  # bytes, in the first plane
    plane: Value  # bytes from one plane to the next
    scales: Pointer  # bytes

    @classmethod
    def of(cls, form: Format, weights: Pointer, plane: Value) -> Lines:
        return cls(form, weights, plane, weights + plane * PLANES)

    def skip(self, groups: Value) -> Lines:
        chip, form = self.first.f.chip, self.form
        scales = self.scales + groups * Format.BFLOAT16.line_bytes(chip)
        return Lines(form, self.first + groups * form.group_bytes(chip), self.plane, scales)

    def line(self, turn: Value | int, plane: Value | int) -> Pointer:
        return self.first + self.plane * plane + turn * self.form.line_bytes(self.first.f.chip)


def load_pair(form: Format, line: Pointer) -> list[Value]:
    """Two vectors of columns of a line of floats, widened to float32."""
    lanes = line.f.chip.lanes
    if form is Format.BFLOAT16:
        words = line.cast(I32).load(lanes)
        return [(words << 16).bits_as(F32), (words & -65536).bits_as(F32)]
    return [load_floats(form, line + half * lanes * form.column_bytes, lanes) for half in (0, 1)]


def load_floats(form: Format, address: Pointer, lanes: int = 0) -> Value:
    """Consecutive numbers, widened to float32."""
    if form is Format.FLOAT32:
        return address.cast(F32).load(lanes)
    if form is Format.FLOAT16 and (address.f.chip.has("f16c") or not address.f.chip.is_x86):
        return address.cast(F16).load(lanes).to(F32)
    bits = address.cast(I16).load(lanes).to(I32)
    if form is Format.BFLOAT16:
        return (bits << 16).bits_as(F32)
    return ((bits << 13) & ~0x70000000).bits_as(F32) * 2.0**112  # move the fields, then mend the exponent's bias


def column_offset(form: Format, chip: Chip, column: Value) -> Value:
    """Where a column of the matrix lies in each line of its panel, in bytes."""
    column, lanes = column % chip.panel, chip.lanes
    if form is Format.BFLOAT16:
        column = column // (2 * lanes) * (2 * lanes) + column % lanes * 2 + column // lanes % 2
    return column * form.column_bytes
