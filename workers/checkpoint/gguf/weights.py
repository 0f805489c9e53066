"""A GGUF file's tensors, under their names in transformers. Each read maps only its own rows, and releases them."""

import math
from collections.abc import Iterable

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from tandem.workers.checkpoint.gguf.blocks import BLOCK_TYPES, Array
from tandem.workers.checkpoint.gguf.header import StoredTensor
from tandem.workers.checkpoint.gguf.names import View
from tandem.workers.checkpoint.quantized import BlockQuantized, Blocks, Weight
from tandem.workers.errors import StartupError, quote

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
WIDE = torch.float16  # what a type with no scheme becomes
BATCH_WEIGHTS = 2**21  # widened at a time


class GgufWeights:
    def __init__(self, name: str, views: dict[str, View]) -> None:
        self.name, self._views = name, views
        self._tensors = {view.tensor for view in views.values()}
        self.shapes = {key: view.shape for key, view in views.items()}
        self.parameters = sum(math.prod(tensor.shape) for tensor in self._tensors)
        self.stored_bytes = _loaded_bytes(self._tensors)
        matrices = {tensor.type for tensor in self._tensors if len(tensor.shape) > 1}
        self.dtype = torch.float16 if matrices == {Type.F16} else torch.bfloat16

    def widening(self) -> str | None:
        """What it costs that some of the types have no kernel of their own."""
        as_stored = FLOATS.keys() | {kind for kind, each in BLOCK_TYPES.items() if not each.widened}
        if not (tensors := [tensor for tensor in self._tensors if tensor.type not in as_stored]):
            return None
        kinds = sorted({tensor.type for tensor in tensors})
        bits = [f"{k.name} to {BLOCK_TYPES[k].scheme.bits if k in BLOCK_TYPES else 16} bits" for k in kinds]
        before, after = sum(tensor.end - tensor.offset for tensor in tensors), _loaded_bytes(tensors)
        return (
            f"model {quote(self.name)} is widened ({', '.join(bits)}): {before / 1e6:.0f} MB of it take "
            f"{after / 1e6:.0f} MB, so each token reads {self.stored_bytes / (self.stored_bytes - after + before):.1f} "
            "times the bytes; a Q4_K_M or Q4_0 file runs as it is stored"
        )

    def __contains__(self, key: str) -> bool:
        return key in self._views

    def read(self, key: str, *shape: int) -> Tensor:
        """Floats keep their type, and quantized values become float32."""
        view = self._view(key, shape)
        if len(shape) > 1:
            return self._floats(view, torch.float32)
        values = _decode(_map_rows(view.tensor, 0, 1), view.tensor.type)[0]
        self._check_finite(view, values)
        values = values[_stored_order(np.arange(len(values)), view.head_size)]
        return values.float() - view.added if view.added else values

    def read_weight(self, key: str, *shape: int) -> Weight:
        view, (outputs, inputs) = self._view(key, shape), shape
        if not (kind := BLOCK_TYPES.get(view.tensor.type)):
            return self._floats(view, WIDE)

        def read(rows: slice) -> Blocks:
            blocks = kind.unpack(_rows(view, rows))
            self._check_finite(view, blocks.scales, blocks.offsets)
            return blocks

        return BlockQuantized(kind.scheme, (outputs, inputs), read)

    def _view(self, key: str, shape: tuple[int, ...]) -> View:
        if key not in self._views or self._views[key].shape != shape:
            raise StartupError(f"model {quote(self.name)} has no tensor that stands for {key} of shape {shape}")
        return self._views[key]

    def _floats(self, view: View, wide: torch.dtype) -> Tensor:
        if view.tensor.type in FLOATS:
            return _decode(_rows(view, slice(None)), view.tensor.type)
        values, batch = torch.empty(view.shape, dtype=wide), max(1, BATCH_WEIGHTS // view.shape[1])
        for first in range(0, len(values), batch):
            rows = slice(first, first + batch)
            values[rows] = _decode(_rows(view, rows), view.tensor.type)
            self._check_finite(view, values[rows])
        return values

    def _check_finite(self, view: View, *arrays: Tensor | None) -> None:
        if not all(array.sum(dtype=torch.float32).isfinite() for array in arrays if array is not None):
            raise StartupError(
                f"model {quote(self.name)} is damaged: its tensor {quote(view.tensor.name)} holds an infinity or a "
                "NaN; download it again"
            )


def _loaded_bytes(tensors: Iterable[StoredTensor]) -> int:
    sizes = {kind: each.bytes_per_weight for kind, each in BLOCK_TYPES.items()}
    return int(sum(math.prod(t.shape) * sizes.get(t.type, FLOATS.get(t.type, WIDE).itemsize) for t in tensors))


def _decode(rows: Array, kind: Type) -> Tensor:
    if kind in FLOATS:
        return torch.from_numpy(rows).view(FLOATS[kind])
    with np.errstate(all="ignore"):  # damaged scales are reported by the caller
        return torch.from_numpy(gguf.dequantize(rows, kind))


def _rows(view: View, rows: slice) -> Array:
    """uint8 [rows, bytes], in transformers' order."""
    wanted = view.first_row + _stored_order(np.arange(*rows.indices(view.shape[0])), view.head_size)
    first = int(wanted.min())
    mapped = _map_rows(view.tensor, first, int(wanted.max()) + 1 - first)
    return mapped[wanted - first] if view.head_size or rows.step else mapped


def _stored_order(indices: Array, head_size: int) -> Array:
    if not head_size:
        return indices
    head, within = np.divmod(indices, head_size)
    half, pair = np.divmod(within, head_size // 2)
    return head * head_size + 2 * pair + half


def _map_rows(tensor: StoredTensor, first: int, count: int) -> Array:
    """Copy-on-write only because torch wants arrays that it may write to."""
    start = tensor.offset + first * tensor.row_bytes
    return np.asarray(np.memmap(tensor.path, np.uint8, "c", start, (count, tensor.row_bytes)))
