"""From the tools of a request to the grammar that its answer must follow."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tandem.cluster.api.openai.bodies import ChatBody, Function
from tandem.cluster.api.openai.tool_parser import CLOSE, OPEN
from tandem.cluster.request_builder import json_text
from tandem.workers import limits
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.errors import InvalidRequest, quote
from tandem.workers.processors.grammar import compiler
from tandem.workers.processors.grammar.schema import enforceable
from tandem.workers.processors.vocabulary import Vocabulary, vocabulary_of

MAX_CALLS = 32
_OPEN_ENDED = ("additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf")


@dataclass(frozen=True, slots=True)
class Dialect:
    """How a model writes its calls: `OPEN`, `before`, the calls with `between` them, and `after`."""

    before: str
    between: str
    after: str

    def write(self, calls: list[str]) -> str:
        return OPEN + self.before + self.between.join(calls) + self.after


LIST = Dialect("[", ", ", "]" + CLOSE)  # what SmolLM2 was trained on, and what any other model is asked for


def call_head(name: str) -> str:
    return f'{{"name": "{name}", "arguments": '


def callable_functions(body: ChatBody) -> list[Function]:
    """Those that the answer may call."""
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    names = Counter(function.name for function in functions)
    if twice := [name for name, count in names.items() if count > 1]:
        raise InvalidRequest(f"tools: each needs a name of its own (got {quote(twice[0])} twice)")
    chosen = [tool.function.name for tool in choice.tools]
    if unknown := [name for name in chosen if name not in names]:
        raise InvalidRequest(f"tool_choice: {quote(unknown[0])} is not among the tools, {quote(list(names))}")
    if choice.mode == "required" and not functions:
        raise InvalidRequest("tool_choice: 'required' needs at least one tool (got none)")
    return [] if choice.mode == "none" else [each for each in functions if not chosen or each.name in chosen]


def tool_grammar(body: ChatBody, dialect: Dialect, content: dict[str, Any] | str | None, model_info: ModelInfo) -> str:
    """Calls whose arguments fit their schemas. Under 'auto' also text, or JSON of the schema `content`."""
    functions, mode = callable_functions(body), body.tool_choice.mode
    schemas: dict[str, str] = {}

    def json_rule(field: str, schema: dict[str, Any] | str) -> str:
        schemas[field] = schema if isinstance(schema, str) else json_text(field, schema)
        with _errors_named(field):
            _check_size(schemas[field])
            return "%json " + json.dumps(enforceable(schemas[field]), ensure_ascii=False, separators=(",", ":"))

    if mode != "auto":
        rules = [f"start: {_literal(OPEN)} calls"]
    elif content is not None:
        rules = [f"start: {_literal(OPEN)} calls | content", f"content: {json_rule('response_format', content)}"]
    else:
        # The lazy rule ends at the first marker, so no marker can pass as text.
        rules = ["start: TEXT | opening calls", f"opening[lazy]: TEXT {_literal(OPEN)}", "TEXT: /(?s:.*)/"]
    several = body.parallel_tool_calls and mode != "one"
    more = f"({_literal(dialect.between)} call){{0,{MAX_CALLS - 1}}}" if several else ""
    rules.append(f"calls: {_literal(dialect.before)} call {more} {_literal(dialect.after)}")
    rules.append("call: " + " | ".join(f"call_{index}" for index in range(len(functions))))
    for index, function in enumerate(functions):
        arguments = json_rule(f"tools: the schema of {quote(function.name)}", _arguments_schema(function))
        rules.append(f'call_{index}: {_literal(call_head(function.name))} {arguments} "}}"')
    grammar = "\n".join(rules)
    _check(grammar, schemas, vocabulary_of(model_info))
    return grammar


def _arguments_schema(function: Function) -> dict[str, Any]:
    """Narrowed to an object with no argument that the schema does not name, so that `f(**arguments)` works."""
    schema = {"type": "object", **function.parameters}
    if schema["type"] != "object":
        raise InvalidRequest(
            f"tools: the parameters of {quote(function.name)} must be of type 'object' (got {quote(schema['type'])})"
        )
    named, required = schema.get("properties"), schema.get("required", [])
    if not function.parameters or (
        isinstance(named, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in named for name in required)
        and not any(keyword in schema for keyword in _OPEN_ENDED)
    ):
        schema["additionalProperties"] = False
    return schema


def _check(grammar: str, schemas: dict[str, str], vocabulary: Vocabulary) -> None:
    """Compile it, as the gateway is about to from the same caches. If that fails, find the schema at fault."""
    with _errors_named("tools: their grammar"):
        _check_size(grammar)
        compiler.check_compile_limits(compiler.from_grammar, grammar)
        try:
            compiler.compiled(vocabulary, compiler.from_grammar, grammar)
        except ValueError:
            for field, schema in schemas.items():
                with _errors_named(field):
                    compiler.check_compile_limits(compiler.from_json_schema, schema)
                    compiler.compiled(vocabulary, compiler.from_json_schema, schema)
            raise


def _check_size(text: str) -> None:
    if len(text) > limits.MAX_CONSTRAINT_CHARS:
        raise ValueError(f"must be at most {limits.MAX_CONSTRAINT_CHARS} characters (got {len(text)})")


@contextmanager
def _errors_named(field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidRequest(f"{field}: {error}") from None


def _literal(text: str) -> str:
    return json.dumps(text) if text else ""
