"""FP8 (E4M3) weights with a scale for each block, as DeepSeek and Qwen write them, or for each row or tensor."""

import math

from pydantic import PositiveInt

from tandem.workers.checkpoint.quantization.layer import (
    EXPONENT_TYPES,
    SCALE_TYPES,
    Layer,
    Method,
    Tiling,
    widen_scales,
)
from tandem.workers.checkpoint.quantized import Blocks, Float8, Quantized
from tandem.workers.checkpoint.tensor_files import Header

NAN = 0x7F  # with either sign


class Fp8(Method):
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None

    def weight_of(self, key: str, header: Header) -> str | None:
        return key if header.dtype.startswith(("F8_E4", "F8_E5")) else None

    def read(self, layer: Layer) -> Quantized:
        shape = layer.header(layer.weight, [2, 3]).shape
        layer.stack, (outputs, inputs) = shape[:-2], shape[-2:]
        # Both names hold the factor that a code is multiplied by.
        part = layer.weight + ("_scale" if f"{layer.weight}_scale" in layer else "_scale_inv")
        per_row = layer.header(part).count > math.prod(layer.stack)
        tile = self.weight_block_size or (1 if per_row else outputs, inputs)
        return float8_weight(layer, part, Tiling((outputs, inputs), *tile))


def float8_weight(layer: Layer, part: str, tiling: Tiling) -> Quantized:
    """`part` is the scales."""
    (outputs, inputs), block = tiling.shape, layer.block(part, tiling.inputs, tiling.shape[1])
    codes = layer.tensor(layer.weight, ["F8_E4M3"], *layer.stack, outputs, inputs)
    scales = tiling.by_row(layer.scales(part, SCALE_TYPES + EXPONENT_TYPES, *layer.stack, *tiling.grid))

    def read(rows: slice) -> Blocks:
        stored = codes().view(-1, inputs)[rows]
        if (stored & NAN).max() == NAN:
            raise layer.error(layer.weight, "with a weight that is not a number: download it again")
        return Blocks(stored, tiling.spread(widen_scales(scales(rows)), block))

    return Float8(block, (math.prod(layer.stack) * outputs, inputs), read)
