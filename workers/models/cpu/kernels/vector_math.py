"""Functions of vectors that give the same bits in every lane."""

import math
from enum import Enum

import torch

from tandem.workers.models.cpu.jit.emit import F16, F32, I16, I32, Pointer, Value

VECTOR = 16  # numbers handled at once, whatever the chip, so that sums have one order everywhere
ROUNDER = 1.5 * 2**23  # adding it leaves a float32's nearest integer in its low bits
LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact


def exp(x: Value) -> Value:
    """Within two units in the last place from -80 to 80, and constant outside. Every lane takes the same steps."""
    f = x.f
    x = f.floats(80, x.lanes).min(f.floats(-80, x.lanes).max(x))
    shifted = f.fma(x, math.log2(math.e), ROUNDER)
    twos = shifted - ROUNDER
    rest = f.fma(twos, LN2_HIGH - math.log(2), f.fma(twos, -LN2_HIGH, x))
    series = f.floats(1 / math.factorial(7), x.lanes)
    for power in reversed(range(7)):
        series = f.fma(series, rest, 1 / math.factorial(power))
    return series * ((shifted.bits_as(I32) + 127) << 23).bits_as(F32)


def silu(x: Value) -> Value:
    return x / (exp(0 - x) + 1)


def gelu(x: Value) -> Value:
    """The tanh approximation, by (1 + tanh(y)) / 2 = sigmoid(2y)."""
    return x / (exp(x * (x * x * 0.044715 + 1) * -math.sqrt(8 / math.pi)) + 1)


def round_to_int16(x: Value) -> Value:
    return (x + ROUNDER).bits_as(I32).to(I16)


def max_abs(parts: list[Value]) -> Value:
    """The largest absolute value, or NaN if there is one: as integers, floats without a sign keep their order."""
    largest = parts[0].bits_as(I32) & 0x7FFFFFFF
    for part in parts[1:]:
        largest = largest.max(part.bits_as(I32) & 0x7FFFFFFF)
    return largest.fold(Value.max).bits_as(F32)


def to_float16(x: Value) -> Value:
    """The bits of the nearest finite float16, or of NaN. Integer arithmetic gives the same ones on every chip."""
    bits = x.bits_as(I32)
    size = (bits & 0x7FFFFFFF).min(0x477FE000)  # 65504
    subnormal = (size.bits_as(F32) + 0.5).bits_as(I32) - 0x3F000000
    normal = (size + (size >> 13 & 1) + (0xFFF - (112 << 23))) >> 13
    finite = (size < 0x38800000).where(subnormal, normal) | (bits >> 16 & 0x8000)
    return ((bits & 0x7FFFFFFF) <= 0x7F800000).where(finite, 0x7E00).to(I16)


class FloatType(Enum):
    """A stored floating-point type. The values are torch's names."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"

    @property
    def size(self) -> int:
        return 4 if self is FloatType.FLOAT32 else 2

    def typed(self, address: Pointer) -> Pointer:
        """The address, counting in these numbers."""
        return address.cast(F32 if self is FloatType.FLOAT32 else I16)

    def narrow(self, values: Value) -> Value:
        """Float32 values as they are stored. Nothing is stored as bfloat16."""
        return values if self is FloatType.FLOAT32 else to_float16(values)

    def load(self, address: Pointer, lanes: int = 0) -> Value:
        """Consecutive numbers, widened to float32."""
        if self is FloatType.FLOAT32:
            return address.cast(F32).load(lanes)
        if self is FloatType.FLOAT16 and (address.f.chip.has("f16c") or not address.f.chip.is_x86):
            return address.cast(F16).load(lanes).to(F32)
        bits = address.cast(I16).load(lanes).to(I32)
        if self is FloatType.BFLOAT16:
            return (bits << 16).bits_as(F32)
        return ((bits << 13) & ~0x70000000).bits_as(F32) * 2.0**112  # move the fields, then correct the exponent's bias


FLOAT_TYPES = {getattr(torch, kind.value): kind for kind in FloatType}
