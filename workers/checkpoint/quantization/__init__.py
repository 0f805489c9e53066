"""The quantization methods of safetensors checkpoints. Each is its part of config.json, and reads its own tensors."""

from typing import Any

from pydantic import ValidationError

from tandem.workers.checkpoint.quantization.awq import Awq
from tandem.workers.checkpoint.quantization.compressed import CompressedTensors
from tandem.workers.checkpoint.quantization.fp8 import Fp8
from tandem.workers.checkpoint.quantization.gptq import Gptq
from tandem.workers.checkpoint.quantization.layer import Method
from tandem.workers.checkpoint.quantization.mxfp4 import Mxfp4
from tandem.workers.errors import StartupError, explain, quote

METHODS: dict[str, type[Method]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}


def method_of(name: str, config: dict[str, Any]) -> Method | None:
    """From a model's config. None if it is not quantized."""
    places = (config, config.get("text_config") or {})
    found = (place.get(key) for key in ("quantization_config", "compression_config") for place in places)
    if not (settings := next(filter(None, found), None)):
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    try:
        if known := METHODS.get(str(method).lower()):
            return known.model_validate(settings)
        cause = f"quant_method is {quote(method)}, and not one of {', '.join(METHODS)}"
    except ValidationError as error:
        cause = f"{method}: {explain(error)}"
    raise StartupError(f"model {quote(name)} has unsupported quantization ({cause}): see docs/quantization.md")
