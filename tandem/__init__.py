"""Tandem: speculation, batching and failover change how fast an answer comes, never what it is.

Names load on first use, so that `import tandem` brings in neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tandem.workers.processors.base import LogitsProcessor, Tokens

__version__ = "0.1.0"
__all__ = ["LogitsProcessor", "Tokens"]

_HOMES = {
    "LogitsProcessor": "tandem.workers.processors.base",
    "Tokens": "tandem.workers.processors.base",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tandem' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
