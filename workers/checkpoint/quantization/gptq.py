"""GPTQ, as AutoGPTQ and GPTQModel write it. Codes are packed along the inputs, and zero points along the outputs."""

import re
from typing import Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, field_validator
from torch import Tensor

from tandem.workers.checkpoint.quantization.integers import (
    Bits,
    input_order,
    integer_weight,
    unpack_inputs,
    unpack_outputs,
)
from tandem.workers.checkpoint.quantization.layer import SCALE_TYPES, Layer, Method, Tiling
from tandem.workers.checkpoint.quantized import Quantized
from tandem.workers.checkpoint.tensor_files import Header

ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class Override(BaseModel):
    bits: Bits | None = None
    group_size: PositiveInt | Literal[-1] | None = None


class Gptq(Method):
    bits: Bits
    group_size: PositiveInt | Literal[-1] = 128
    desc_act: bool | None = False
    format: Literal["gptq", "gptq_v2"] = Field("gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: Literal[False] = False
    dynamic: dict[re.Pattern[str], Override] = {}  # by the layer's name; the first match counts

    @field_validator("dynamic", mode="before")
    @classmethod
    def _positive_patterns(cls, rules: object) -> object:
        """A pattern that starts with `-:` names layers that are stored as floats."""
        if not isinstance(rules, dict):
            return rules or {}
        return {key.removeprefix("+:"): rule for key, rule in rules.items() if not key.startswith("-:")}

    def weight_of(self, key: str, header: Header) -> str | None:
        return key.removesuffix("qweight") + "weight" if key.endswith(".qweight") else None

    def read(self, layer: Layer) -> Quantized:
        words, outputs = layer.header(".qweight", [2]).shape
        bits, group = self._settings(layer)
        each = 32 // bits
        tiling = Tiling((outputs, words * each), 1, group if group > 0 else words * each)
        codes = layer.tensor(".qweight", ["I32"], words, outputs)
        scales = layer.scales(".scales", SCALE_TYPES, tiling.grid[1], outputs)
        zeros = layer.tensor(".qzeros", ["I32"], tiling.grid[1], -(-outputs // each))
        if self.desc_act and tiling.grid[1] > 1:
            layer.header(".g_idx")

        def zero_points(rows: slice) -> Tensor:
            # Version 1 stores each less 1. A zero point of 0 borrows from its neighbour, so whole words are added to.
            plus = ONE_IN_EACH_FIELD[bits] if self.format == "gptq" else 0
            return unpack_outputs(zeros().T, range(each), rows, outputs, plus=plus)

        return integer_weight(
            tiling,
            layer.block(".scales", tiling.inputs, tiling.shape[1]),
            bits,
            lambda rows: unpack_inputs(codes().T[rows], bits, tiling.shape[1]),
            lambda rows: scales().T[rows],
            zero_points,
            input_order(layer, ".g_idx", tiling),
        )

    def _settings(self, layer: Layer) -> tuple[Bits, int]:
        for pattern, override in self.dynamic.items():
            if pattern.match(layer.stored_name(".qweight")):
                return override.bits or self.bits, override.group_size or self.group_size
        return self.bits, self.group_size
