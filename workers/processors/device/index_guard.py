"""Checks a plugin's indices before a GPU sees them.

On a CPU an index out of range raises `IndexError`. On a GPU it fails an assertion inside the kernel, after which the
process can never use the device again. Under this guard it raises there too.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

# By the name of the operation, in place or not.
_BY_DIMENSION = {"gather", "scatter", "scatter_add", "scatter_reduce"}
_BY_DIMENSION |= {"index_select", "index_add", "index_copy", "index_reduce", "index_fill"}
_BY_POSITION = {"index", "index_put", "_index_put_impl"}
_FLAT = {"take", "put"}
_FROM_THE_END = {"index_fill", *_BY_POSITION, *_FLAT}  # these take negative indices

# Reading an index waits for the device, so one that a plugin keeps is read once: its version, lowest and highest.
_known = WeakIdKeyDictionary()


class IndexGuard(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first call imports torch's compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.rstrip("_")
        for index, size in _indices(name, args):
            low, high = _bounds(index)
            if high >= size or low < (-size if name in _FROM_THE_END else 0):
                raise IndexError(f"index {high if high >= size else low} is out of range for size {size}")
        return func(*args, **(kwargs or {}))


def _indices(name: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int]]:
    """The operation's tensors of indices that are not empty, each with the size that it indexes."""
    found = []
    if name in _BY_DIMENSION:
        found = [(args[2], args[0].shape[args[1]] if args[0].dim() else 1)]
    elif name in _FLAT:
        found = [(args[1], args[0].numel())]
    elif name == "embedding":
        found = [(args[1], args[0].shape[0])]
    elif name in _BY_POSITION:
        dimension = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                found.append((index, args[0].shape[dimension]))
            dimension += index.dim() if is_mask else 1
    return ((index, size) for index, size in found if index.numel())


def _bounds(index: Tensor) -> tuple[int, int]:
    version = None if index.is_inference() else index._version
    known: tuple[int | None, int, int] | None = _known.get(index)
    if known is None or version is None or known[0] != version:
        known = _known[index] = version, *torch.stack(torch.aminmax(index)).tolist()
    return known[1], known[2]
