"""Rounds weights to a few bits on the device as they load, with a float16 scale for each 32."""

from typing import NamedTuple

import torch
from torch import Tensor

from tandem.workers.checkpoint.quantized import BlockQuantized, Blocks, Scheme, Weight

BLOCK = 32
# The codes that a block's largest weight is tried at, relative to the lowest code. Past it, that weight is clipped.
TRIALS = (0.0, -0.6, 0.6, 1.2)


class Precision(NamedTuple):
    layers: int  # bits
    tables: int  # of the embedding and the head
    weight_bytes: float  # on average, with its share of a scale


PRECISIONS = {"int8": Precision(8, 8, 1.07), "int4": Precision(4, 6, 0.6)}


def rounded(weight: Weight, bits: int, device: torch.device) -> Weight:
    """A weight that has no more bits is kept. Each trial fits a scale to its codes, and the smallest error wins."""
    if not isinstance(weight, Tensor) and weight.bits <= bits:
        return weight
    zero, inputs = 2 ** (bits - 1), weight.shape[1]

    def levels(blocks: Tensor, scales: Tensor) -> Tensor:
        return (blocks / scales).nan_to_num_(0, 0, 0).round_().clamp_(-zero, zero - 1)

    def read(rows: slice) -> Blocks:
        values = (weight[rows] if isinstance(weight, Tensor) else weight.dequantize(rows)).to(device).float()
        blocks = torch.nn.functional.pad(values, (0, -inputs % BLOCK)).unflatten(1, (-1, BLOCK))
        # There is one more negative level than positive ones, so the scale's sign gives it to the largest weight.
        largest = blocks.gather(2, blocks.abs().argmax(2, keepdim=True))
        best, scales = torch.zeros_like(largest), largest * 0  # a NaN among the weights stays
        for shift in TRIALS:
            tried = levels(blocks, largest / -(zero + shift))
            product = (blocks * tried).sum(2, keepdim=True)
            fitted = product / tried.square().sum(2, keepdim=True).clamp_min(1)
            scales, best = fitted.where(fitted * product > best, scales), best.maximum(fitted * product)
        scales = scales.half()
        codes = (levels(blocks, scales.float()) + zero).to(torch.uint8)
        return Blocks(codes.flatten(1)[:, :inputs], scales[..., 0])

    return BlockQuantized(Scheme(bits, zero), (len(weight), inputs), read)  # type: ignore[arg-type]
