"""From a checkpoint to a model on this worker's GPU, or to one line that says why not."""

import logging

import torch

from tandem.workers.checkpoint.base import StoredWeights
from tandem.workers.checkpoint.hf_types import PreTrainedConfig
from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError, one_line, quote
from tandem.workers.models.architectures import architecture_of
from tandem.workers.models.base import Model
from tandem.workers.models.cuda.memory import needing_memory, spare_bytes
from tandem.workers.models.support import refusal

log = logging.getLogger(__name__)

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
    model_config: PreTrainedConfig, weights: StoredWeights, max_context: int, config: EngineConfig
) -> Model:
    if config.quantize:
        raise StartupError(f"quantize {config.quantize!r} works on CPU only: leave it out, or use --device cpu")
    if config.kv_cache_dtype:
        raise StartupError("kv_cache_dtype works on CPU only: a GPU's KV cache has the type of the model's weights")
    device = open_gpu()
    if config.memory_share < 1:  # so that a worker which overruns its share fails itself, and not another worker
        torch.cuda.set_per_process_memory_fraction(config.memory_share, device)
    dtype = torch.float16 if weights.dtype == torch.float16 else torch.bfloat16
    needed, spare = weights.parameters * dtype.itemsize, spare_bytes(device, config.memory_share)
    what, advice = f"model {quote(weights.name)}", "use a smaller model, or give each worker more of a GPU"
    size = f"{needed / 1e9:.2f} GB of GPU memory"
    if is_widened := needed > 1.05 * weights.stored_bytes:
        size += f" (its quantized weights are widened to 16 bits, from {weights.stored_bytes / 1e9:.2f} GB)"
    if needed > spare:
        raise StartupError(f"{what} needs {size} and has {spare / 1e9:.2f} GB: {advice}")
    if is_widened:
        log.warning("%s takes %s", what, size)
    with needing_memory(what, advice):
        return build(model_config, weights, max_context, device, dtype)


def build(
    model_config: PreTrainedConfig,
    weights: StoredWeights,
    max_context: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Model:
    """With CPU as its device, the model runs in Triton's interpreter."""
    if family := architecture_of(model_config):
        from tandem.workers.models.cuda.model import CudaModel
        from tandem.workers.models.cuda.ops import CudaLoader

        try:
            loaded = family(model_config, CudaLoader(weights, device, dtype), max_context)
            return CudaModel(loaded, max_context, device, dtype)
        except ValueError as error:
            raise refusal(weights.name, model_config, one_line(error)) from None
    from tandem.workers.models.cuda.backend import CudaBackend
    from tandem.workers.models.transformers_loader import load_module, widen
    from tandem.workers.models.transformers_model import TransformersModel

    module = widen(load_module(weights, model_config, dtype), device)
    return TransformersModel(weights.name, module, CudaBackend(device, dtype), max_context)
