"""Weights of one format as the kernels read them. Quantized ones keep their stored codes and scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tandem.workers.checkpoint.quantization import mxfp4
from tandem.workers.checkpoint.quantized import BlockQuantized, Blocks, Float8, Weight

STEP = 64  # inputs that a kernel takes at once
CHUNK_WEIGHTS = 2**23  # unpacked at once while loading


@dataclass(frozen=True)
class Format:
    """A `Scheme`, FP8 or plain floats, as a constant of a kernel."""

    bits: int = 0  # of a code; 0 for floats of the model's own type
    zero: int = 0
    block: int = STEP  # inputs that share a scale and an offset
    group: int = STEP  # inputs, within a step, that share all their factors
    is_float: bool = False  # whether a code is E4M3, or with 4 bits twice an E2M1

    @classmethod
    def of(cls, weight: Weight) -> Self:
        if isinstance(weight, Float8):
            return cls(8, 0, weight.block, min(weight.block, STEP), is_float=True)
        if not isinstance(weight, BlockQuantized):
            return cls()
        scheme = weight.scheme
        group = scheme.group if scheme.sub_scales or scheme.sub_offsets else min(scheme.block, STEP)
        assert scheme.table in ((), mxfp4.SCHEME.table)
        return cls(scheme.bits, scheme.zero, scheme.block, group, is_float=bool(scheme.table))


class Planes(NamedTuple):
    """Each has a first axis for the weights of a stack. Outputs come last but for a step's bytes, so that what one
    program reads in one step is contiguous."""

    codes: Tensor  # uint8 [.., steps, outputs, bytes]: all 8 bits, or the low 4. Floats are [.., outputs, inputs].
    high_bits: Tensor | None = None  # likewise, of codes with 5 or 6 bits
    scales: Tensor | None = None  # [.., blocks, outputs]
    offsets: Tensor | None = None
    sub_scales: Tensor | None = None  # int8 [.., groups, outputs]
    sub_offsets: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Matrix:
    """Consecutive outputs of a layer, or of those of a layer's experts that have this format there."""

    format: Format
    planes: Planes
    outputs: int
    inputs: int
    first: int = 0  # of its outputs among the layer's
    members: Tensor | None = None  # int32 [experts]: each one's place in the stack, or -1; None if all are there
    input_order: Tensor | None = None  # int64 [experts or 1, inputs], with act-order

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes if plane is not None)


def pack_planes(stack: Sequence[Sequence[Weight]], device: torch.device, dtype: torch.dtype) -> Planes:
    """Each of `stack` is weights with their outputs side by side. All have one scheme."""
    outputs, inputs, form = sum(map(len, stack[0])), stack[0][0].shape[1], Format.of(stack[0][0])
    planes: list[Tensor | None] = []
    if not form.bits:
        planes = [torch.empty((len(stack), outputs, inputs), dtype=dtype, device=device)]
    for index, weights in enumerate(stack):
        first = 0
        for weight in weights:
            for start in range(0, len(weight), rows := max(1, CHUNK_WEIGHTS // inputs)):
                count = min(rows, len(weight) - start)
                if isinstance(weight, Tensor):
                    assert planes[0] is not None
                    planes[0][index, first : first + count].copy_(weight[start : start + count])
                else:
                    pieces = _arranged(weight.read(slice(start, start + count)), form, device)
                    planes = planes or [_room_for(piece, len(stack), outputs) for piece in pieces]
                    for plane, piece in zip(planes, pieces, strict=True):
                        if plane is not None and piece is not None:
                            plane[index, :, first : first + count].copy_(piece)
                first += count
    return Planes(*planes)  # type: ignore[arg-type]


def _room_for(piece: Tensor | None, count: int, outputs: int) -> Tensor | None:
    return None if piece is None else piece.new_empty((count, len(piece), outputs, *piece.shape[2:]))


def _arranged(blocks: Blocks, form: Format, device: torch.device) -> list[Tensor | None]:
    """Some rows of each plane. Inputs are padded with zeros to whole steps."""
    depth = -(-blocks.codes.shape[1] // STEP) * STEP

    def padded(values: Tensor, each: int) -> Tensor:
        return torch.nn.functional.pad(values.to(device), (0, -(-depth // each) - values.shape[1]))

    def factors(values: Tensor | None, each: int) -> Tensor | None:
        return None if values is None else padded(values, each).T

    codes = padded(blocks.codes, 1).unflatten(1, (-1, STEP)).transpose(0, 1)
    return [
        codes if form.bits == 8 else _packed(codes & 15, 4),
        _packed(codes >> 4, form.bits - 4) if form.bits in (5, 6) else None,
        *(factors(values, form.block) for values in (blocks.scales, blocks.offsets)),
        *(factors(values, form.group) for values in (blocks.sub_scales, blocks.sub_offsets)),
    ]


def _packed(values: Tensor, bits: int) -> Tensor:
    """A byte holds consecutive values from its lowest bits up."""
    while bits < 8:
        values, bits = values[..., ::2] | values[..., 1::2] << bits, 2 * bits
    return values
