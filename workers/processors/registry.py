"""The processors that a request may name: built in, installed as entry points, or named in the config."""

import difflib
import hashlib
import inspect
import json
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from typing import Any, Self

from pydantic import BaseModel

from tandem.workers.errors import InvalidRequest, StartupError, quote
from tandem.workers.processors.adapters import from_vllm
from tandem.workers.processors.base import LogitsProcessor
from tandem.workers.processors.builtin.bad_words import BadWords
from tandem.workers.processors.builtin.base import Builtin
from tandem.workers.processors.builtin.bias import LogitBias
from tandem.workers.processors.builtin.masks import AllowedTokenIds, MinTokens
from tandem.workers.processors.builtin.penalties import FrequencyPenalty, PresencePenalty, RepetitionPenalty
from tandem.workers.processors.builtin.repeats import Dry, NoRepeatNgram
from tandem.workers.processors.faults import describe
from tandem.workers.processors.grammar.guided import AllowedTexts, Grammar, JsonSchema, Regex

GROUP = "tandem.logits_processors"
BUILT_INS: dict[str, type[Builtin]] = {
    "logit_bias": LogitBias,
    "repetition_penalty": RepetitionPenalty,
    "frequency_penalty": FrequencyPenalty,
    "presence_penalty": PresencePenalty,
    "dry": Dry,
    "allowed_token_ids": AllowedTokenIds,
    "bad_words": BadWords,
    "no_repeat_ngram": NoRepeatNgram,
    "json_schema": JsonSchema,
    "regex": Regex,
    "grammar": Grammar,
    "allowed_texts": AllowedTexts,
    "min_tokens": MinTokens,
}
_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


@dataclass(frozen=True, slots=True)
class ProcessorInfo:
    name: str
    description: str
    params_schema_json: str


@dataclass(frozen=True, slots=True)
class _Entry:
    cls: type[LogitsProcessor]
    info: ProcessorInfo
    version: str
    origin: str
    source: object  # the class, or the dict that it was made from


class Registry:
    def __init__(self) -> None:
        """The built-ins alone."""
        self._entries: dict[str, _Entry] = {}
        for name, cls in BUILT_INS.items():
            self.add(name, cls, origin="Tandem itself")

    @classmethod
    def load(cls, plugins: Mapping[str, str] = {}) -> Self:
        """The built-ins, every installed entry point, and `plugins`, each as name: "module:Class"."""
        registry = cls()
        for point in entry_points(group=GROUP):
            package, version = (point.dist.name, point.dist.version) if point.dist else ("", "")
            origin = f"{point.value} of package {package}"
            registry.add(point.name, _import(point.name, origin, point.load), origin=origin, version=version)
        for name, path in plugins.items():
            if not re.fullmatch(r"[\w.]+:[\w.]+", path):
                raise StartupError(f"processor {quote(name)}: write it as 'module:Class' (got {quote(path)})")
            origin = f"{path} in the config"
            registry.add(name, _import(name, origin, partial(pkgutil.resolve_name, path)), origin=origin)
        return registry

    def add(self, name: str, cls: Any, *, origin: str = "", version: str = "") -> None:
        """Check a class, or a dict of the shape proposed for vLLM, and register it. Raises `StartupError`."""
        origin = origin or getattr(cls, "__qualname__", type(cls).__name__)
        taken = self._entries.get(name)
        if taken and taken.source is cls:
            return
        try:
            if taken:
                raise TypeError(f"has a name that is taken by {taken.origin}: rename or uninstall one of them")
            if not _NAME.fullmatch(name):
                raise TypeError("needs a name of 1 to 128 letters, digits, '_', '.' and '-': rename it")
            checked = _check(from_vllm(cls) if isinstance(cls, Mapping) else cls)
            info = ProcessorInfo(name, inspect.cleandoc(checked.__doc__ or ""), _schema(checked.Params))
        except TypeError as error:
            raise StartupError(f"processor {quote(name)} ({origin}) {error}") from None
        self._entries[name] = _Entry(checked, info, str(checked.version or version), origin, cls)

    def get(self, name: str) -> type[LogitsProcessor]:
        """The class of that name, or `InvalidRequest`."""
        if name not in self._entries:
            near = difflib.get_close_matches(name, self._entries, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"the names are {', '.join(sorted(self._entries))}"
            raise InvalidRequest(f"there is no processor {quote(name)}; {hint}", "processors")
        return self._entries[name].cls

    def describe(self) -> list[ProcessorInfo]:
        return [self._entries[name].info for name in sorted(self._entries)]

    def fingerprints(self) -> dict[str, str]:
        """Per name, a digest of the version and the parameters' schema. All workers must agree on these."""
        return {
            name: hashlib.sha256(f"{entry.version}\n{entry.info.params_schema_json}".encode()).hexdigest()[:16]
            for name, entry in sorted(self._entries.items())
        }


def _import(name: str, origin: str, load: Callable[[], object]) -> object:
    try:
        return load()
    except BaseException as error:  # a module may call sys.exit() as it is imported
        raise StartupError(
            f"processor {quote(name)} ({origin}) cannot be imported ({describe(error)}): "
            "install it and what it needs on every node, correct the path, or remove it"
        ) from None


def _check(cls: Any) -> type[LogitsProcessor]:
    """Raises `TypeError` with a message that `add` appends to the processor's name."""
    if not (isinstance(cls, type) and issubclass(cls, LogitsProcessor)):
        raise TypeError(
            "is not a subclass of tandem.LogitsProcessor: derive from that, or wrap a transformers processor "
            "with tandem.adapters.from_transformers"
        )
    params = getattr(cls, "Params", None)
    if not (isinstance(params, type) and issubclass(params, BaseModel)) or params is BaseModel:
        raise TypeError("has no Params: add `class Params(pydantic.BaseModel): ...` inside it, even with no field")
    if cls.__call__ is LogitsProcessor.__call__:
        raise TypeError("has no __call__: add `def __call__(self, tokens, logits)` that returns the logits")
    for method, arguments, write in (
        ("__init__", 3, "def __init__(self, tokenizer, params)"),
        ("__call__", 3, "def __call__(self, tokens, logits)"),
        ("fork", 1, "def fork(self)"),
        ("batch", 3, "@classmethod def batch(cls, instances, tokens, logits)"),
    ):
        function = getattr(cls, method)
        if not _takes(function, arguments) or (
            method == "batch" and inspect.isfunction(inspect.getattr_static(cls, method))
        ):
            raise TypeError(f"has a wrong signature for {method}: write `{write}`")
    return cls


def _takes(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * arguments)
    except (TypeError, ValueError):
        return False
    return not inspect.iscoroutinefunction(function)


def _schema(params: type[BaseModel]) -> str:
    try:
        return json.dumps({"additionalProperties": False, **params.model_json_schema()})
    except Exception as error:  # pydantic's own errors, or those of a field's hooks
        raise TypeError(f"has Params with no JSON schema ({describe(error)}): give each field a JSON type") from None
