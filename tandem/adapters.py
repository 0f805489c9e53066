"""Processors that were written for other engines. `OutlinesRegex` and `OutlinesJson` need `outlines` installed."""

from importlib import import_module
from typing import Any

from tandem.workers.processors.adapters import from_transformers, from_vllm

__all__ = ["from_transformers", "from_vllm"]


def __getattr__(name: str) -> Any:
    if name not in ("OutlinesJson", "OutlinesRegex"):
        raise AttributeError(f"module 'tandem.adapters' has no attribute {name!r}")
    return getattr(import_module("tandem.workers.processors.outlines"), name)
