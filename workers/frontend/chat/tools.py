"""A request's tools: which may be called, how a template sees them, and how much of their schemas is enforced."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tandem.workers import limits
from tandem.workers.chat_format import AnswerLayout
from tandem.workers.errors import InvalidRequest, quote
from tandem.workers.frontend.chat.schema_view import Schema
from tandem.workers.frontend.chat.template import Turn
from tandem.workers.frontend.chat.tool_grammar import ToolGrammar, tool_grammar
from tandem.workers.processors.builder import ChainBuilder
from tandem.workers.processors.grammar import compiler
from tandem.workers.processors.strict_json import read_json
from tandem.workers.request import Request, Tool

_OPEN_ENDED = ("additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf")
_ANY_OBJECT: Schema = {"type": "object"}
WHOLE_SCHEMA = "parameters"  # named as unenforced where any object is admitted


def shown_tools(request: Request, *, complete: bool) -> list[Turn]:
    """As templates take them. With `complete`, a missing description or schema is filled in."""
    shown = []
    for index, tool in enumerate(request.tools):
        function: dict[str, Any] = {"name": tool.name}
        if tool.description or complete:
            function["description"] = tool.description
        if tool.parameters_json or complete:
            function["parameters"] = _parameters(index, tool)
        if complete and not function["parameters"]:
            function["parameters"] = {"type": "object", "properties": {}}
        shown.append({"type": "function", "function": function})
    return shown


@dataclass(slots=True)
class _Callable:
    index: int
    tool: Tool
    schema: Schema
    unenforced: set[str]

    def give_up(self, cause: str) -> None:
        """Refuse a strict tool. Any other then takes any object."""
        if self.tool.strict:
            text = f"the schema of the strict tool {quote(self.tool.name)} {cause}"
            raise InvalidRequest(text, f"tools.{self.index}.parameters_json")
        self.schema, self.unenforced = _ANY_OBJECT, {WHOLE_SCHEMA}


def constrain(request: Request, layout: AnswerLayout, chains: ChainBuilder) -> tuple[ToolGrammar, tuple[str, ...]]:
    """The answer's grammar, which has passed the checks of any constraint, and what it does not enforce."""
    names = set(request.callable_tools)
    tools = [_callable(index, tool) for index, tool in enumerate(request.tools) if tool.name in names]
    loose = [each for each in tools if not each.tool.strict]
    relaxed = compiler.relaxed(chains.vocabulary, [each.schema for each in loose])
    for each, (schema, dropped) in zip(loose, relaxed, strict=True):
        each.schema, each.unenforced = schema, each.unenforced | set(dropped)
    required = request.tool_choice not in (None, "auto")
    parallel = request.parallel_tool_calls is not False and request.tool_choice in (None, "auto", "required")

    def build(schemas: Mapping[str, Schema], content: str | None = None) -> ToolGrammar:
        try:
            grammar = tool_grammar(layout, schemas, required=required, parallel=parallel, content=content)
        except (TypeError, AttributeError, LookupError, RecursionError):  # a keyword whose value has the wrong type
            raise ValueError("is not a valid JSON schema") from None
        _check(grammar.text, chains)
        return grammar

    content = None if required else request.json_schema
    try:
        grammar = build({each.tool.name: each.schema for each in tools}, content)
    except ValueError:
        if content is not None:
            chains.check(Request(prompt_token_ids=(0,), json_schema=content))
        grammar = _build_what_can_be(tools, lambda schemas: build(schemas, content))
    for each in tools:
        each.unenforced |= grammar.unenforced.get(each.tool.name, set())
        if each.unenforced and each.tool.strict:
            each.give_up(f"cannot be enforced in this model's format for calls: {', '.join(sorted(each.unenforced))}")
    return grammar, tuple(f"{each.tool.name}: {keyword}" for each in tools for keyword in sorted(each.unenforced))


def _build_what_can_be(tools: list[_Callable], build: Callable[[Mapping[str, Schema]], ToolGrammar]) -> ToolGrammar:
    """Give up on each schema that fails alone, and then on the larger half of the rest until all fit together."""
    _give_up_on_faulty(tools, build)
    while True:
        try:
            return build({each.tool.name: each.schema for each in tools})
        except ValueError as error:
            loose = [each for each in tools if not each.tool.strict and each.schema is not _ANY_OBJECT]
            if not loose:
                raise InvalidRequest(f"their grammar {error}", "tools") from None
            for each in sorted(loose, key=lambda each: len(json.dumps(each.schema)))[len(loose) // 2 :]:
                each.give_up(str(error))


def _give_up_on_faulty(tools: list[_Callable], build: Callable[[Mapping[str, Schema]], ToolGrammar]) -> None:
    try:
        build({each.tool.name: each.schema for each in tools})
    except ValueError as error:
        if len(tools) == 1:
            tools[0].give_up(str(error))
        else:
            _give_up_on_faulty(tools[: len(tools) // 2], build)
            _give_up_on_faulty(tools[len(tools) // 2 :], build)


def _check(grammar: str, chains: ChainBuilder) -> None:
    if len(grammar) > limits.MAX_CONSTRAINT_CHARS:
        raise ValueError(f"must be at most {limits.MAX_CONSTRAINT_CHARS} characters as a grammar (got {len(grammar)})")
    try:
        chains.check(Request.parse({"prompt_token_ids": (0,), "grammar": grammar}))
    except InvalidRequest as error:
        raise ValueError(re.sub(r"^(grammar: )?(Lark line \d+: %json )?", "", error.detail)) from None


def _parameters(index: int, tool: Tool) -> Schema:
    try:
        if not isinstance(schema := read_json(tool.parameters_json or "{}"), dict):
            raise ValueError(f"must be a JSON object (got {quote(schema)})")
    except ValueError as error:
        raise InvalidRequest(str(error), f"tools.{index}.parameters_json") from None
    return schema


def _callable(index: int, tool: Tool) -> _Callable:
    """Its schema is narrowed to an object with no argument that it does not name, so that `f(**arguments)` works."""
    parameters = _parameters(index, tool)
    schema = {"type": "object", **parameters}
    named, required = schema.get("properties"), schema.get("required", [])
    if not parameters or (
        isinstance(named, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in named for name in required)
        and not any(keyword in schema for keyword in _OPEN_ENDED)
    ):
        schema["additionalProperties"] = False
    found = _Callable(index, tool, schema | _ANY_OBJECT, set())
    if schema["type"] != "object" and not (isinstance(schema["type"], list) and "object" in schema["type"]):
        found.give_up(f"must be of type 'object' (got {quote(schema['type'])})")
    return found
