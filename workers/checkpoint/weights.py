"""A safetensors checkpoint's tensors, read one at a time.

A quantized weight is stored as several tensors. It appears here as one, under the name that it had before.
"""

import json
import math
from pathlib import Path

import torch

from tandem.workers.checkpoint.quantization import method_of
from tandem.workers.checkpoint.quantization.layer import Layer
from tandem.workers.checkpoint.quantized import Quantized, Weight
from tandem.workers.checkpoint.tensor_files import FLOATS, INTEGERS, TensorFiles

PACKED_SUFFIXES = (".qweight", ".weight_packed")


class Weights:
    """Every quantized weight is checked against the config when this is made, from its headers and its scales."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        method = method_of(name, json.loads((folder / "config.json").read_bytes()))
        self._files = TensorFiles(name, folder)
        self._plain = dict(self._files.headers)
        self._quantized: dict[str, Quantized] = {}
        shapes = {}
        for key, header in self._files.headers.items():
            found = method.weight_of(key, header) if method else None
            if method and found and found not in self._quantized:
                layer = Layer(self._files, found)
                weight = self._quantized[found] = method.read(layer)
                shapes[found] = (*layer.stack, len(weight) // math.prod(layer.stack), weight.shape[1])
                for part in layer.keys:
                    self._plain.pop(part, None)
            elif not found and key.endswith(PACKED_SUFFIXES):
                raise self._files.error(f"has {key}, which no quantization_config in its config.json explains")
        self.shapes = {key: header.shape for key, header in self._plain.items()} | shapes
        self.stored_bytes = sum(header.nbytes for header in self._plain.values())
        self.stored_bytes += sum(weight.nbytes for weight in self._quantized.values())
        self.parameters = sum(map(math.prod, self.shapes.values()))

    @property
    def dtype(self) -> torch.dtype:
        """A type that holds every weight that is not quantized exactly. The one in config.json may be wrong."""
        scales = "_scale" if self._quantized else ()  # of activations, which nothing reads
        floats = {header.dtype for key, header in self._plain.items() if not key.endswith(scales)} & FLOATS.keys()
        return torch.bfloat16 if floats == {"BF16"} else torch.float16 if floats == {"F16"} else torch.float32

    def __contains__(self, key: str) -> bool:
        return key in self.shapes

    def read(self, key: str, *shape: int) -> torch.Tensor:
        """The tensor in its stored type, or as float32 if it is quantized."""
        self._check_shape(key, shape)
        if key in self._quantized:
            return self._quantized[key].dequantize().view(shape)
        dtype = self._plain[key].dtype
        if dtype not in FLOATS and (dtype not in INTEGERS or key.endswith((".weight", ".bias"))):
            raise self._files.error(f"has {key} as {dtype}, which no quantization_config in its config.json explains")
        return self._files.map(key)

    def read_weight(self, key: str, *shape: int) -> Weight:
        """A stack of experts, [experts, outputs, inputs], is returned as one matrix."""
        self._check_shape(key, shape)
        return self._quantized[key] if key in self._quantized else self.read(key, *shape).flatten(0, -2)

    def _check_shape(self, key: str, shape: tuple[int, ...]) -> None:
        if key not in self.shapes:
            raise self._files.error(f"lacks the tensor {key}: its weights do not fit config.json")
        if self.shapes[key] != shape:
            raise self._files.error(f"has {key} of shape {self.shapes[key]}, but config.json implies {shape}")
