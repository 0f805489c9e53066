"""From an EAGLE-3 head's files to a draft model on its target's device."""

from collections.abc import Callable

import torch
from torch import Tensor

from tandem.workers.checkpoint.base import open_checkpoint
from tandem.workers.checkpoint.eagle import HeadConfig, unsupported
from tandem.workers.checkpoint.hub import locate
from tandem.workers.checkpoint.weights import Weights
from tandem.workers.config import EngineConfig
from tandem.workers.errors import one_line
from tandem.workers.models.architectures.eagle3 import Eagle3
from tandem.workers.models.base import WHOLE, FusedModel, Model, Part
from tandem.workers.models.cuda.memory import needing_memory
from tandem.workers.models.eagle.head import EagleHead, Projection
from tandem.workers.models.eagle.tensors import HeadTensors
from tandem.workers.models.machine import usable_cores
from tandem.workers.models.ops import Linear, WeightLoader


def target_part(head: HeadConfig | None, config: EngineConfig) -> Part:
    """How to load the target, so that it gives the hidden states that its head reads."""
    if not head:
        return WHOLE
    Eagle3.check(head)
    return Part(aux_layers=head.aux_layers(open_checkpoint(config.model, config.revision, weights=False).config))


def load_head(head: HeadConfig, config: EngineConfig, target: Model, *, rounded: bool = True) -> EagleHead:
    """On a CPU its weights are `rounded` as a draft model's are. On a GPU it has the target's type."""
    checkpoint = open_checkpoint(config.model, config.revision)
    tensors = HeadTensors(head, Weights(head.name, locate(head.name).path), checkpoint.weights())
    if not tensors.is_proven:
        head.check_class(config.model, checkpoint.config)
    layers = len(head.aux_layers(checkpoint.config))
    if target.device.type == "cpu":
        return build_on_cpu(head, tensors, layers, target, config.threads or usable_cores(), rounded=rounded)
    with needing_memory("the EAGLE-3 head", "use a smaller model, or give each worker more of a GPU"):
        return build_on_gpu(head, tensors, layers, target)


def build_on_cpu(
    head: HeadConfig, tensors: HeadTensors, layers: int, target: Model, threads: int, *, rounded: bool
) -> EagleHead:
    """`layers` is the number of the target's hidden states."""
    from tandem.workers.models.cpu.jit.chip import host
    from tandem.workers.models.cpu.jit.thread_pool import thread_pool_of
    from tandem.workers.models.cpu.kernels.vector_math import FloatType
    from tandem.workers.models.cpu.model import CpuModel
    from tandem.workers.models.cpu.packed_weight import PackedWeight
    from tandem.workers.models.cpu.packer import PRECISIONS, Packer

    packer = Packer(tensors, host(), thread_pool_of(threads), PRECISIONS["draft"] if rounded else None)
    architecture = Eagle3(head, packer, target.max_context, _shared_embedding(tensors, target))
    decoder = CpuModel(architecture, packer, target.max_context, FloatType("float16" if rounded else "float32"))
    # A few of the target's numbers are far larger than the rest, so the inputs of `fc` are not rounded.
    exact = Packer(tensors, packer.chip, packer.threads)
    fc = PackedWeight(tensors.read_weight("fc.weight", head.layer.hidden_size, layers * head.target_hidden_size), exact)
    dtypes = torch.bfloat16 if rounded else torch.float32, torch.float32
    return _assemble(head, tensors, packer, layers, decoder, fc.multiply, dtypes)


def build_on_gpu(head: HeadConfig, tensors: HeadTensors, layers: int, target: Model) -> EagleHead:
    """With a target in Triton's interpreter, the head runs there too."""
    from tandem.workers.models.cuda.model import CudaModel
    from tandem.workers.models.cuda.weights.loader import CudaLoader

    dtype = target.kv_cache.dtype  # type: ignore[attr-defined]
    loader = CudaLoader(tensors, target.device, dtype)
    architecture = Eagle3(head, loader, target.max_context, _shared_embedding(tensors, target))
    try:
        decoder = CudaModel(architecture, target.max_context, target.device, dtype)
    except ValueError as error:
        raise unsupported(head.name, one_line(error)) from None
    fc = loader.linear({"fc": head.layer.hidden_size}, layers * head.target_hidden_size)
    return _assemble(head, tensors, loader, layers, decoder, fc.multiply, (dtype, dtype))


def _shared_embedding(tensors: HeadTensors, target: Model) -> Linear | None:
    """The last stage of a split target has no table, and one that runs through transformers has it in another form."""
    table = getattr(getattr(target, "architecture", None), "embed_tokens", None)
    return table if table is not None and tensors.has_targets_embedding() else None


def _assemble(
    head: HeadConfig,
    tensors: HeadTensors,
    load: WeightLoader,
    layers: int,
    decoder: FusedModel,
    fc: Callable[[Tensor], Tensor],
    dtypes: tuple[torch.dtype, torch.dtype],
) -> EagleHead:
    options, size, epsilon = head.options, head.layer.hidden_size, head.layer.rms_norm_eps
    norm = None
    if options.fc_norm:
        norm = load.norm(*(f"fc_norm.{each}" for each in range(layers)), size=head.target_hidden_size, epsilon=epsilon)
    elif options.norm_before_fc:
        norm = load.norm("input_norm", size=layers * head.target_hidden_size, epsilon=epsilon)
    output_norm = load.norm("norm", size=size, epsilon=epsilon) if options.norm_output else None
    return EagleHead(decoder, Projection(fc, size, norm, options.fc_norm), tensors.target_ids, output_norm, dtypes)
