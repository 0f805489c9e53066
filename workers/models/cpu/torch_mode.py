"""Makes a torch module's arithmetic fast for a few rows, and the same for a row in any batch.

Two things in torch depend on the batch. A matrix product chooses its order of additions by its shape, so products go to
the packed kernel. And a function such as tanh takes a vector routine for most of a tensor but a scalar one, which
rounds differently, for its last few elements, so tensors are padded to whole vectors.
"""

import math
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from tandem.workers.checkpoint.quantized import Weight
from tandem.workers.models.cpu.formats.base import pad_rows
from tandem.workers.models.cpu.jit.memory import round_up
from tandem.workers.models.cpu.packed_weight import PackedWeight
from tandem.workers.models.cpu.packer import Packer
from tandem.workers.models.transformers_loader import PACKED_LAYERS, stored_matrices

ROUNDED_FUNCTIONS = {"cos", "erf", "exp", "expm1", "log", "log1p", "pow", "sin", "tanh"}
ROUNDED_FUNCTIONS |= {"elu", "gelu", "mish", "sigmoid", "silu", "softplus"}
WHOLE_VECTORS = 64  # elements: a multiple of what any of torch's vector loops takes at once


class BatchInvariantMode(TorchFunctionMode):
    """Packs a module's large weights and leaves the rest as float32. Call the module inside `with` this."""

    def __init__(self, module: nn.Module, packer: Packer) -> None:
        super().__init__()
        self._packer = packer
        self._packed: dict[
            tuple[int, bool], PackedWeight
        ] = {}  # by the weight's id, and whether it is [depth, columns]
        self._experts: dict[int, list[nn.Parameter]] = {}
        embedding = module.get_input_embeddings()  # type: ignore[operator]
        # Gemma 4 has a second table with a row for each token, which is larger than the first.
        by_token = [part for part in module.modules() if getattr(part, "num_embeddings", 0) == len(embedding.weight)]
        self._tables = {id(getattr(part, "weight", None)) for part in (*by_token, module.get_output_embeddings())}  # type: ignore[operator]
        for part in module.modules():
            if isinstance(part, PACKED_LAYERS):
                stored = next(iter(stored_matrices(part.weight) or ()), None)
                if stored or part in by_token or not isinstance(part, nn.Embedding):
                    self._take(part.weight, stored, transposed=isinstance(part, Conv1D))
            elif hasattr(part, "is_transposed"):  # an attribute of transformers' stacked experts
                for stack in (p for p in part.parameters(recurse=False) if p.dim() == 3):
                    self._experts[id(stack)] = [nn.Parameter(expert, requires_grad=False) for expert in stack]
                    for expert, stored in zip_longest(self._experts[id(stack)], stored_matrices(stack) or ()):
                        self._take(expert, stored, transposed=bool(part.is_transposed))
                    _free(stack)
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.is_floating_point() and not all(stride == 0 for stride in tensor.stride() or [1]):
                tensor.data = tensor.data.to(torch.float32, copy=True)  # a copy releases the checkpoint's file

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name == "linear" and _is_weight(args[1]):
            return self._weight(args[1], transposed=False).multiply(args[0], *args[2:], **kwargs)
        if name == "addmm" and _is_weight(args[2]) and not kwargs:
            return self._weight(args[2], transposed=True).multiply(args[1], args[0])
        if name in ("matmul", "__matmul__") and _is_weight(args[1]):
            return self._weight(args[1], transposed=True).multiply(args[0])
        if name == "embedding" and (id(args[1]), False) in self._packed:
            return self._packed[id(args[1]), False].look_up(args[0])
        if name == "__getitem__" and id(args[0]) in self._experts:
            return self._experts[id(args[0])][int(args[1])]
        if name in ROUNDED_FUNCTIONS and _is_elementwise(args, kwargs):
            size = args[0].numel()
            padded = pad_rows(args[0].reshape(-1), round_up(size, WHOLE_VECTORS))
            return func(padded, *args[1:], **kwargs)[:size].view(args[0].shape)
        return func(*args, **kwargs)

    def _take(self, weight: torch.Tensor, stored: list[Weight] | None = None, *, transposed: bool) -> None:
        """`stored` is what a placeholder stands for."""
        if stored:
            self._packed[id(weight), transposed] = PackedWeight(stored, self._packer, table=id(weight) in self._tables)
        self._weight(weight, transposed=transposed)
        _free(weight)

    def _weight(self, weight: torch.Tensor, *, transposed: bool) -> PackedWeight:
        """A weight outside the usual layers, such as a router's, is packed at its first use."""
        if (key := (id(weight), transposed)) not in self._packed:
            values = weight.data.T if transposed else weight.data
            self._packed[key] = PackedWeight(values, self._packer, table=id(weight) in self._tables)
        return self._packed[key]


def _free(weight: torch.Tensor) -> None:
    """Keep the shape and free the memory. Code that still reads the values gets NaN, which start-up detects."""
    weight.data = torch.full((), math.nan).expand(weight.shape)


def _is_weight(tensor: Any) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.dim() == 2


def _is_elementwise(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    others = (*args[1:], *kwargs.values())
    alone = bool(args) and isinstance(args[0], torch.Tensor) and not any(isinstance(a, torch.Tensor) for a in others)
    return alone and not kwargs.get("inplace")
