"""Tandem: speculation, batching and failover change how fast an answer comes, never what it is.

Names load on first use, so that `import tandem` brings in neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# `as` tells a type checker that a name is exported.
# isort: off
if TYPE_CHECKING:
    from tandem.cluster.answer import Choice as Choice, Usage as Usage
    from tandem.cluster.client.llm import LLM as LLM
    from tandem.cluster.client.options import Options as Options
    from tandem.cluster.client.remote import AsyncClient as AsyncClient, Client as Client
    from tandem.cluster.client.results import (
        AsyncStream as AsyncStream,
        Completion as Completion,
        ParseError as ParseError,
        ProcessorInfo as ProcessorInfo,
        Stream as Stream,
    )
    from tandem.workers.chat_format import (
        CallSyntax as CallSyntax,
        ChatFormat as ChatFormat,
        QuotedArguments as QuotedArguments,
        TaggedArguments as TaggedArguments,
    )
    from tandem.workers.config import EngineConfig as EngineConfig
    from tandem.workers.errors import (
        ContextLengthExceeded as ContextLengthExceeded,
        DeadlineExceeded as DeadlineExceeded,
        InvalidRequest as InvalidRequest,
        ModelChanged as ModelChanged,
        Overloaded as Overloaded,
        ProcessorError as ProcessorError,
        RequestError as RequestError,
        StartupError as StartupError,
        TandemError as TandemError,
        Unauthenticated as Unauthenticated,
        Unavailable as Unavailable,
        Unimplemented as Unimplemented,
        UnknownModel as UnknownModel,
    )
    from tandem.workers.processors.base import LogitsProcessor as LogitsProcessor, TokenId as TokenId, Tokens as Tokens
    from tandem.workers.protocol import (
        Engine as Engine,
        EngineStats as EngineStats,
        Failed as Failed,
        Finished as Finished,
        FinishReason as FinishReason,
        Job as Job,
        Logprob as Logprob,
        Origin as Origin,
        Output as Output,
        Piece as Piece,
        Progress as Progress,
    )
    from tandem.workers.request import Message as Message, Request as Request, Tool as Tool, ToolCall as ToolCall

__version__ = "0.2.0"

_MODULES = {
    "cluster.client.remote": "AsyncClient Client",
    "cluster.client.options": "Options",
    "cluster.answer": "Choice Usage",
    "cluster.client.results": "AsyncStream Completion ParseError ProcessorInfo Stream",
    "cluster.client.llm": "LLM",
    "workers.chat_format": "CallSyntax ChatFormat QuotedArguments TaggedArguments",
    "workers.config": "EngineConfig",
    "workers.errors": "ContextLengthExceeded DeadlineExceeded InvalidRequest ModelChanged Overloaded ProcessorError "
    "RequestError StartupError TandemError Unauthenticated Unavailable Unimplemented UnknownModel",
    "workers.processors.base": "LogitsProcessor TokenId Tokens",
    "workers.protocol": "Engine EngineStats Failed Finished FinishReason Job Logprob Origin Output Piece Progress",
    "workers.request": "Message Request Tool ToolCall",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __all__ = sorted(name for names in _MODULES.values() for name in names.split())

    def __getattr__(name: str) -> Any:
        if name in ("adapters", "testing"):
            return import_module(f"tandem.{name}")
        for module, names in _MODULES.items():
            if name in names.split():
                return getattr(import_module(f"tandem.{module}"), name)
        raise AttributeError(f"module 'tandem' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
