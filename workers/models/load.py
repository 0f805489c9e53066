"""The one place where a model's device, precision and path are chosen."""

import torch

from tandem.workers.checkpoint.base import StoredWeights, open_checkpoint, open_head
from tandem.workers.checkpoint.hf_types import PreTrainedConfig
from tandem.workers.checkpoint.hub import locate
from tandem.workers.checkpoint.model_info import context_of
from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError, quote
from tandem.workers.models.architectures import architecture_of
from tandem.workers.models.architectures.eagle3 import Eagle3
from tandem.workers.models.base import WHOLE, Model, Part
from tandem.workers.models.cuda.load import load_on_gpu, wants_gpu
from tandem.workers.models.machine import free_ram, usable_cores
from tandem.workers.models.parts import check_part, part_share
from tandem.workers.models.support import check_config

ROUNDED_BYTES = {"int8": 1.04, "int4": 0.6, "draft": 0.75}  # of one weight, with its share of a scale


def load_model(
    name: str, config: EngineConfig, *, draft: bool = False, self_draft: bool = False, part: Part = WHOLE
) -> Model:
    """A checkpoint as a model without a KV cache yet. On CPU a draft's weights are rounded to 5 bits."""
    revision = locate(name, None if draft else config.revision, weights=False).commit
    check_model(name, revision)
    checkpoint = open_checkpoint(name, revision)
    weights, model_config = checkpoint.weights(), checkpoint.config
    check_part(name, model_config, part)
    max_context = min(context_of(model_config), config.max_context or context_of(model_config))
    if wants_gpu(config):
        return load_on_gpu(model_config, weights, max_context, config, part, draft=draft)
    quantize = "draft" if draft else "int4" if self_draft else config.quantize
    prefers_float16 = (
        config.quantize == "int4"
        or weights.stored_bytes < 1.5 * weights.parameters
        or checkpoint.path.is_file()  # a GGUF
    )
    kv_dtype = "float16" if draft else config.kv_cache_dtype or ("float16" if prefers_float16 else "float32")
    rounded = int(weights.parameters * ROUNDED_BYTES[quantize]) if quantize else weights.stored_bytes
    needed = min(rounded, weights.stored_bytes)  # a weight that has fewer bits already is kept
    _check_memory(name, int(needed * part_share(weights, model_config, part)))
    threads = config.threads or usable_cores()
    return _load_on_cpu(model_config, weights, max_context, threads, quantize, kv_dtype, part)


def weight_sizes(name: str, revision: str | None = None) -> tuple[int, int]:
    """A model's parameters, and their bytes as they are stored."""
    weights = open_checkpoint(name, revision).weights()
    return weights.parameters, weights.stored_bytes


def check_model(name: str, revision: str | None = None) -> None:
    """Refuse an architecture that cannot run, from its config alone. No weights are read or downloaded."""
    model_config = open_checkpoint(name, revision, weights=False).config
    check_config(name, model_config)
    if not architecture_of(model_config):
        from tandem.workers.models.transformers_support import build_without_weights

        build_without_weights(name, model_config)


def check_draft(name: str) -> None:
    """The same for a draft, which may be a head."""
    if head := open_head(name):
        Eagle3.check(head)
    else:
        check_model(name)


def _check_memory(name: str, needed: int) -> None:
    if needed > (free := free_ram()):
        raise StartupError(
            f"model {quote(name)} needs {needed / 1e9:.2f} GB of memory and {free / 1e9:.2f} GB is free: "
            "use a smaller model, fewer workers or --quantize int8"
        )


def _load_on_cpu(
    model_config: PreTrainedConfig,
    weights: StoredWeights,
    max_context: int,
    threads: int,
    quantize: str | None,
    kv_dtype: str,
    part: Part = WHOLE,
) -> Model:
    from tandem.workers.models.cpu.jit.chip import host
    from tandem.workers.models.cpu.jit.thread_pool import thread_pool_of
    from tandem.workers.models.cpu.kernels.vector_math import FloatType
    from tandem.workers.models.cpu.model import CpuModel
    from tandem.workers.models.cpu.packer import PRECISIONS, Packer

    torch.set_num_threads(1)  # the kernels use the cores, and torch's idle threads would spin on them
    packer = Packer(weights, host(), thread_pool_of(threads), PRECISIONS.get(quantize or ""))
    if family := architecture_of(model_config):
        return CpuModel(family(model_config, packer, max_context, part), packer, max_context, FloatType(kv_dtype))
    # Imported late: transformers' modelling code takes seconds.
    from tandem.workers.models.cpu.backend import CpuBackend
    from tandem.workers.models.transformers_loader import load_module
    from tandem.workers.models.transformers_model import TransformersModel

    module = load_module(weights, model_config)
    return TransformersModel(weights.name, module, CpuBackend(module, packer, FloatType(kv_dtype)), max_context, part)
