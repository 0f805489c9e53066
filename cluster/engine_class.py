"""From `module:Class` to an engine's class, checked against the protocol before any model loads."""

import inspect
from dataclasses import dataclass
from importlib import import_module
from typing import Any, cast

from tandem.workers.errors import StartupError, Unimplemented, quote
from tandem.workers.protocol import Engine
from tandem.workers.request import INPUTS, TEMPLATE_FIELDS, TOKENIZER_FIELDS, TOOL_FIELDS, Request

DEFAULT_ENGINE = "tandem.workers.engine:SpeculativeEngine"

# The gateway handles these itself: an engine gets token ids, whichever input the request had, and tools as a grammar.
GATEWAY_FIELDS = frozenset({"request_id", "model", *INPUTS, *TOKENIZER_FIELDS, *TEMPLATE_FIELDS, *TOOL_FIELDS})

_METHODS = {
    "setup": "def setup(self, config: EngineConfig) -> None",
    "add": "def add(self, job: Job) -> None",
    "abort": "def abort(self, job_id: str) -> None",
    "step": "def step(self) -> list[Output]",
}


@dataclass(frozen=True, slots=True)
class EngineCapabilities:
    """What a gateway needs to know of its engine."""

    name: str
    honours: frozenset[str]
    can_resume: bool

    @classmethod
    def of(cls, name: str) -> "EngineCapabilities":
        if name == DEFAULT_ENGINE:  # importing it would load its kernels into a process that never runs them
            return cls(name, frozenset(Request.model_fields), can_resume=True)
        engine = load_engine_class(name)
        return cls(name, frozenset(engine.honours) | GATEWAY_FIELDS, engine.can_resume)

    def check(self, request: Request) -> None:
        """Refuse a request that sets a field which the engine would ignore."""
        ignored = Request.model_fields.keys() - self.honours
        given = request.given(*sorted(ignored)) if ignored else []
        if "grammar" in ignored and request.callable_tools:
            given.append("tools")
        elif request.callable_tools and "json_schema" in given:  # it becomes a part of the grammar
            given.remove("json_schema")
        if given:
            error = Unimplemented(
                f"{', '.join(given)}: not supported by this server's engine, {self.name}, which honours "
                f"{', '.join(sorted(self.honours - GATEWAY_FIELDS)) or 'only the prompt'}"
            )
            error.field = given[0]
            raise error


def load_engine_class(name: str) -> type[Engine]:
    module, _, attribute = name.partition(":")
    if not (module and attribute):
        raise StartupError(f"engine: must have the form module:Class (got {quote(name)})")
    try:
        engine = getattr(import_module(module), attribute)
    except Exception as error:  # importing runs the module's own code
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise StartupError(f"engine {name} cannot be imported ({cause}): install it on every node") from None
    if not inspect.isclass(engine):
        raise StartupError(f"engine {name} must be a class (got a {type(engine).__name__})")
    if missing := _missing(engine):
        raise StartupError(
            f"engine {name} does not follow tandem.workers.protocol.Engine. It needs: {'; '.join(missing)}"
        )
    return cast(type[Engine], engine)


def _missing(engine: type) -> list[str]:
    missing = [] if _accepts(engine, 0) else ["a constructor that takes no arguments"]
    for name, signature in _METHODS.items():
        method = getattr(engine, name, None)
        inherited = method is getattr(Engine, name)  # the protocol's own, which does nothing
        plain = not (inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method))
        if inherited or not (plain and _accepts(method, 1 + signature.count(","))):
            missing.append(f"`{signature}`")
    honours = getattr(engine, "honours", None)
    if not isinstance(honours, set | frozenset):
        missing.append("`honours = frozenset({'max_tokens', ...})`, the request fields that it obeys")
    elif unknown := honours - Request.model_fields.keys():
        missing.append(f"only request fields in `honours` (got {', '.join(sorted(map(quote, unknown)))})")
    if not isinstance(getattr(engine, "can_resume", None), bool):
        missing.append("`can_resume = False`, or True if it goes on from Job.progress")
    return missing


def _accepts(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except TypeError:  # also if it is not callable
        return False
    except ValueError:  # written in another language, with no signature to read
        pass
    return True
