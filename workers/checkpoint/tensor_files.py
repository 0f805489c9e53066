"""The text model's tensors in a folder's safetensors files, exactly as they are stored."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from tandem.workers.checkpoint.text_model import text_names
from tandem.workers.errors import StartupError, one_line, quote

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
INTEGERS = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool}


@dataclass(frozen=True, slots=True)
class Header:
    key: str  # in the file
    dtype: str  # safetensors' name for it
    shape: tuple[int, ...]
    path: Path
    offset: int
    nbytes: int

    @property
    def count(self) -> int:
        return math.prod(self.shape)


class TensorFiles:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        try:
            stored = {key: header for path in _shards(folder) for key, header in _headers(path).items()}
        except (SafetensorError, OSError, ValueError, KeyError) as error:
            raise self.error(f"has damaged weights ({one_line(error)}): download it again") from None
        self.headers = {key: stored[name] for key, name in text_names(folder, stored).items()}

    def map(self, key: str) -> torch.Tensor:
        """Each call maps the tensor anew, so its pages are released when it is. Floats of 8 bits come as uint8."""
        header = self.headers[key]
        dtype = (FLOATS | INTEGERS).get(header.dtype, torch.uint8)
        if not header.nbytes:
            return torch.empty(header.shape, dtype=dtype)
        data = np.memmap(header.path, np.uint8, "c", header.offset, header.nbytes)
        aligned = data.copy() if header.offset % dtype.itemsize else data
        return torch.from_numpy(aligned).view(dtype).view(header.shape)

    def error(self, fault: str) -> StartupError:
        return StartupError(f"model {quote(self.name)} {' '.join(fault.split())}")


def _headers(path: Path) -> dict[str, Header]:
    # The library checks the header against the file, but gives no offsets. Opening the file for each tensor instead
    # would parse the header each time, and a mixture of experts has tens of thousands.
    with safe_open(path, "pt"), path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    entries.pop("__metadata__", None)
    return {
        key: Header(key, entry["dtype"], tuple(entry["shape"]), path, data + start, end - start)
        for key, entry in entries.items()
        for start, end in [entry["data_offsets"]]
    }


def _shards(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.is_file():
        return [whole]
    if index.is_file():
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return sorted(folder.glob("model*.safetensors"))
