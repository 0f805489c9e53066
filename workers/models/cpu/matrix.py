"""A linear layer on a CPU: one or more packed matrices, each in its own weight format."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tandem.workers.models.cpu.formats.base import PADDING, WeightFormat, look_up, multiply
from tandem.workers.models.cpu.jit.memory import round_up
from tandem.workers.models.cpu.jit.program import Argument, Program
from tandem.workers.models.cpu.kernels.inputs import FloatInputs, InputFormat
from tandem.workers.models.cpu.kernels.rowwise import reorder

WriteInputs = Callable[[InputFormat, str], None]  # adds the call that writes a product's input to the named buffer


@dataclass(frozen=True, eq=False)
class Matrix:
    format: WeightFormat
    data: NDArray[np.uint8]
    plane: int  # bytes from one plane to the next
    bias: NDArray[np.float32] | None
    width: int  # padded, as is depth
    depth: int
    size: int  # the depth without its padding
    first: int = 0  # of its columns among the layer's outputs
    input_order: NDArray[np.int32] | None = None  # the input that each depth multiplies

    @property
    def arguments(self) -> dict[str, Argument]:
        return {"weights": self.data, "plane": self.plane, "depth": self.depth}


class Linear:
    """The matrices run in order, so each overwrites the padding of the one before."""

    def __init__(self, matrices: list[Matrix]) -> None:
        self.matrices, self.depth = matrices, matrices[0].depth
        self.width = round_up(matrices[-1].first + matrices[-1].width, PADDING)
        self.nbytes = sum(len(matrix.data) for matrix in matrices)
        self.row_bytes = {"x": max(matrix.format.inputs.row_bytes(self.depth) for matrix in matrices)}  # by buffer
        if any(matrix.input_order is not None for matrix in matrices):
            self.row_bytes["unordered x"] = FloatInputs().row_bytes(self.depth)

    def add_product(
        self, program: Program, write: WriteInputs, *, rows: str, out: str, accumulate: bool = False
    ) -> None:
        """The program must be given the buffers of `row_bytes`."""
        common: dict[str, Argument] = {"x": "x", "rows": rows}
        written: InputFormat | None = None
        for matrix in self.matrices:
            inputs, order = matrix.format.inputs, matrix.input_order
            if order is not None:
                write(FloatInputs(), "unordered x")
                program.add(reorder, inputs, units=rows, source="unordered x", order=order, width=self.depth, **common)
            elif inputs != written:
                write(inputs, "x")
            written = inputs if order is None else None
            program.add(
                multiply,
                matrix.format,
                units=matrix.width // program.chip.panel,
                bias=matrix.bias,
                residual=out if accumulate else None,
                out=out,
                width=self.width,
                first=matrix.first,
                **common,
                **matrix.arguments,
            )

    def add_look_up(self, program: Program, *, ids: str, rows: str, out: str) -> None:
        [matrix] = self.matrices
        assert matrix.input_order is None
        program.add(look_up, matrix.format, units=rows, ids=ids, size=matrix.size, out=out, **matrix.arguments)
