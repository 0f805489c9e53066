"""A GGUF file's metadata and its table of tensors. Every count and offset is checked before it is used."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from tandem.workers.errors import quote

# Each is many times what the largest published files have.
MAX_HEADER_BYTES = 2**27
MAX_ENTRIES = 2**15  # of the metadata, and of the table of tensors
MAX_ARRAY = 2**22
MAX_DIMENSIONS = 4

_START, _ARRAY, _LENGTH = struct.Struct("<4sIQQ"), struct.Struct("<IQ"), struct.Struct("<Q")


class Damaged(ValueError):
    """The message completes "the file is damaged: ..."."""


class Truncated(Damaged):
    """The file ends inside its header."""


class Unsupported(ValueError):
    """The file may be sound. The message completes "the file is not supported: ..."."""


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order, so a row is the last dimension
    path: Path
    offset: int  # in the file

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // weights * size

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.row_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(path: Path, *, whole: bool = True) -> Header:
    """Unless the file is `whole`, it may end anywhere after its header."""
    _check_start(path)
    try:
        reader = _Reader(path)
    except (Damaged, Unsupported):
        raise
    except (ValueError, KeyError) as error:  # a repeated key, a name that is not UTF-8, an unknown type of value
        raise Damaged(f"its header cannot be parsed ({quote(str(error))})") from None
    tensors = [_tensor(field, path, int(reader.data_offset)) for field in reader.tensor_fields]
    _check_layout(tensors, path.stat().st_size if whole else math.inf, int(reader.alignment))
    return Header({key: _value(field) for key, field in reader.fields.items()}, {each.name: each for each in tensors})


def holds_header(path: Path) -> bool:
    """Whether this start of a file is enough to read its header, or to refuse it."""
    try:
        read_header(path, whole=False)
    except (Damaged, Unsupported) as error:
        return not isinstance(error, Truncated)
    return True


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise Unsupported("it is a Git LFS pointer, and `git lfs pull` fetches the file itself")
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        raise Unsupported("it is in GGML, the format that came before GGUF")
    if not b"GGUF".startswith(start[:4]):
        raise Damaged(f"it begins with {quote(start[:16])}, not with 'GGUF'")
    if len(start) < _START.size:
        raise Truncated(f"it has only {len(start)} bytes")
    _, version, tensors, keys = _START.unpack_from(start)
    if version not in (2, 3):
        raise Unsupported("it is big-endian" if version >> 24 in (2, 3) else f"it has version {version}, not 2 or 3")
    for count, what in ((tensors, "tensors"), (keys, "metadata keys")):
        if count > MAX_ENTRIES:
            raise Damaged(f"it claims {count} {what}, and the limit is {MAX_ENTRIES}")


class _Reader(GGUFReader):
    """The package's reader trusts every length, and makes two arrays of each token, which takes seconds."""

    def _check_end(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise Damaged(f"its header claims {end} bytes or more, and the limit is {MAX_HEADER_BYTES}")
        if end > len(self.data):
            raise Truncated(f"it ends inside its header, after {len(self.data)} bytes")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._check_end(int(offset) + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        """An array becomes one part."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        number, count = _ARRAY.unpack(self._get(orig_offs, np.uint8, _ARRAY.size))
        kind, start = GGUFValueType(number), orig_offs + _ARRAY.size
        if count > MAX_ARRAY:
            raise Damaged(f"it claims an array of {count} values, and the limit is {MAX_ARRAY}")
        if kind == GGUFValueType.ARRAY:
            raise Unsupported("its metadata has an array of arrays")
        if kind == GGUFValueType.STRING:
            strings, end = self._get_strings(start, count)
            return end - orig_offs, [strings], [0], [GGUFValueType.ARRAY, kind]
        numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
        return _ARRAY.size + numbers.nbytes, [numbers.tolist()], [0], [GGUFValueType.ARRAY, kind]

    def _get_strings(self, end: int, count: int) -> tuple[list[str], int]:
        data, strings = self.data.data[:MAX_HEADER_BYTES], []
        limit, length_at = len(data), _LENGTH.unpack_from
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + length_at(data, end)[0] if start <= limit else start
            if end > limit:
                self._check_end(end)
            strings.append(str(data[start:end], "utf-8", "replace"))
        return strings, end

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """Map no tensor: pages of a mapping that stays open count as the process's memory."""
        self.tensor_fields = fields


def _value(field: ReaderField) -> Any:
    last: Any = field.parts[-1]
    if field.types[0] == GGUFValueType.STRING:
        return str(last, "utf-8", "replace")
    return last if field.types[0] == GGUFValueType.ARRAY else last.item()


def _tensor(field: ReaderField, path: Path, data_offset: int) -> StoredTensor:
    *_, dimensions, number, offset = field.parts
    name = quote(field.name)
    if not 0 < len(dimensions) <= MAX_DIMENSIONS:
        raise Damaged(f"its tensor {name} claims {len(dimensions)} dimensions")
    if number.item() not in GGML_QUANT_SIZES:
        raise Unsupported(f"its tensor {name} has the unknown type {number.item()}")
    kind, shape = GGMLQuantizationType(number.item()), tuple(dimensions.tolist()[::-1])
    if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
        raise Damaged(f"its tensor {name} has the shape {shape}, which {kind.name} cannot hold")
    return StoredTensor(field.name, kind, shape, path, data_offset + offset.item())


def _check_layout(tensors: list[StoredTensor], size: float, alignment: int) -> None:
    """As llama.cpp demands, each tensor starts where the one before it ends, but for the alignment."""
    names: set[str] = set()
    end = None
    for tensor in sorted(tensors, key=lambda each: each.offset):
        if tensor.name in names:
            raise Damaged(f"it has two tensors named {quote(tensor.name)}")
        if tensor.offset % alignment or (end and not 0 <= tensor.offset - end < alignment):
            raise Damaged(f"its tensor {quote(tensor.name)} does not start where the one before it ends")
        names.add(tensor.name)
        end = tensor.end
    if end and end > size:
        raise Damaged(f"it is cut off after {size} of {end} bytes")
