"""From a checkpoint to a model on this worker's GPU, or to one line that says why not."""

import torch

from tandem.workers.checkpoint.base import StoredWeights
from tandem.workers.checkpoint.hf_types import PreTrainedConfig
from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError, one_line, quote
from tandem.workers.models.architectures import architecture_of
from tandem.workers.models.base import WHOLE, Model, Part
from tandem.workers.models.cuda.memory import needing_memory, spare_bytes
from tandem.workers.models.cuda.weights.rounding import PRECISIONS
from tandem.workers.models.parts import part_share
from tandem.workers.models.support import refusal

OLDEST_CAPABILITY = (8, 0)  # Ampere: the first with bfloat16, and the oldest that Triton supports


def wants_gpu(config: EngineConfig) -> bool:
    return config.device == "cuda" or (config.device == "auto" and torch.cuda.is_available())


def open_gpu() -> torch.device:
    """The first GPU that this process sees, which under Ray is its own, once a kernel has run on it."""
    if not torch.cuda.is_available():
        cause = "sees no GPU: check the driver with nvidia-smi" if torch.version.cuda else "is built without CUDA"
        raise StartupError(f"device 'cuda' is not available: torch {torch.__version__} {cause}; see docs/gpu.md")
    device = torch.device("cuda", 0)
    gpu = torch.cuda.get_device_properties(device)
    if (gpu.major, gpu.minor) < OLDEST_CAPABILITY:
        raise StartupError(
            f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}, and Tandem needs 8.0: use --device cpu"
        )
    try:
        from tandem.workers.models.cuda.rowwise import silu_mul

        silu_mul(torch.zeros((1, 2), device=device)).tolist()
    except Exception as error:  # Triton has no one type for a missing compiler, header, driver or cache folder
        raise StartupError(
            f"Triton cannot run a kernel on {gpu.name} ({one_line(error)}): it needs free GPU memory, a C compiler, "
            "Python's headers and a writable TRITON_CACHE_DIR; see docs/gpu.md"
        ) from error
    return device


def load_on_gpu(
    model_config: PreTrainedConfig,
    weights: StoredWeights,
    max_context: int,
    config: EngineConfig,
    part: Part = WHOLE,
    *,
    draft: bool = False,
) -> Model:
    """A draft is not rounded, and needs no equal bits: it decides only how fast an answer comes."""
    quantize, deterministic = None if draft else config.quantize, config.deterministic and not draft
    if config.kv_cache_dtype:
        raise StartupError("kv_cache_dtype works on CPU only: a GPU's KV cache has the type of the model's weights")
    what, advice = (
        f"model {quote(weights.name)}",
        "use a smaller model or --quantize, or give each worker more of a GPU",
    )
    if deterministic and not architecture_of(model_config):
        raise StartupError(
            f"deterministic is not possible for {what} ({model_config.model_type}) on a GPU: it runs through its class "
            "in transformers, whose sums depend on the batch; see docs/gpu.md"
        )
    device = open_gpu()
    if config.memory_share < 1:  # so that a worker which overruns its share fails itself, and not another worker
        torch.cuda.set_per_process_memory_fraction(config.memory_share, device)
    dtype = torch.float16 if weights.dtype == torch.float16 else torch.bfloat16
    weight_bytes = PRECISIONS[quantize].weight_bytes if quantize else dtype.itemsize
    needed = min(weights.parameters * weight_bytes, weights.stored_bytes) * part_share(weights, model_config, part)
    if needed > (spare := spare_bytes(device, config.memory_share)):
        raise StartupError(f"{what} needs {needed / 1e9:.2f} GB of GPU memory and has {spare / 1e9:.2f} GB: {advice}")
    with needing_memory(what, advice):
        return build(
            model_config, weights, max_context, device, dtype, part, quantize=quantize, deterministic=deterministic
        )


def build(
    model_config: PreTrainedConfig,
    weights: StoredWeights,
    max_context: int,
    device: torch.device,
    dtype: torch.dtype,
    part: Part = WHOLE,
    *,
    quantize: str | None = None,
    deterministic: bool = False,
) -> Model:
    """With CPU as its device, the model runs in Triton's interpreter."""
    from tandem.workers.models.cuda.weights.loader import CudaLoader

    loader = CudaLoader(weights, device, dtype, quantize=quantize, deterministic=deterministic)
    if family := architecture_of(model_config):
        from tandem.workers.models.cuda.equal_bits import check_equal_bits
        from tandem.workers.models.cuda.model import CudaModel

        try:
            loaded = family(model_config, loader, max_context, part)
            model = CudaModel(loaded, max_context, device, dtype, deterministic=deterministic)
        except ValueError as error:
            raise refusal(weights.name, model_config, one_line(error)) from None
        if deterministic:
            check_equal_bits(model, model_config.hidden_size)
        return model
    from tandem.workers.models.cuda.backend import CudaBackend
    from tandem.workers.models.transformers_loader import load_module
    from tandem.workers.models.transformers_model import TransformersModel

    module = load_module(weights, model_config, dtype)
    return TransformersModel(weights.name, module, CudaBackend(module, loader), max_context, part)
