"""Tandem: speculation, batching and failover change how fast an answer comes, never what it is.

Names load on first use, so that `import tandem` brings in neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tandem.cluster.client.llm import LLM
    from tandem.cluster.client.options import Options
    from tandem.cluster.client.remote import AsyncClient, Client
    from tandem.cluster.client.results import (
        AsyncStream,
        Choice,
        Completion,
        ParseError,
        ProcessorInfo,
        Stream,
        Usage,
    )
    from tandem.workers.config import EngineConfig
    from tandem.workers.errors import (
        DeadlineExceeded,
        InvalidRequest,
        Overloaded,
        ProcessorError,
        RequestError,
        StartupError,
        TandemError,
        Unauthenticated,
        Unavailable,
        Unimplemented,
    )
    from tandem.workers.processors.base import LogitsProcessor, TokenId, Tokens
    from tandem.workers.protocol import (
        Engine,
        EngineStats,
        Failed,
        Finished,
        FinishReason,
        Job,
        Logprob,
        Origin,
        Output,
        Piece,
        Progress,
    )
    from tandem.workers.request import Request

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncClient",
    "AsyncStream",
    "Choice",
    "Client",
    "Completion",
    "DeadlineExceeded",
    "Engine",
    "EngineConfig",
    "EngineStats",
    "Failed",
    "FinishReason",
    "Finished",
    "InvalidRequest",
    "Job",
    "LogitsProcessor",
    "Logprob",
    "Options",
    "Origin",
    "Output",
    "Overloaded",
    "ParseError",
    "Piece",
    "ProcessorError",
    "ProcessorInfo",
    "Progress",
    "Request",
    "RequestError",
    "StartupError",
    "Stream",
    "TandemError",
    "TokenId",
    "Tokens",
    "Unauthenticated",
    "Unavailable",
    "Unimplemented",
    "Usage",
]

_HOMES = {
    "cluster.client.remote": "AsyncClient Client",
    "cluster.client.options": "Options",
    "cluster.client.results": "AsyncStream Choice Completion ParseError ProcessorInfo Stream Usage",
    "cluster.client.llm": "LLM",
    "workers.config": "EngineConfig",
    "workers.errors": "DeadlineExceeded InvalidRequest Overloaded ProcessorError RequestError StartupError "
    "TandemError Unauthenticated Unavailable Unimplemented",
    "workers.processors.base": "LogitsProcessor TokenId Tokens",
    "workers.protocol": "Engine EngineStats Failed Finished FinishReason Job Logprob Origin Output Piece Progress",
    "workers.request": "Request",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name in ("adapters", "testing"):
            return import_module(f"tandem.{name}")
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(import_module(f"tandem.{home}"), name)
        raise AttributeError(f"module 'tandem' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
