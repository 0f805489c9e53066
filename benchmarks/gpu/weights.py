"""Checkpoints of random weights. A tensor is made on the device when it is read, and is the same each time."""

import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig

from tandem.workers.checkpoint.quantization import mxfp4
from tandem.workers.checkpoint.quantized import BlockQuantized, Blocks, Float8, Quantized, Scheme, Weight
from tandem.workers.models.transformers_support import build_without_weights

SAFETENSORS_SCHEMES = {
    "AWQ": Scheme(4, block=128, offsets=True, sub_offsets=True),
    "GPTQ": Scheme(4, zero=8, block=128),  # made with act-order
    "INT8": Scheme(8, zero=128, block=256, scale_type="bfloat16"),
    "MXFP4": mxfp4.SCHEME,
}
SHARD_BYTES = 2 * 10**9
EMBEDDING = "model.embed_tokens.weight"


def schemes() -> dict[str, Scheme]:
    """Every format but FP8."""
    from tandem.workers.checkpoint.gguf.blocks import BLOCK_TYPES

    return {kind.name: block.scheme for kind, block in BLOCK_TYPES.items()} | SAFETENSORS_SCHEMES


class RandomWeights:
    name = "random"

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        deviation: float,
        dtype: torch.dtype,
        device: torch.device,
        form: str | None = None,
    ) -> None:
        """With a `form`, the weights of the layers' projections are in that quantized format."""
        self.shapes, self.dtype, self.device = dict(shapes), dtype, device
        self._deviation, self._form = deviation, form

    @classmethod
    def of(cls, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device, form: str | None = None) -> Self:
        shapes = {key: tuple(each.shape) for key, each in build_without_weights(cls.name, config).named_parameters()}
        return cls(shapes, config.initializer_range, dtype, device, form)

    def __contains__(self, key: str) -> bool:
        return key in self.shapes

    def read(self, key: str, *shape: int) -> Tensor:
        """A quantized weight comes as float32."""
        assert shape == self.shapes[key], key
        if self._is_quantized(key):
            with self.device:
                return self.read_weight(key, *shape).dequantize().view(shape)
        values, generator = torch.empty(shape, dtype=self.dtype, device=self.device), self._generator(key)
        if key.endswith("bias"):
            return values.normal_(0, 0.2, generator=generator)
        if len(shape) == 1:  # a norm weight of 1 would hide its own absence
            return values.uniform_(0.75, 1.25, generator=generator)
        return values.normal_(0, self._deviation, generator=generator)

    def read_weight(self, key: str, *shape: int) -> Weight:
        if not self._is_quantized(key):
            return self.read(key, *shape).flatten(0, -2)
        assert self._form
        return _quantized(self._form, (math.prod(shape[:-1]), shape[-1]), self._deviation, self._generator(key))

    def bytes_of_a_pass(self, expert_share: float = 1.0) -> float:
        """Of the weights that one row reads: all but an embedding that is not also the head, and the unused experts."""
        total = 0.0
        for key, shape in self.shapes.items():
            if key != EMBEDDING or "lm_head.weight" not in self:
                is_quantized = self._is_quantized(key)
                size = self.read_weight(key, *shape).nbytes if is_quantized else math.prod(shape) * self.dtype.itemsize
                total += size * (expert_share if ".experts." in key else 1)
        return total

    def save(self, folder: Path) -> None:
        """As safetensors, in shards."""
        shards: list[list[str]] = [[]]
        for key in self.shapes:
            if sum(math.prod(self.shapes[each]) for each in shards[-1]) * self.dtype.itemsize > SHARD_BYTES:
                shards.append([])
            shards[-1].append(key)
        for number, keys in enumerate(shards, 1):
            tensors = {key: self.read(key, *self.shapes[key]).cpu() for key in keys}
            save_file(tensors, folder / f"model-{number:05}-of-{len(shards):05}.safetensors", {"format": "pt"})

    def _is_quantized(self, key: str) -> bool:
        return bool(self._form) and key.endswith(("_proj", "_proj.weight"))

    def _generator(self, key: str) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(zlib.crc32(key.encode()))


def _quantized(form: str, shape: tuple[int, int], deviation: float, generator: torch.Generator) -> Quantized:
    """Its values have a mean of 0 and about that deviation."""
    (outputs, inputs), drawn = shape, {"generator": generator, "device": generator.device}

    def integers(low: int, high: int, each: int, dtype: torch.dtype = torch.int8) -> Tensor:
        return torch.randint(low, high, (outputs, -(-inputs // each)), dtype=dtype, **drawn)

    def scales(block: int, size: float) -> Tensor:
        return size * (integers(0, 2, block) * 2 - 1) * (0.5 + torch.rand(outputs, -(-inputs // block), **drawn))

    if form == "FP8":
        codes = (50 * torch.randn(shape, dtype=torch.float16, **drawn)).to(torch.float8_e4m3fn).view(torch.uint8)
        factors = scales(128, deviation / 50)
        return Float8(128, shape, lambda rows: Blocks(codes[rows], factors[rows]))
    scheme = SAFETENSORS_SCHEMES.get(form) or schemes()[form]
    levels, unit, scale_type = 2**scheme.bits, 48 if scheme.sub_scales else 1, getattr(torch, scheme.scale_type)
    factors = scales(scheme.block, deviation * 12**0.5 / levels / unit)
    offsets = -factors * unit * (levels / 2 - scheme.zero) / (8 if scheme.sub_offsets else 1)
    fields = (
        integers(0, levels, 1, torch.uint8),
        factors.to(scale_type),
        offsets.to(scale_type) if scheme.offsets else None,
        integers(33, 64, scheme.group) if scheme.sub_scales else None,
        integers(6, 11, scheme.group) if scheme.sub_offsets else None,
    )
    order = torch.randperm(inputs, **drawn) if form == "GPTQ" else None
    return BlockQuantized(scheme, shape, lambda rows: Blocks(*(f if f is None else f[rows] for f in fields)), order)
