"""Builds a request's chain of processors. The gateway calls `check`, and a worker `build`."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from tandem.workers.chat_format import AnswerLayout
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.errors import InvalidRequest, Unavailable, explain, quote
from tandem.workers.processors.base import LogitsProcessor
from tandem.workers.processors.builtin.base import Builtin, RequestInfo, Stage
from tandem.workers.processors.chain import Chain, ChainEntry
from tandem.workers.processors.faults import describe, to_request_error
from tandem.workers.processors.grammar.compiler import guard_of
from tandem.workers.processors.grammar.guided import Guided
from tandem.workers.processors.reasoning import with_thought
from tandem.workers.processors.registry import BUILT_INS, Registry
from tandem.workers.processors.strict_json import read_json
from tandem.workers.processors.vocabulary import vocabulary_of
from tandem.workers.request import Processor, Request

# A field of the request is shorthand for the built-in of its name: the parameter that it fills, and the
# values that leave it off.
SHORTHANDS: dict[str, tuple[str, tuple[object, ...]]] = {
    "logit_bias": ("bias", ({},)),
    "repetition_penalty": ("penalty", (None, 1)),
    "frequency_penalty": ("penalty", (None, 0)),
    "presence_penalty": ("penalty", (None, 0)),
    "allowed_token_ids": ("token_ids", ((),)),
    "bad_words": ("words", ((),)),
    "json_schema": ("text", (None,)),
    "regex": ("pattern", (None,)),
    "grammar": ("grammar", (None,)),
    "allowed_texts": ("texts", ((),)),
    "min_tokens": ("count", (0,)),
}
# Up to these sizes a chain is built between two steps, in about a millisecond.
QUICK_BAD_WORD_CHARS = 128
QUICK_TOKEN_IDS = 8192
QUICK_PARAMS_CHARS = 128


class ChainBuilder:
    """Safe to call from several threads."""

    def __init__(self, model_info: ModelInfo, registry: Registry) -> None:
        self.model_info = model_info
        self.registry = registry
        self.vocabulary = vocabulary_of(model_info)
        self._guard = guard_of(self.vocabulary)

    def warm(self) -> None:
        """Build the vocabulary's tables now, so that the first constrained request does not wait for them."""
        self.build(Request(prompt_token_ids=(0,), regex=".*"))
        self.vocabulary.prefix_tokens(b" ")

    def warm_guard(self) -> None:
        """The same for `check`. If the guard cannot start now, the first constrained request tries again."""
        with suppress(OSError):
            self._guard.start()

    def stop_guard(self) -> None:
        """End the guard's process, for a model that is no longer served."""
        self._guard.stop()

    def check(self, request: Request) -> str:
        """Raise `InvalidRequest` for any error that can be found before the model runs. No plugin is built.

        Returns the translation of the request's constraint, if it has one, for `build`.
        """
        for name, cls, params, _ in self._plan(request):
            if issubclass(cls, Guided) and _is_built_in(cls):
                try:
                    return cls.checked(self.vocabulary, params)
                except ValueError as error:
                    raise InvalidRequest(str(error), name) from None
                except OSError as error:
                    raise Unavailable(f"{name}: the server could not try it ({describe(error)}); try again") from None
        return ""

    def is_constrained(self, request: Request) -> bool:
        """Whether `check` may wait for the guard."""
        named = (BUILT_INS.get(spec.name, Builtin) for spec in request.processors)
        return request.constraint is not None or any(issubclass(cls, Guided) for cls in named)

    def is_slow(self, request: Request) -> bool:
        """Whether `build` may take so long that it must stay off the step loop."""
        return (
            self.is_constrained(request)
            or sum(map(len, request.bad_words)) > QUICK_BAD_WORD_CHARS
            or len(request.allowed_token_ids) > QUICK_TOKEN_IDS
            or any(
                spec.name not in BUILT_INS or len(spec.params_json) > QUICK_PARAMS_CHARS for spec in request.processors
            )
        )

    def build(
        self, request: Request, like: Chain | None = None, layout: AnswerLayout | None = None, grammar: str = ""
    ) -> Chain:
        """The processors of one choice. Raises `RequestError`.

        `like` is the chain of another choice of the request. Its pure built-ins are shared, not built again.
        """
        shared = {each.order: each for each in (like.entries if like else ()) if each.built_in and each.processor.pure}
        ends = (*(() if request.ignore_eos else self.model_info.end_token_ids), *request.stop_token_ids)
        info = RequestInfo(self.vocabulary, tuple(dict.fromkeys(ends)), layout, grammar)
        entries = [shared.get(planned[-1]) or self._entry(*planned, info) for planned in self._plan(request)]
        return Chain(with_thought(entries, info) if layout else entries)

    def _plan(self, request: Request) -> list[tuple[str, type[LogitsProcessor], BaseModel, tuple[Stage, int]]]:
        ranks: Counter[Stage] = Counter()
        plan = []
        for name, cls, params, stage in self._requested(request):
            plan.append((name, cls, params, (stage, ranks[stage])))
            ranks[stage] += 1
        constraints = [name for name, _, _, (stage, _) in plan if stage == Stage.GRAMMAR]
        if len(constraints) > 1:
            raise InvalidRequest(
                f"a request takes at most one constraint (got {' and '.join(constraints)})", "processors"
            )
        if constraints and request.ignore_eos:
            raise InvalidRequest(f"cannot be combined with {constraints[0]}, which decides the end", "ignore_eos")
        return plan

    def _requested(self, request: Request) -> Iterator[tuple[str, type[LogitsProcessor], BaseModel, Stage]]:
        for name, (parameter, off_values) in SHORTHANDS.items():
            if (value := getattr(request, name)) not in off_values:
                built_in = BUILT_INS[name]
                yield name, built_in, built_in.Params.model_construct(**{parameter: value}), built_in.stage
        for index, spec in enumerate(request.processors):
            cls = self.registry.get(spec.name)
            # A hard mask runs after every plugin, wherever it is listed.
            stage = max(cls.stage, Stage.LISTED) if issubclass(cls, Builtin) and _is_built_in(cls) else Stage.LISTED
            yield spec.name, cls, self._params(f"processors.{index} ({spec.name})", spec, cls.Params), stage

    def _params(self, field: str, spec: Processor, model: type[BaseModel]) -> BaseModel:
        text = spec.params_json.strip() or "{}"
        try:
            if not isinstance(value := read_json(text), dict):
                raise ValueError(f"must be a JSON object (got {quote(value)})")
        except ValueError as error:
            raise InvalidRequest(f"params_json: {error}", field) from None
        try:
            extra: Any = None if model.model_config.get("extra") == "allow" else "forbid"
            params = model.model_validate_json(text, extra=extra, context={"vocab_size": self.model_info.vocab_size})
        except ValidationError as error:
            raise InvalidRequest(explain(error), field) from None
        except BaseException as error:  # a plugin's own validator
            raise to_request_error(spec.name, error) from None
        if problem := _not_finite(params):  # pydantic reads the string "NaN" as a float
            raise InvalidRequest(problem, field)
        return params

    def _entry(
        self, name: str, cls: type[LogitsProcessor], params: BaseModel, order: tuple[Stage, int], info: RequestInfo
    ) -> ChainEntry:
        built_in = _is_built_in(cls)
        request_info = (info,) if built_in else ()
        try:
            return ChainEntry(name, cls(self.model_info.tokenizer, params, *request_info), order, built_in)
        except BaseException as error:
            if built_in and isinstance(error, ValueError):
                raise InvalidRequest(str(error), name) from None
            raise to_request_error(name, error) from None


def _is_built_in(cls: type) -> bool:
    return cls in BUILT_INS.values()


def _not_finite(value: object, name: str = "") -> str | None:
    """An error message for the first number that the client set to NaN or infinity, if there is one."""
    inner: Any = ()
    if isinstance(value, float):
        return None if math.isfinite(value) else f"{name}: must be a finite number (got {value})"
    if isinstance(value, BaseModel):
        inner = ((key, item) for key, item in value if key in value.model_fields_set)
    elif isinstance(value, dict | list | tuple | set | frozenset):
        inner = ((name, item) for item in (value.values() if isinstance(value, dict) else value))
    return next(filter(None, (_not_finite(item, key) for key, item in inner)), None)
