"""MXFP4, as gpt-oss stores its experts: floats of 4 bits (E2M1), with a power of two for each 32."""

from collections.abc import Callable

from torch import Tensor

from tandem.workers.checkpoint.quantization.integers import unpack_inputs
from tandem.workers.checkpoint.quantization.layer import EXPONENT_TYPES, Layer, Method, widen_scales
from tandem.workers.checkpoint.quantized import BlockQuantized, Blocks, Quantized, Scheme
from tandem.workers.checkpoint.tensor_files import Header

BLOCK = 32
DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)  # twice each magnitude, which makes it an integer
SCHEME = Scheme(4, 12, scale_type="bfloat16", table=tuple(12 + sign * size for sign in (1, -1) for size in DOUBLED))


class Mxfp4(Method):
    def weight_of(self, key: str, header: Header) -> str | None:
        return key.removesuffix("_blocks") if key.endswith("_blocks") else None

    def read(self, layer: Layer) -> Quantized:
        experts, outputs, blocks, _ = layer.header(f"{layer.weight}_blocks", [4]).shape
        codes = layer.tensor(f"{layer.weight}_blocks", ["U8"], experts, outputs, blocks, BLOCK // 2)
        scales = layer.scales(f"{layer.weight}_scales", EXPONENT_TYPES, experts, outputs, blocks)
        layer.stack = (experts,)
        return mxfp4_weight((experts * outputs, blocks * BLOCK), codes, scales)


def mxfp4_weight(shape: tuple[int, int], codes: Callable[[], Tensor], scales: Callable[[], Tensor]) -> Quantized:
    def read(rows: slice) -> Blocks:
        packed, exponents = (part().view(shape[0], -1)[rows] for part in (codes, scales))
        return Blocks(unpack_inputs(packed, 4, shape[1]), (widen_scales(exponents) / 2).bfloat16())

    return BlockQuantized(SCHEME, shape, read)
