"""All that decides the bits of a model's logits on this worker, besides Tandem's release."""

from importlib.metadata import version
from typing import Any

import torch

from tandem.workers.checkpoint.fingerprint import fingerprint_of
from tandem.workers.checkpoint.hub import locate
from tandem.workers.config import EngineConfig


def describe_arithmetic(config: EngineConfig, target: Any) -> str:
    """The model's name, the draft, the threads and the sizes of the cache and of a step decide none of them."""
    files = fingerprint_of(locate(config.model, config.revision).path)
    return ", ".join([files, *(_on_gpu(config, target) if target.device.type == "cuda" else _on_cpu(config, target))])


def _on_cpu(config: EngineConfig, target: Any) -> list[str]:
    """Our kernels give the same bits on every chip with FMA. The order of torch's sums follows the chip's vectors."""
    from tandem.workers.models.cpu.jit.chip import host
    from tandem.workers.models.cpu.model import CpuModel

    facts = [f"weights {config.quantize or 'as stored'}", f"KV cache {target.kv_cache.kind.value}"]
    if host().is_x86 and not host().has("fma"):
        facts.append("no FMA")
    if not isinstance(target, CpuModel):
        facts += [torch.backends.cpu.get_cpu_capability(), *_versions("torch", "transformers")]
    return facts


def _on_gpu(config: EngineConfig, target: Any) -> list[str]:
    from tandem.workers.models.cuda.model import CudaModel

    libraries = _versions("torch", "triton", *([] if isinstance(target, CudaModel) else ["transformers"]))
    facts = [f"weights {config.quantize or 'as stored'}", "deterministic" if config.deterministic else "fastest"]
    return [torch.cuda.get_device_properties(target.device).name, *facts, *libraries]


def _versions(*packages: str) -> list[str]:
    return [f"{name} {version(name)}" for name in packages]
