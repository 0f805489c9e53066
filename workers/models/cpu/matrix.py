"""A weight matrix in one of the CPU's formats, and the loader that packs a checkpoint's tensors into such."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tandem.workers.models.cpu.formats.base import PADDING, PLANES, WeightFormat, look_up, multiply, pack
from tandem.workers.models.cpu.formats.floats import FloatFormat
from tandem.workers.models.cpu.jit.chip import Chip
from tandem.workers.models.cpu.jit.memory import Arena, round_up
from tandem.workers.models.cpu.jit.program import Argument, Program
from tandem.workers.models.cpu.jit.thread_pool import ThreadPool
from tandem.workers.models.cpu.kernels.inputs import CHUNK
from tandem.workers.models.cpu.kernels.vector_math import FloatType
from tandem.workers.models.ops import Tensors, WeightLoader

PAGE = 4096
FLOAT_TYPES = {getattr(torch, kind.value): kind for kind in FloatType}


@dataclass(frozen=True, eq=False)
class Matrix:
    format: WeightFormat
    data: NDArray[np.uint8]
    plane: int  # bytes from one plane to the next
    bias: NDArray[np.float32] | None
    width: int  # padded, as is depth
    depth: int

    @property
    def input_bytes(self) -> int:
        """Of one row."""
        return -(-self.depth // CHUNK) * self.format.inputs.chunk_bytes

    @property
    def arguments(self) -> dict[str, Argument]:
        return {"weights": self.data, "plane": self.plane, "depth": self.depth}

    def add_product(self, program: Program, *, x: str, rows: str, out: str, accumulate: bool = False) -> None:
        units, residual = self.width // program.chip.panel, out if accumulate else None
        outputs: dict[str, Argument] = {"bias": self.bias, "residual": residual, "out": out, "width": self.width}
        program.add(multiply, self.format, units=units, x=x, rows=rows, **outputs, **self.arguments)

    def add_look_up(self, program: Program, *, ids: str, rows: str, out: str) -> None:
        program.add(look_up, self.format, units=rows, ids=ids, out=out, **self.arguments)


class Packer(WeightLoader):
    """Makes one model's matrices: in `quantize`, or else in the format that holds them exactly."""

    def __init__(self, tensors: Tensors, chip: Chip, threads: ThreadPool, quantize: WeightFormat | None = None) -> None:
        super().__init__(tensors)
        self.chip, self.threads, self._quantize = chip, threads, quantize
        self._arena = Arena()

    def constant(self, values: Tensor) -> Tensor:
        return values.float()

    def pack(self, weights: Sequence[Tensor], biases: Sequence[Tensor | None] = (), *, gated: bool = False) -> Matrix:
        """Join [columns, depth] tensors into one matrix. With `gated`, each starts at a multiple of PADDING."""
        [dtype, *others] = {each.dtype for each in weights}
        dtype = dtype if dtype in FLOAT_TYPES and not others else torch.float32
        form = self._quantize or FloatFormat(FLOAT_TYPES[dtype])
        *starts, end = accumulate((round_up(len(each), PADDING if gated else 1) for each in weights), initial=0)
        width, depth = round_up(end, PADDING), round_up(weights[0].shape[1], PADDING)
        in_plane, after = (width // self.chip.panel * size for size in form.panel_bytes(self.chip, depth))
        plane = round_up(in_plane, PAGE) + PAGE // PLANES  # so that the planes fall on different sets of the cache
        bias = np.zeros(width, np.float32) if any(each is not None for each in biases) else None
        matrix = Matrix(form, self._arena.take(PLANES * plane + after), plane, bias, width, depth)
        for start, weight in zip(starts, weights, strict=True):
            values, program = pad_rows(weight.detach().to(dtype), depth), Program(self.chip, self.threads)
            source = {"values": values.data_ptr(), "count": len(weight), "start": start}
            program.add(pack, form, FLOAT_TYPES[dtype], units=-(-len(weight) // PADDING), **source, **matrix.arguments)
            program.run({}, work=values.numel())
        for start, each in zip(starts, biases, strict=False):
            if bias is not None and each is not None:
                bias[start : start + len(each)] = each.detach().float().numpy()
        return matrix


def pad_rows(tensor: Tensor, width: int) -> Tensor:
    """Contiguous, with zeros after each row up to `width`."""
    missing = width - tensor.shape[-1]
    return (torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor).contiguous()
