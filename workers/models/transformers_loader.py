"""A checkpoint as an instance of its own class in transformers, built on the meta device and filled tensor by tensor.

A quantized weight is never widened here, nor are experts stacked. Their parameter is a placeholder, and
`stored_matrices` gives its weights as the checkpoint has them, for a device to pack or to widen.
"""

import copy
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.pytorch_utils import Conv1D

from tandem.workers.checkpoint.base import StoredWeights
from tandem.workers.checkpoint.quantized import Quantized, Weight
from tandem.workers.errors import StartupError, one_line, quote
from tandem.workers.models.transformers_llama4 import adapt_llama4, separate_experts
from tandem.workers.models.transformers_support import build_without_weights

log = logging.getLogger(__name__)

PACKED_LAYERS = (nn.Linear, Conv1D, nn.Embedding)
STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])  # of experts, by operation and axis

Matrices = list[list[Weight]]  # for each expert, or just one: [outputs, inputs] weights with their outputs side by side


@dataclass
class _Source:
    """The tensors of a checkpoint that become one parameter, or that one converter splits into several."""

    converter: WeightConverter | None
    keys: dict[str | None, list[str]] = field(default_factory=dict)  # by the converter's pattern that they match


def load_module(tensors: StoredWeights, config: PreTrainedConfig, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """The model on the CPU. Without a `dtype`, tensors keep their stored types. Its constants are always float32."""
    module = _build(tensors.name, config, dtype or torch.float32)
    blanks = module.state_dict()
    in_float32 = list(module._get_dtype_plan(dtype))
    missing = set(blanks)
    for target, source in _sources(module, tensors).items():
        for key, value in _read(module, tensors, target, source).items():
            if key not in blanks:  # a part of a tensor that a converter split, which this class does not use
                continue
            blank = blanks[key]
            if isinstance(value, list):
                value = _placeholder(module, tensors.name, key, value)
            elif value.shape != blank.shape:
                raise _misfit(tensors.name, key, tuple(value.shape), tuple(blank.shape))
            elif dtype or not (blank.is_floating_point() and value.is_floating_point()):
                value = value.to(torch.float32 if any(re.search(p, key) for p in in_float32) else blank.dtype)
            _assign(module, key, value)
            missing.discard(key)
    module.tie_weights(missing_keys=missing, recompute_mapping=False)
    for key in sorted(missing):
        if not _is_optional(module, key):
            raise StartupError(
                f"model {quote(tensors.name)} lacks the tensor {key}: its weights do not fit config.json"
            )
        if blanks[key].is_meta:
            _assign(module, key, _not_a_number(blanks[key]))
    return module.eval().requires_grad_(False)


def stored_matrices(parameter: Tensor) -> Matrices | None:
    """Take a placeholder's weights. It does not keep them, so that their pages can be released."""
    return vars(parameter).pop("tandem_matrices", None)


def widen(module: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """Move the model to a device, and give its placeholders their values there, one weight at a time."""
    for part in module.modules():
        for parameter in part.parameters(recurse=False):
            if matrices := stored_matrices(parameter):
                parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
                places = parameter.data.view(-1, *parameter.shape[-2:])
                for weights, place in zip(matrices, places.mT if _is_transposed(part) else places, strict=True):
                    for weight, rows in zip(weights, place.split([len(each) for each in weights]), strict=True):
                        rows.copy_(weight.dequantize() if isinstance(weight, Quantized) else weight)
    return module.to(device)


def _build(name: str, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """Only what a checkpoint need not hold has values, such as rotary frequencies and Gemma's embedding scale."""
    module = build_without_weights(name, config, dtype)
    if config.model_type == "llama4_text":
        adapt_llama4(module)
    stored = module.state_dict()
    for key, blank in [*module.named_parameters(), *module.named_buffers(remove_duplicate=False)]:
        if key not in stored or (not isinstance(blank, nn.Parameter) and _is_optional(module, key)):
            kind = torch.float32 if blank.is_floating_point() else blank.dtype
            _assign(module, key, torch.zeros(blank.shape, dtype=kind))
        else:
            blank._is_hf_initialized = True
    for part in module.modules():
        part._is_hf_initialized = False
    module.initialize_weights()
    return module


def _sources(module: PreTrainedModel, tensors: StoredWeights) -> dict[str, _Source]:
    """By the name in the class. transformers knows how checkpoints of each family differ from it."""
    transforms, known, prefix = get_model_conversion_mapping(module), module.state_dict(), module.base_model_prefix
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    converters += separate_experts() if module.config.model_type == "llama4_text" else []
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    sources: dict[str, _Source] = {}
    for key in sorted(tensors.shapes, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, prefix, known)
        if target not in known and key in known:
            target, pattern = key, None
        if target in known:
            sources.setdefault(target, _Source(by_pattern.get(pattern))).keys.setdefault(pattern, []).append(key)
    return sources


def _read(module: PreTrainedModel, tensors: StoredWeights, target: str, source: _Source) -> Mapping[str, Any]:
    """By the name in the class, a tensor or `Matrices`."""
    owner, converter = module.get_submodule(target.rpartition(".")[0]), source.converter
    has_experts = hasattr(owner, "is_transposed")  # an attribute of transformers' stacked experts
    if converter is None:
        key = source.keys[None][0]
        shape = tensors.shapes[key]
        if not (len(shape) == 3 if has_experts else len(shape) == 2 and isinstance(owner, PACKED_LAYERS)):
            return {target: tensors.read(key, *shape)}
        if isinstance(weight := tensors.read_weight(key, *shape), Tensor):
            return {target: weight.view(shape)}
        return {target: [[weight[first : first + shape[-2]]] for first in range(0, len(weight), shape[-2])]}
    groups = [source.keys.get(pattern, []) for pattern in converter.source_patterns]
    operations = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
    are_matrices = all(len(tensors.shapes[key]) == 2 for keys in groups for key in keys)
    if has_experts and operations in STACKING and are_matrices:
        if len(set(map(len, groups))) > 1:
            raise StartupError(f"model {quote(tensors.name)} lacks a tensor of {target}: its experts are not complete")
        experts = zip(*groups, strict=True)
        return {target: [[tensors.read_weight(key, *tensors.shapes[key]) for key in keys] for keys in experts]}
    return _convert(module, tensors, target, source)


def _convert(module: PreTrainedModel, tensors: StoredWeights, target: str, source: _Source) -> Mapping[str, Any]:
    converter: Any = copy.deepcopy(source.converter)
    for pattern, keys in source.keys.items():
        for key in keys:
            shape = tensors.shapes[key]
            if len(shape) in (2, 3) and isinstance(tensors.read_weight(key, *shape), Quantized):
                log.warning(
                    "model %s: %s is widened, because transformers rearranges it", quote(tensors.name), quote(key)
                )
            converter.add_tensor(target, key, pattern, tensors.read(key, *shape))
    try:
        converted = converter.convert(target, model=module, config=module.config)
    except Exception as error:  # whatever its operations raise on tensors of the wrong shapes
        raise StartupError(
            f"model {quote(tensors.name)} has tensors that do not make {target}: {one_line(error)}"
        ) from None
    return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}


def _placeholder(module: PreTrainedModel, name: str, key: str, matrices: Matrices) -> Tensor:
    blank = module.get_parameter(key)
    *experts, rows, columns = blank.shape
    wanted = (columns, rows) if _is_transposed(module.get_submodule(key.rpartition(".")[0])) else (rows, columns)
    for weights in matrices:
        for weight in weights:
            found = (sum(map(len, weights)), weight.shape[1])
            if found != wanted or len(matrices) != math.prod(experts):
                raise _misfit(name, key, (len(matrices), *found) if experts else found, (*experts, *wanted))
    placeholder = _not_a_number(blank)
    vars(placeholder)["tandem_matrices"] = matrices
    return placeholder


def _not_a_number(blank: Tensor) -> Tensor:
    """It has the blank's shape and takes no memory. Code that reads it gets NaN, which start-up detects."""
    return nn.Parameter(torch.full((), math.nan, dtype=blank.dtype).expand(blank.shape), requires_grad=False)


def _is_optional(module: PreTrainedModel, key: str) -> bool:
    return any(re.search(pattern, key) for pattern in module._keys_to_ignore_on_load_missing or ())


def _assign(module: PreTrainedModel, key: str, value: Tensor) -> None:
    path, _, attribute = key.rpartition(".")
    owner = module.get_submodule(path)
    if attribute in owner._parameters and not isinstance(value, nn.Parameter):
        value = nn.Parameter(value, requires_grad=False)
    setattr(owner, attribute, value)


def _is_transposed(layer: nn.Module) -> bool:
    """Whether its weights are [inputs, outputs]."""
    return isinstance(layer, Conv1D) or bool(getattr(layer, "is_transposed", False))


def _misfit(name: str, key: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> StartupError:
    return StartupError(f"model {quote(name)} has {key} of shape {found}, but config.json implies {wanted}")
