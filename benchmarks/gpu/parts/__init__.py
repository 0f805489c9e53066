"""Each module is a part. A check is a function that takes a `Bench` and yields results.

A part lists its checks in `CHECKS`, or, if they depend on the plan, returns them by name from `checks(plan)`.
"""

from importlib import import_module
from types import ModuleType

PARTS = {
    "logits": "logits against transformers, in bfloat16 and float16",
    "sampler": "truncation, noise, rejection sampling and the built-in processors",
    "speed": "bandwidth, the device's busy share, waits, penalties and a draft model",
    "faults": "the cost curve, attention, uploads, collector pauses and a plugin's bad index",
    "memory": "running out of GPU memory",
    "equal-bits": "--deterministic: its answers and its cost",
    "eagle": "an EAGLE-3 head",
    "formats": "each quantized format's products",
    "quantized": "the whole target in quantized formats",
    "rounded": "the whole target under --quantize",
    "mixtures": "mixtures of experts",
    "loading": "a worker's start from files",
    "peers": "transformers' generate, and vLLM",
}


def import_part(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name.replace('-', '_')}")
