"""Random weights in each scheme that a file format uses. They are the same on every machine."""

import numpy as np
import torch

from tandem.workers.checkpoint.quantized import BlockQuantized, Blocks, Scheme

TWO_LEVELS = {"block": 256, "offsets": True, "sub_scales": True, "sub_offsets": True}
SCHEMES = {
    "Q4_0": Scheme(4, zero=8),
    "Q4_1": Scheme(4, offsets=True),
    "Q5_0": Scheme(5, zero=16),
    "Q8_0": Scheme(8, zero=128),
    "Q4_K": Scheme(4, **TWO_LEVELS),
    "Q5_K": Scheme(5, **TWO_LEVELS),
    "Q6_K": Scheme(6, zero=32, block=256, group=16, sub_scales=True),
    "zero points": Scheme(4, block=128, scale_type="bfloat16", offsets=True, sub_offsets=True),
    "8 bits, zero points": Scheme(8, zero=128, block=64, scale_type="float32", offsets=True, sub_offsets=True),
    "MXFP4": Scheme(4, 12, scale_type="bfloat16", table=(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0)),
}


def random_weight(scheme, outputs, inputs, *, codes=None, seed=0):
    """The weights are about 0.1 in size. With `codes`, all have that code."""
    random = np.random.RandomState(seed)

    def integers(low, high, per):
        return torch.from_numpy(random.randint(low, high, (outputs, -(-inputs // per))))

    def scales(size):
        return (integers(-127, 128, scheme.block) * 2.0 ** -(7 + size)).to(getattr(torch, scheme.scale_type))

    fields = (
        (integers(0, 2**scheme.bits, 1) if codes is None else integers(codes, codes + 1, 1)).to(torch.uint8),
        scales(scheme.bits + 1 + 5 * scheme.sub_scales),
        scales(3 + 5 * scheme.sub_offsets) if scheme.offsets else None,
        integers(-63, 64, scheme.group).to(torch.int8) if scheme.sub_scales else None,
        integers(-63, 64, scheme.group).to(torch.int8) if scheme.sub_offsets else None,
    )
    return BlockQuantized(
        scheme, (outputs, inputs), lambda rows: Blocks(*(f if f is None else f[rows] for f in fields))
    )
