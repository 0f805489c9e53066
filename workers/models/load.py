"""The one place where a model's device, precision and path are chosen."""

from pathlib import Path

import torch

from tandem.workers.checkpoint.base import StoredWeights, open_checkpoint
from tandem.workers.checkpoint.hf_types import PreTrainedConfig
from tandem.workers.checkpoint.model_info import context_of
from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError, quote
from tandem.workers.models.architectures import architecture_of
from tandem.workers.models.base import Model
from tandem.workers.models.cuda.load import load_on_gpu, wants_gpu
from tandem.workers.models.machine import free_ram, usable_cores
from tandem.workers.models.support import check_config

ROUNDED_BYTES = {"int8": 1.04, "int4": 0.6}  # of one weight, with its share of a scale


def load_model(name: str, config: EngineConfig, *, draft: bool = False) -> Model:
    """A checkpoint as a model without a KV cache yet. On CPU a draft's weights are rounded to 8 bits."""
    check_config(name, open_checkpoint(name, weights=False).config)
    checkpoint = open_checkpoint(name)
    weights, model_config = checkpoint.weights(), checkpoint.config
    folder = checkpoint.path
    max_context = min(context_of(model_config), config.max_context or context_of(model_config))
    if wants_gpu(config):
        return load_on_gpu(folder, model_config, weights, max_context, config)
    quantize = "int8" if draft else config.quantize
    _check_memory(name, int(weights.parameters * ROUNDED_BYTES[quantize]) if quantize else weights.stored_bytes)
    return _load_on_cpu(folder, model_config, weights, max_context, config.threads or usable_cores(), quantize)


def _check_memory(name: str, needed: int) -> None:
    if needed > (free := free_ram()):
        raise StartupError(
            f"model {quote(name)} needs {needed / 1e9:.2f} GB of memory and {free / 1e9:.2f} GB is free: "
            "use a smaller model, fewer workers or --quantize int8"
        )


def _load_on_cpu(
    folder: Path,
    model_config: PreTrainedConfig,
    weights: StoredWeights,
    max_context: int,
    threads: int,
    quantize: str | None,
) -> Model:
    from tandem.workers.models.cpu.jit.chip import host
    from tandem.workers.models.cpu.jit.thread_pool import thread_pool_of
    from tandem.workers.models.cpu.model import CpuModel
    from tandem.workers.models.cpu.packer import INT4, INT8, Packer

    torch.set_num_threads(1)  # the kernels use the cores, and torch's idle threads would spin on them
    packer = Packer(weights, host(), thread_pool_of(threads), {"int8": INT8, "int4": INT4}.get(quantize or ""))
    if family := architecture_of(model_config):
        return CpuModel(family(model_config, packer, max_context), packer, max_context)
    # Imported late: transformers' modelling code takes seconds.
    from tandem.workers.models.cpu.backend import CpuBackend
    from tandem.workers.models.transformers_loader import load_module
    from tandem.workers.models.transformers_model import TransformersModel

    module = load_module(weights.name, folder, model_config, weights.dtype)
    return TransformersModel(weights.name, module, CpuBackend(module, packer), max_context)
