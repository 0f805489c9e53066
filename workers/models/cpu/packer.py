"""The CPU's weight loader: it chooses each weight's format, and packs it."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tandem.workers.checkpoint.quantized import BlockQuantized, Float8, Quantized, Weight
from tandem.workers.models.cpu.experts import Experts
from tandem.workers.models.cpu.formats.base import PADDING, PLANES, WeightFormat
from tandem.workers.models.cpu.formats.floats import FloatFormat
from tandem.workers.models.cpu.formats.fp8 import Float8Format
from tandem.workers.models.cpu.formats.int8 import Int8Format
from tandem.workers.models.cpu.formats.low_bit import LowBitFormat
from tandem.workers.models.cpu.formats.rounding import rounded
from tandem.workers.models.cpu.jit.chip import Chip
from tandem.workers.models.cpu.jit.kernel import Kernel
from tandem.workers.models.cpu.jit.memory import Arena, round_up
from tandem.workers.models.cpu.jit.program import Argument, Program
from tandem.workers.models.cpu.jit.thread_pool import ThreadPool
from tandem.workers.models.cpu.kernels.vector_math import FLOAT_TYPES
from tandem.workers.models.cpu.matrix import Linear, Matrix
from tandem.workers.models.ops import ExpertWeights, Routing, Tensors, WeightLoader

PAGE = 4096


@dataclass(frozen=True)
class Precision:
    """The bits that weights with more are rounded to."""

    layers: int
    tables: int  # of the embedding and the head


INT8, INT4 = Precision(8, 8), Precision(4, 6)
PRECISIONS = {"int8": INT8, "int4": INT4, "draft": Precision(5, 6)}


class _Part(NamedTuple):
    weight: Weight
    bias: Tensor | None
    first: int  # of its columns among the layer's outputs
    format: WeightFormat
    input_order: tuple[int, ...]


class Packer(WeightLoader):
    """Without a `precision`, each weight gets the format that holds it exactly."""

    def __init__(self, tensors: Tensors, chip: Chip, threads: ThreadPool, precision: Precision | None = None) -> None:
        super().__init__(tensors)
        self.chip, self.threads, self.precision = chip, threads, precision
        self.has_low_bit_weights = False
        self._arena = Arena()

    def constant(self, values: Tensor) -> Tensor:
        return values.float()

    def pack(
        self,
        weights: Sequence[Weight],
        biases: Sequence[Tensor | None] = (),
        *,
        gated: bool = False,
        table: bool = False,
    ) -> Linear:
        """Neighbours of one format become one matrix. With `gated`, each weight starts at a multiple of PADDING."""
        bits = (self.precision.tables if table else self.precision.layers) if self.precision else None
        starts = accumulate((round_up(len(weight), PADDING if gated else 1) for weight in weights), initial=0)
        parts = []
        for stored, bias, first in zip(weights, biases or [None] * len(weights), starts, strict=False):
            weight, form = self._choose_format(stored, bits)
            order = weight.input_order if isinstance(weight, BlockQuantized) else None
            parts.append(_Part(weight, bias, first, form, () if order is None else tuple(order.tolist())))
        return Linear([self._matrix(list(same)) for _, same in groupby(parts, lambda p: (p.format, p.input_order))])

    def pack_experts(self, router: Weight, experts: Iterable[ExpertWeights], routing: Routing) -> Experts:
        # As floats even if it is stored quantized, so that its inputs are not rounded either.
        floats, form = self._choose_format(router if isinstance(router, Tensor) else router.dequantize(), None)
        packed = [(self.pack([gate, up], gated=True), self.pack([down])) for gate, up, down in experts]
        gate_up, down = zip(*packed, strict=True)
        return Experts(Linear([self._matrix([_Part(floats, None, 0, form, ())])]), gate_up, down, routing)

    def _choose_format(self, weight: Weight, bits: int | None) -> tuple[Weight, WeightFormat]:
        if bits and bits < 8 and bits < (weight.bits if isinstance(weight, Quantized) else 16):
            weight = rounded(weight, bits, self.chip, self.threads)
        if isinstance(weight, BlockQuantized):
            return weight, LowBitFormat(weight.scheme)
        if isinstance(weight, Float8):
            return weight, Float8Format(weight.block)
        if isinstance(weight, Quantized):
            weight = weight.dequantize()
        weight = weight if weight.dtype in FLOAT_TYPES else weight.float()
        return weight, Int8Format() if bits else FloatFormat(FLOAT_TYPES[weight.dtype])

    def _matrix(self, parts: list[_Part]) -> Matrix:
        weight, _, first, form, order = parts[0]
        self.has_low_bit_weights |= isinstance(form, LowBitFormat)
        width = round_up(parts[-1].first + len(parts[-1].weight) - first, PADDING)
        depth = round_up(weight.shape[1], PADDING)
        in_plane, after = (width // self.chip.panel * size for size in form.panel_bytes(self.chip, depth))
        plane = round_up(in_plane, PAGE) + PAGE // PLANES  # so that the planes fall on different sets of the cache
        bias = np.zeros(width, np.float32) if any(part.bias is not None for part in parts) else None
        input_order = np.array([*order, *range(len(order), depth)], np.int32) if order else None
        data = self._arena.take(PLANES * plane + after)
        matrix = Matrix(form, data, plane, bias, width, depth, weight.shape[1], first, input_order)

        def run(kernel: Kernel, *variant: Hashable, units: int, **arguments: Argument) -> None:
            program = Program(self.chip, self.threads)
            program.add(kernel, *variant, units=units, **arguments, **matrix.arguments)
            program.run({}, work=width * depth)

        for part in parts:
            form.pack(run, part.weight, part.first - first, depth)
            if bias is not None and part.bias is not None:
                bias[part.first - first :][: len(part.bias)] = part.bias.detach().float().numpy()
        return matrix
