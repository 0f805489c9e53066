"""What a weight format must provide, and the three kernels that are written over it.

A matrix is cut into panels of `chip.panel` output columns, and each panel's weights are spread over PLANES regions of
memory. A product thus reads four streams at once, which keeps more of the memory's banks busy than one does.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from tandem.workers.models.cpu.jit.chip import Chip
from tandem.workers.models.cpu.jit.emit import F32, Function, Pointer, Value, Variable
from tandem.workers.models.cpu.jit.kernel import Bytes, Floats, Int, Ints, Kernel
from tandem.workers.models.cpu.kernels.inputs import InputFormat

PADDING = 64  # columns and depth are padded with zeros to a multiple of this
PLANES = 4
BAND_ROWS = 288  # rows whose sums stay on the stack between chunks


@dataclass(frozen=True)
class Packed:
    """A matrix as a kernel sees it."""

    data: Pointer  # bytes
    plane: Value  # bytes from one plane to the next
    depth: Value


@dataclass(frozen=True)
class WeightFormat(ABC):
    """Its methods that take a `Function` emit code, and it is a variant of the kernels that call them.

    Whatever the rows, tiles and threads, a format adds the terms of each output in one order.
    """

    inputs: ClassVar[InputFormat]

    @abstractmethod
    def panel_bytes(self, chip: Chip, depth: int) -> tuple[int, int]:
        """What one panel takes in each plane, and after the planes."""

    @abstractmethod
    def pack(self, run: Callable[..., None], weight: Any, start: int, depth: int) -> None:
        """Store the weight's rows as columns from `start` on. `run` calls a kernel, with the matrix's arguments."""

    @abstractmethod
    def load(self, f: Function, matrix: Packed, column: Value, out: Pointer) -> None:
        """Write a column to `out`, as float32."""

    @abstractmethod
    def multiply(
        self, f: Function, matrix: Packed, panel: Value, x: Pointer, rows: Value, height: Value, sums: Pointer
    ) -> None:
        """Add one panel's products with `height` of the `rows` rows of an input, from `x` on, to `sums`."""


@Kernel
def multiply(
    f: Function,
    form: WeightFormat,
    *,
    unit: Value,
    x: Bytes,
    rows: Int,
    weights: Bytes,
    plane: Int,
    depth: Int,
    bias: Floats,
    residual: Floats,
    out: Floats,
    width: Int,
    first: Int,
) -> None:
    """One panel of out[:, first:] = x @ W.T + bias + residual. `residual` may be `out`; it and `bias` may be null."""
    panel = f.chip.panel
    sums = f.stack(F32, BAND_ROWS * panel)
    with f.loop(0, rows, BAND_ROWS) as band:
        height = (rows - band).min(BAND_ROWS)
        with f.loop(0, height) as row:
            (sums + row * panel).store(f.floats(0, panel))
        form.multiply(f, Packed(weights, plane, depth), unit, x + band * form.inputs.chunk_bytes, rows, height, sums)
        with f.loop(0, height) as row:
            index = (band + row) * width + first + unit * panel
            total = Variable((sums + row * panel).load(panel))
            for term, offset in ((bias, unit * panel), (residual, index)):
                with f.when(term.is_set()):
                    total.set(total.get() + (term + offset).load(panel))
            (out + index).store(total.get())


@Kernel
def look_up(
    f: Function,
    form: WeightFormat,
    *,
    unit: Value,
    ids: Ints,
    weights: Bytes,
    plane: Int,
    depth: Int,
    size: Int,
    out: Floats,
) -> None:
    """Read a column as an embedding table's row, so that a tied head is stored once."""
    form.load(f, Packed(weights, plane, depth), ids[unit], out + unit * depth)
    with f.loop(size, depth) as padding:  # in a short last block, the padding's codes need not stand for zero
        out[unit * depth + padding] = 0


def pad_rows(tensor: Tensor, width: int) -> Tensor:
    """Contiguous, with zeros after each row up to `width`."""
    missing = width - tensor.shape[-1]
    return (torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor).contiguous()
