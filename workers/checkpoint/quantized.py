"""Quantized weights as every file format hands them over: small integers, with a scale and an offset per group."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scheme:
    """weight = scale * sub_scale * (code - zero) + offset * sub_offset, along a row of [outputs, inputs].

    A block of inputs shares a scale and an offset. A group, which is part of a block, shares the two 8-bit factors.
    An absent factor is 1, and an absent offset 0. So an integer zero point z is the offset -scale with sub_offset z.
    """

    bits: Literal[4, 5, 6, 8]
    zero: int = 0  # 128 with 8 bits; else 0 if there are offsets
    block: Literal[32, 64, 128, 256] = 32
    group: Literal[16, 32] = 32
    scale_type: Literal["float16", "bfloat16", "float32"] = "float16"  # of scales and offsets
    offsets: bool = False
    sub_scales: bool = False
    sub_offsets: bool = False
    table: tuple[int, ...] = ()  # with 4 bits: what each code stands for, from 0 to 127, in place of itself

    def __post_init__(self) -> None:
        assert self.zero == 128 if self.bits == 8 else not (self.zero and self.offsets)


@dataclass(frozen=True)
class Blocks:
    """Some rows of a weight. The last block of a row may be short."""

    codes: Tensor  # uint8 [rows, inputs]
    scales: Tensor  # [rows, blocks]
    offsets: Tensor | None = None  # [rows, blocks]
    sub_scales: Tensor | None = None  # int8 [rows, groups]
    sub_offsets: Tensor | None = None  # int8 [rows, groups]


class Quantized(ABC):
    """A [outputs, inputs] weight that is read a few rows at a time, so that loading it takes little memory."""

    shape: tuple[int, int]
    read: Callable[[slice], Blocks]

    @property
    @abstractmethod
    def bits(self) -> int: ...

    @property
    def nbytes(self) -> int:
        """What it takes in memory, apart from padding."""
        return self.shape[0] * self.shape[1] * self.bits // 8

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Self:
        """Consecutive rows as a weight of their own, such as one expert of a stack."""
        kept = range(len(self))[rows]

        def read(part: slice) -> Blocks:
            return self.read(slice(kept[part].start, kept[part].stop))

        return replace(self, shape=(len(kept), self.shape[1]), read=read)  # type: ignore[type-var]

    @abstractmethod
    def dequantize(self, rows: slice = slice(None)) -> Tensor:
        """Those rows as float32."""


@dataclass(frozen=True, eq=False)
class BlockQuantized(Quantized):
    scheme: Scheme
    shape: tuple[int, int]
    read: Callable[[slice], Blocks]
    input_order: Tensor | None = None  # [inputs]: the input that each stored column multiplies, as with act-order

    @property
    def bits(self) -> int:
        return self.scheme.bits

    @property
    def nbytes(self) -> int:
        scheme, (outputs, inputs) = self.scheme, self.shape
        floats = getattr(torch, scheme.scale_type).itemsize * (1 + scheme.offsets)
        factors = scheme.block // scheme.group * (scheme.sub_scales + scheme.sub_offsets)
        return super().nbytes + outputs * -(-inputs // scheme.block) * int(floats + factors)

    def dequantize(self, rows: slice = slice(None)) -> Tensor:
        scheme, blocks = self.scheme, self.read(rows)

        def per_weight(values: Tensor, factors: Tensor | None) -> Tensor:
            wide = values.float().repeat_interleave(scheme.block, 1)[:, : self.shape[1]]
            return wide if factors is None else wide * factors.repeat_interleave(scheme.group, 1)[:, : self.shape[1]]

        codes = torch.tensor(scheme.table)[blocks.codes.long()] if scheme.table else blocks.codes
        weights = per_weight(blocks.scales, blocks.sub_scales) * (codes.float() - scheme.zero)
        if blocks.offsets is not None:
            weights += per_weight(blocks.offsets, blocks.sub_offsets)
        return weights if self.input_order is None else weights[:, self.input_order.argsort()]


@dataclass(frozen=True, eq=False)
class Float8(Quantized):
    """weight = scale * code, where a code is a finite float8_e4m3fn, as a byte. A block of inputs shares a scale."""

    block: int  # 32, 64, 128 or 256
    shape: tuple[int, int]
    read: Callable[[slice], Blocks]  # with float32 scales

    @property
    def bits(self) -> int:
        return 8

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.shape[0] * -(-self.shape[1] // self.block) * 4

    def dequantize(self, rows: slice = slice(None)) -> Tensor:
        blocks = self.read(rows)
        scales = blocks.scales.repeat_interleave(self.block, 1)[:, : self.shape[1]]
        return blocks.codes.view(torch.float8_e4m3fn).float() * scales


Weight = Tensor | Quantized
