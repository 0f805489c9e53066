"""AWQ in AutoAWQ's GEMM layout. Codes and zero points are both packed along the outputs."""

from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field, PositiveInt

from tandem.workers.checkpoint.quantization.integers import integer_weight, unpack_outputs
from tandem.workers.checkpoint.quantization.layer import SCALE_TYPES, Layer, Method, Tiling
from tandem.workers.checkpoint.quantized import Quantized
from tandem.workers.checkpoint.tensor_files import Header

FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # of a word's eight outputs


class Awq(Method):
    bits: Literal[4] = 4
    group_size: PositiveInt | Literal[-1] = 128
    version: Annotated[Literal["gemm"], BeforeValidator(lambda name: str(name).lower())] = Field(
        "gemm", validation_alias=AliasChoices("version", "format", "checkpoint_format")
    )

    def weight_of(self, key: str, header: Header) -> str | None:
        return key.removesuffix("qweight") + "weight" if key.endswith(".qweight") else None

    def read(self, layer: Layer) -> Quantized:
        inputs, words = layer.header(".qweight", [2]).shape
        outputs = words * len(FIELDS)
        tiling = Tiling((outputs, inputs), 1, self.group_size if self.group_size > 0 else inputs)
        codes = layer.tensor(".qweight", ["I32"], inputs, words)
        scales = layer.scales(".scales", SCALE_TYPES, tiling.grid[1], outputs)
        zeros = layer.tensor(".qzeros", ["I32"], tiling.grid[1], words)
        return integer_weight(
            tiling,
            layer.block(".scales", tiling.inputs, inputs),
            self.bits,
            lambda rows: unpack_outputs(codes().T, FIELDS, rows, outputs),
            lambda rows: scales().T[rows],
            lambda rows: unpack_outputs(zeros().T, FIELDS, rows, outputs),
        )
