"""The part of a kernel that turns one step of a quantized matrix into float32. `member` is always an int64."""

import triton
import triton.language as tl

from tandem.workers.models.cuda.weights.matrix import STEP

_STEP = tl.constexpr(STEP)


@triton.jit
def load_factors(
    scales: tl.tensor,
    offsets: tl.tensor,
    sub_scales: tl.tensor,
    sub_offsets: tl.tensor,
    member: tl.tensor,
    columns: tl.tensor,
    step: tl.tensor,
    FORMAT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each as it is stored, [columns, groups]. Nothing here uses them, so nothing waits for them."""
    STEPS: tl.constexpr = (INPUTS + _STEP - 1) // _STEP
    GROUPS: tl.constexpr = _STEP // FORMAT.group
    BLOCKS: tl.constexpr = (STEPS * _STEP + FORMAT.block - 1) // FORMAT.block
    groups, inside = (step * GROUPS + tl.arange(0, GROUPS))[None, :], (columns < OUTPUTS)[:, None]
    by_block = (member * BLOCKS + groups * FORMAT.group // FORMAT.block) * OUTPUTS + columns[:, None]
    by_group = (member * (STEPS * GROUPS) + groups) * OUTPUTS + columns[:, None]
    ones = tl.full(by_group.shape, 1, tl.float32)
    return (
        tl.load(scales + by_block, inside, 0.0),
        ones if sub_scales is None else tl.load(sub_scales + by_group, inside, 0),
        ones * 0 if offsets is None else tl.load(offsets + by_block, inside, 0.0),
        ones if sub_offsets is None else tl.load(sub_offsets + by_group, inside, 0),
    )


@triton.jit
def dequantize(
    codes: tl.tensor,
    high_bits: tl.tensor,
    factors: tl.tuple,
    member: tl.tensor,
    columns: tl.tensor,
    step: tl.tensor,
    FORMAT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """[columns, STEP]."""
    inside, places = columns < OUTPUTS, (member * ((INPUTS + _STEP - 1) // _STEP) + step) * OUTPUTS + columns
    values = _unpack(codes, places, inside, 8 if FORMAT.bits == 8 else 4)
    if high_bits is not None:
        values |= _unpack(high_bits, places, inside, FORMAT.bits - 4) << 4
    scale = factors[0].to(tl.float32) * factors[1].to(tl.float32)
    offset = factors[2].to(tl.float32) * factors[3].to(tl.float32)
    if FORMAT.is_float:
        # An A100 converts neither type. In a float16, the same sign, exponent and fraction are a power of 2 too small.
        bits = (values + (values & 128)) << 7 if FORMAT.bits == 8 else (values + (values & 8) * 7) << 9
        levels = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        scale *= 256.0 if FORMAT.bits == 8 else 32768.0
    else:  # These bits, as a float32, are 2**23 plus the code. Converting an integer is several times slower.
        levels = (values | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + FORMAT.zero)
    levels = levels.reshape(columns.shape[0], _STEP // FORMAT.group, FORMAT.group)
    return (levels * scale[:, :, None] + offset[:, :, None]).reshape(columns.shape[0], _STEP)


@triton.jit
def _unpack(plane: tl.tensor, places: tl.tensor, inside: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """One step's values of BITS bits for each place, as int32."""
    BYTES: tl.constexpr = _STEP * BITS // 8
    values = tl.load(plane + places[:, None] * BYTES + tl.arange(0, BYTES)[None, :], inside[:, None], 0).to(tl.int32)
    if BITS <= 4:
        values = tl.join(values & 15, values >> 4).reshape(places.shape[0], 2 * BYTES)
    if BITS <= 2:
        values = tl.join(values & 3, values >> 2).reshape(places.shape[0], 4 * BYTES)
    if BITS == 1:
        values = tl.join(values & 1, values >> 1).reshape(places.shape[0], 8 * BYTES)
    return values
