"""A packed matrix outside a model's native program."""

import math
from functools import cached_property

import numpy as np
import torch

from tandem.workers.checkpoint.quantized import Weight
from tandem.workers.models.cpu.formats.base import pad_rows
from tandem.workers.models.cpu.jit.program import Program
from tandem.workers.models.cpu.kernels.inputs import InputFormat
from tandem.workers.models.cpu.kernels.rowwise import copy
from tandem.workers.models.cpu.packer import Packer


class PackedWeight:
    """A packed matrix that takes and returns torch's tensors. Several weights have their outputs side by side."""

    def __init__(self, weight: Weight | list[Weight], packer: Packer, *, table: bool = False) -> None:
        weights = weight if isinstance(weight, list) else [weight]
        self.columns, self.depth = sum(map(len, weights)), weights[0].shape[1]
        self.matrix = packer.pack([_narrowest(each) for each in weights], table=table)
        self._packer, self._product = packer, Program(packer.chip, packer.threads)

        def write(inputs: InputFormat, x: str) -> None:
            self._product.add(copy, inputs, units="rows", source="source", width=self.matrix.depth, x=x, rows="rows")

        self.matrix.add_product(self._product, write, rows="rows", out="out")

    @cached_property
    def _lookup(self) -> Program:
        program = Program(self._packer.chip, self._packer.threads)
        self.matrix.add_look_up(program, ids="ids", rows="rows", out="out")
        return program

    def multiply(self, inputs: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if inputs.shape[-1] != self.depth:
            raise ValueError(f"a weight of depth {self.depth} met an input of depth {inputs.shape[-1]}")
        rows, source = math.prod(inputs.shape[:-1]), pad_rows(inputs.float(), self.matrix.depth)
        buffers = {name: torch.empty(rows * size, dtype=torch.uint8) for name, size in self.matrix.row_bytes.items()}
        out = torch.empty(*inputs.shape[:-1], self.matrix.width, dtype=torch.float32)
        parameters = {name: tensor.data_ptr() for name, tensor in (buffers | {"source": source, "out": out}).items()}
        self._product.run(parameters | {"rows": rows}, work=rows * self.columns * self.depth)
        return out[..., : self.columns].contiguous() if bias is None else out[..., : self.columns] + bias

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        indices = np.ascontiguousarray(ids.numpy(), np.int32)
        if indices.view(np.uint32).max(initial=0) >= self.columns:
            raise IndexError(f"an embedding of {self.columns} rows has no row {indices.view(np.uint32).max()}")
        out = torch.empty(*ids.shape, self.matrix.depth, dtype=torch.float32)
        self._lookup.run({"rows": indices.size, "ids": indices.ctypes.data, "out": out.data_ptr()}, work=out.numel())
        return out[..., : self.depth].contiguous()


def _narrowest(weight: Weight) -> Weight:
    """A float32 checkpoint may be a copy of a bfloat16 one."""
    if isinstance(weight, torch.Tensor) and weight.itemsize > 2 and torch.equal(weight.bfloat16(), weight):
        return weight.bfloat16()
    return weight
