"""ggml's quantized types: the layout of each one's block, and how it unpacks into a `Scheme` with no value changed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL, MXFP4
from numpy.typing import NDArray

from tandem.workers.checkpoint.quantized import Blocks, Scheme

Array: TypeAlias = NDArray[Any]
Fields: TypeAlias = dict[str, Array]  # of a block by their names in ggml, each [blocks, bytes]; or of `Blocks`


@dataclass(frozen=True)
class BlockType:
    scheme: Scheme
    layout: dict[str, int]  # the bytes of each field of a block, in order
    convert: Callable[[Fields], Fields]
    widened: bool = False  # whether the scheme has more bits than the type

    def unpack(self, rows: Array) -> Blocks:
        """From uint8 [rows, bytes]."""
        blocks = rows.reshape(-1).view([(name, f"V{size}") for name, size in self.layout.items()])
        stored = {name: blocks[name].copy().view(np.uint8).reshape(-1, size) for name, size in self.layout.items()}
        types = {"codes": torch.uint8} | dict.fromkeys(("scales", "offsets"), getattr(torch, self.scheme.scale_type))
        return Blocks(
            **{
                name: torch.from_numpy(values.view(np.uint8)).view(len(rows), -1).view(types.get(name, torch.int8))
                for name, values in self.convert(stored).items()
            }
        )

    @property
    def bytes_per_weight(self) -> float:
        """Once loaded."""
        scheme = self.scheme
        factors = (scheme.sub_scales + scheme.sub_offsets) / scheme.group
        return scheme.bits / 8 + 2 * (1 + scheme.offsets) / scheme.block + factors


def _spread(packed: Array, bits: int, run: int, shift: int = 0) -> Array:
    """A byte for each value of `bits` bits, shifted left. Each `run` bytes hold one run of values in their lowest
    bits, the next run in the bits above those, and so on.

    numpy is slow over short rows, so all arithmetic is on the flat array, and a run is moved as one element.
    """
    words: Array = packed.reshape(-1).view(np.uint16 if run > 1 else np.uint8)
    mask = (2**bits - 1 << shift) * (0x0101 if run > 1 else 1)
    runs = np.empty((packed.size // run, 8 // bits), f"V{run}")
    for index in range(8 // bits):
        moved = words >> index * bits - shift if index * bits >= shift else words << shift - index * bits
        moved &= mask
        runs[:, index] = moved.view(runs.dtype)
    return runs.view(np.uint8).reshape(len(packed), -1)


def _negated(float16: Array) -> Array:
    return float16.view(np.uint16) ^ 0x8000


def _q4_q5(block: Fields) -> Fields:
    codes = _spread(block["qs"], 4, 16)
    if "qh" in block:
        codes |= np.unpackbits(block["qh"], bitorder="little").reshape(codes.shape) * np.uint8(16)
    return {"codes": codes, "scales": block["d"]} | ({"offsets": block["m"]} if "m" in block else {})


def _q8(block: Fields) -> Fields:
    return {"codes": block["qs"] ^ 128, "scales": block["d"]}


def _q2_k(block: Fields) -> Fields:
    factors = {"sub_scales": block["scales"] & 15, "sub_offsets": block["scales"] >> 4}
    return {"codes": _spread(block["qs"], 2, 32), "scales": block["d"], "offsets": _negated(block["dmin"])} | factors


def _q3_k(block: Fields) -> Fields:
    low, high = (np.ascontiguousarray(part) for part in np.hsplit(block["scales"], [8]))
    codes = _spread(block["qs"], 2, 32) | _spread(block["hmask"], 1, 32, 2)
    return {"codes": codes, "scales": block["d"], "sub_scales": (_spread(low, 4, 8) | _spread(high, 2, 4, 4)) - 32}


def _q4_q5_k(block: Fields) -> Fields:
    """Twelve bytes hold sixteen factors of 6 bits. The last four of each kind are split over two bytes."""
    codes = _spread(block["qs"], 4, 32)
    if "qh" in block:
        codes |= _spread(block["qh"], 1, 32, 4)
    scales, offsets, shared = block["scales"].view(np.uint32).T

    def factors(own: Array, nibbles: Array) -> Array:
        return np.stack([own & 0x3F3F3F3F, nibbles & 0x0F0F0F0F | own >> 2 & 0x30303030], 1)

    fields = {"sub_scales": factors(scales, shared), "sub_offsets": factors(offsets, shared >> 4)}
    return {"codes": codes, "scales": block["d"], "offsets": _negated(block["dmin"])} | fields


def _q6_k(block: Fields) -> Fields:
    codes = _spread(block["ql"], 4, 64) | _spread(block["qh"], 2, 32, 4)
    return {"codes": codes, "scales": block["d"], "sub_scales": block["scales"]}


def _mxfp4(block: Fields) -> Fields:
    """The table holds twice each value, so the scale is 2 ** (e - 128). The lowest two are subnormal in bfloat16."""
    exponents = block["e"].astype(np.uint16)
    scales = np.where(exponents < 2, 0x20 << (exponents & 1), exponents - 1 << 7)
    return {"codes": _spread(block["qs"], 4, 16), "scales": scales}


def _iq4(block: Fields) -> Fields:
    fields = {"codes": _IQ4_CODES.take(_spread(block["qs"], 4, 16)), "scales": block["d"]}
    if "scales_l" in block:
        fields["sub_scales"] = (_spread(block["scales_l"], 4, 1) | _spread(block["scales_h"], 2, 1, 4)) - 32
    return fields


_IQ4_CODES = (np.array(IQ4_NL.kvalues) + 128).astype(np.uint8)
_TWO_LEVELS: dict[str, Any] = {"block": 256, "offsets": True, "sub_scales": True, "sub_offsets": True}
_SCALES_OF_16: dict[str, Any] = {"block": 256, "group": 16, "sub_scales": True}

BLOCK_TYPES = {
    Type.Q4_0: BlockType(Scheme(4, zero=8), {"d": 2, "qs": 16}, _q4_q5),
    Type.Q4_1: BlockType(Scheme(4, offsets=True), {"d": 2, "m": 2, "qs": 16}, _q4_q5),
    Type.Q5_0: BlockType(Scheme(5, zero=16), {"d": 2, "qh": 4, "qs": 16}, _q4_q5),
    Type.Q5_1: BlockType(Scheme(5, offsets=True), {"d": 2, "m": 2, "qh": 4, "qs": 16}, _q4_q5),
    Type.Q8_0: BlockType(Scheme(8, zero=128), {"d": 2, "qs": 32}, _q8),
    Type.Q4_K: BlockType(Scheme(4, **_TWO_LEVELS), {"d": 2, "dmin": 2, "scales": 12, "qs": 128}, _q4_q5_k),
    Type.Q5_K: BlockType(Scheme(5, **_TWO_LEVELS), {"d": 2, "dmin": 2, "scales": 12, "qh": 32, "qs": 128}, _q4_q5_k),
    Type.Q6_K: BlockType(Scheme(6, zero=32, **_SCALES_OF_16), {"ql": 128, "qh": 64, "scales": 16, "d": 2}, _q6_k),
    Type.MXFP4: BlockType(
        Scheme(4, zero=12, scale_type="bfloat16", table=tuple(12 + value for value in MXFP4.kvalues)),
        {"e": 1, "qs": 16},
        _mxfp4,
    ),
    Type.Q2_K: BlockType(
        Scheme(4, group=16, **_TWO_LEVELS), {"scales": 16, "qs": 64, "d": 2, "dmin": 2}, _q2_k, widened=True
    ),
    Type.Q3_K: BlockType(
        Scheme(4, zero=4, **_SCALES_OF_16), {"hmask": 32, "qs": 64, "scales": 12, "d": 2}, _q3_k, widened=True
    ),
    Type.IQ4_NL: BlockType(Scheme(8, zero=128), {"d": 2, "qs": 16}, _iq4, widened=True),
    Type.IQ4_XS: BlockType(
        Scheme(8, zero=128, block=256, sub_scales=True),
        {"d": 2, "scales_h": 2, "scales_l": 4, "qs": 128},
        _iq4,
        widened=True,
    ),
}
