"""compressed-tensors, as llm-compressor writes it. Each config group gives the scheme of the layers that it targets.

A layer that `ignore` names, or that no group targets, is stored as floats. So its tensors say whether it is quantized.
"""

import re
from typing import Literal, Self

import torch
from pydantic import BaseModel, PositiveInt, field_validator, model_validator

from tandem.workers.checkpoint.quantization import mxfp4
from tandem.workers.checkpoint.quantization.fp8 import float8_weight
from tandem.workers.checkpoint.quantization.integers import (
    Bits,
    input_order,
    integer_weight,
    unpack_inputs,
    unpack_outputs,
)
from tandem.workers.checkpoint.quantization.layer import EXPONENT_TYPES, SCALE_TYPES, Layer, Method, Rows, Tiling, fits
from tandem.workers.checkpoint.quantized import Quantized
from tandem.workers.checkpoint.tensor_files import Header
from tandem.workers.errors import quote

PACKED, SCALE, ZERO_POINT, G_IDX = ".weight_packed", ".weight_scale", ".weight_zero_point", ".weight_g_idx"
FORMATS = {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"}
FORMATS |= {"mxfp4-pack-quantized", "mxfp8-quantized"}


class WeightArguments(BaseModel):
    num_bits: Bits = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: PositiveInt | Literal[-1] | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: bool | str | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.strategy == "group" and not self.group_size:
            raise ValueError("the strategy 'group' needs a group_size")
        if self.strategy == "block" and not self.block_structure:
            raise ValueError("the strategy 'block' needs a block_structure")
        if self.type == "float" and not self.symmetric:
            raise ValueError("floats cannot have zero points")
        return self

    def tiling(self, outputs: int, inputs: int) -> Tiling:
        if self.strategy == "block" and self.block_structure:
            return Tiling((outputs, inputs), *self.block_structure)
        if self.strategy == "tensor" or not (self.strategy or self.group_size):
            return Tiling((outputs, inputs), outputs, inputs)
        grouped = self.strategy != "channel" and self.group_size != -1
        return Tiling((outputs, inputs), 1, self.group_size if grouped and self.group_size else inputs)


class Formatted(BaseModel):
    format: str | None = None

    @field_validator("format")
    @classmethod
    def _is_supported(cls, name: str | None) -> str | None:
        if name and name not in FORMATS:
            raise ValueError("only dense INT4, INT8, FP8 and MXFP4 weights are supported")
        return name


class Group(Formatted):
    targets: list[str]  # names of layers or of classes, and regular expressions after `re:`
    weights: WeightArguments | None = None

    @field_validator("targets")
    @classmethod
    def _are_patterns(cls, targets: list[str]) -> list[str]:
        for target in targets:
            try:
                re.compile(target[3:] if target.startswith("re:") else "")
            except re.error as error:
                raise ValueError(f"{quote(target)} is no regular expression: {error}") from None
        return targets

    def rank(self, name: str) -> int:
        """Lower is a closer match: by name, by pattern, by class, and last one that names only other layers."""
        patterns = [target[3:] for target in self.targets if target.startswith("re:")]
        matches = (name in self.targets, any(re.match(p, name) for p in patterns), "Linear" in self.targets, True)
        return matches.index(True)


class Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class TransformPlace(BaseModel):
    location: Literal["weight_input", "weight_output"]  # the others are applied to activations, as the model runs


class Transform(BaseModel):
    apply: list[TransformPlace] = []


class Transforms(BaseModel):
    config_groups: dict[str, Transform] = {}


class CompressedTensors(Formatted, Method):
    sparsity_config: Sparsity | None = None
    transform_config: Transforms | None = None
    config_groups: dict[str, Group] = {}

    def weight_of(self, key: str, header: Header) -> str | None:
        if key.endswith(".weight") and (header.dtype == "I8" or header.dtype.startswith("F8")):
            return key
        return key.rpartition("_")[0] if key.endswith((PACKED, SCALE)) else None

    def read(self, layer: Layer) -> Quantized:
        part = PACKED if PACKED in layer or ".weight" not in layer else ".weight"
        header = layer.header(part, [2])
        if header.dtype in SCALE_TYPES:
            raise layer.error(part, "as floats beside a scale: save the model compressed")
        outputs, inputs = header.shape
        if part == PACKED and header.dtype == "U8":
            return _read_mxfp4(layer, outputs, 2 * inputs)
        if part == PACKED:
            outputs, inputs = layer.tensor(".weight_shape", ("I64", "I32"), 2)().tolist()
            if min(outputs, inputs) < 1:
                raise layer.error(".weight_shape", f"with the shape {(outputs, inputs)}")
        arguments = self._arguments(layer, header, outputs, inputs)
        tiling = arguments.tiling(outputs, inputs)
        if arguments.actorder in (True, "group", "dynamic") and tiling.grid[1] > 1:
            layer.header(G_IDX)
        if arguments.type == "int":
            return _read_integers(layer, arguments, tiling)
        if input_order(layer, G_IDX, tiling) is not None:
            raise layer.error(G_IDX, "for floats, and act-order is supported only for integers")
        return float8_weight(layer, SCALE, tiling)

    def _arguments(self, layer: Layer, codes: Header, outputs: int, inputs: int) -> WeightArguments:
        """Those of the closest group that fits the tensors.

        Targets alone cannot decide: they name the modules of the model as it was loaded, which the file may not.
        """
        groups = sorted(self.config_groups.values(), key=lambda group: group.rank(layer.stored_name(SCALE)))
        kind, scales = "float" if codes.dtype.startswith("F8") else "int", layer.header(SCALE).shape
        if not (candidates := [group.weights for group in groups if group.weights and group.weights.type == kind]):
            raise layer.error(layer.weight, f"as {codes.dtype}, but no config group has weights of type {kind}")

        def fit(arguments: WeightArguments) -> bool:
            bits = codes.dtype != "I32" or codes.shape[1] == -(-inputs * arguments.num_bits // 32)
            zeros = arguments.symmetric != (ZERO_POINT in layer)
            return bits and zeros and fits(scales, arguments.tiling(outputs, inputs).grid)

        return next(filter(fit, candidates), candidates[0])


def _read_mxfp4(layer: Layer, outputs: int, inputs: int) -> Quantized:
    scales = layer.scales(SCALE, EXPONENT_TYPES, outputs, -(-inputs // mxfp4.BLOCK))
    return mxfp4.mxfp4_weight((outputs, inputs), layer.tensor(PACKED, ["U8"], outputs, inputs // 2), scales)


def _read_integers(layer: Layer, arguments: WeightArguments, tiling: Tiling) -> Quantized:
    """Packed values are stored plus half their range, and the others as signed bytes."""
    (outputs, inputs), packed = tiling.shape, PACKED in layer
    bits: Bits = arguments.num_bits if packed else 8
    each, middle = 32 // bits, 2 ** (bits - 1)
    if packed:
        stored = layer.tensor(PACKED, ["I32"], outputs, -(-inputs // each))
    else:
        stored = layer.tensor(".weight", ["I8"], outputs, inputs)

    def codes(rows: slice) -> torch.Tensor:
        return unpack_inputs(stored()[rows], bits, inputs) if packed else stored()[rows].view(torch.uint8) + middle

    scales = tiling.by_row(layer.scales(SCALE, SCALE_TYPES, *tiling.grid))
    zeros = None if arguments.symmetric else _zero_points(layer, tiling, bits)
    block = layer.block(SCALE, tiling.inputs, inputs)
    return integer_weight(tiling, block, bits, codes, scales, zeros, input_order(layer, G_IDX, tiling))


def _zero_points(layer: Layer, tiling: Tiling, bits: Bits) -> Rows:
    outputs, each = tiling.shape[0], 32 // bits
    if layer.header(ZERO_POINT).dtype == "I32" and tiling.outputs == 1:
        words = layer.tensor(ZERO_POINT, ["I32"], -(-outputs // each), tiling.grid[1])
        return lambda rows: unpack_outputs(words(), range(each), rows, outputs)
    signed = layer.tensor(ZERO_POINT, ["I8"], *tiling.grid)
    return lambda rows: tiling.by_row(signed)(rows).view(torch.uint8) + 2 ** (bits - 1)
