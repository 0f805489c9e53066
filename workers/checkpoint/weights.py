"""A checkpoint's tensors, read one at a time."""

import json
import math
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from tandem.workers.checkpoint.quantized import Weight
from tandem.workers.checkpoint.text_model import text_names
from tandem.workers.errors import StartupError, quote

FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}


class Weights:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.parameters = 0
        self.stored_bytes = 0
        self._types: set[str] = set()
        self._files: dict[str, Path] = {}
        try:
            files = {key: path for path in _shards(folder) for key in safe_open(path, "pt").keys()}  # noqa: SIM118
            self._stored_names = text_names(folder, files)
            for path in _shards(folder):
                with safe_open(path, "pt") as file:
                    for own, key in self._stored_names.items():
                        if files[key] != path:
                            continue
                        self._files[own] = path
                        stored = file.get_slice(key)
                        self._types.add(stored.get_dtype())
                        count = math.prod(stored.get_shape())
                        self.parameters += count
                        self.stored_bytes += count * FLOAT_BYTES.get(stored.get_dtype(), 1)
        except (SafetensorError, OSError, ValueError, KeyError) as error:
            raise StartupError(f"model {quote(name)} has damaged weights ({error}): download it again") from None

    @property
    def dtype(self) -> torch.dtype:
        """A type that holds every stored weight exactly. The one in config.json may be wrong."""
        floats = self._types & FLOAT_BYTES.keys()
        return torch.bfloat16 if floats == {"BF16"} else torch.float16 if floats == {"F16"} else torch.float32

    def __contains__(self, key: str) -> bool:
        return key in self._files

    def read(self, key: str, *shape: int) -> torch.Tensor:
        """The tensor in its stored type. It maps its file anew, so its pages are released when it is."""
        if key not in self._files:
            raise StartupError(f"model {quote(self.name)} lacks the tensor {key}: its weights do not fit config.json")
        with safe_open(self._files[key], "pt") as file:
            tensor = file.get_tensor(self._stored_names[key])
        if tensor.shape != shape:
            raise StartupError(
                f"model {quote(self.name)} has {key} of shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise StartupError(f"model {quote(self.name)} has {key} as {tensor.dtype}: use an unquantized checkpoint")
        return tensor

    def read_weight(self, key: str, *shape: int) -> Weight:
        """A stack of experts, [experts, outputs, inputs], is returned as one matrix."""
        return self.read(key, *shape).flatten(0, -2)


def _shards(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.is_file():
        return [whole]
    if index.is_file():
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return sorted(folder.glob("model*.safetensors"))
