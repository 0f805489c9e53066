"""The parts from which an API declares its JSON bodies. `Request` checks the ranges."""

import operator
from collections.abc import Collection, Mapping
from functools import reduce
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    SkipValidation,
    ValidationError,
    create_model,
    model_validator,
)

from tandem.cluster.api.http.errors import Unsupported
from tandem.cluster.request_builder import parse_request
from tandem.workers import limits
from tandem.workers.errors import FieldError, InvalidRequest, explain, invalid, quote
from tandem.workers.fields import plain_type
from tandem.workers.request import INPUTS, TOOL_FIELDS, Request, check_size

Json = dict[str, Any]
Names = dict[str, str]  # from a path in `Request` to the path in the body that it came from
Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True, max_length=limits.MAX_MESSAGES)]

# An API has its own form of these, or no place in its reply for what they ask.
_NEVER_SHARED = (*INPUTS, *TOOL_FIELDS, "max_tokens", "reasoning_effort", "n", "logprobs", "prompt_logprobs")
_AS_JSON = {"json_schema": Json | str, "chat_template_kwargs": Json, "processors": list[Json | str] | Json}


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, fields: Any) -> Any:
        check_size(fields, limits.MAX_FIELDS, "fields")
        return {key: value for key, value in fields.items() if value is not None} if type(fields) is dict else fields


class Echoed(Part):
    """Clients send an earlier answer back with whatever their SDK added to it."""

    model_config = ConfigDict(extra="ignore")


def by_type(*kinds: type[Part], hint: str = "", hints: Mapping[str, str] = {}) -> PlainValidator:
    """Validates as that one of `kinds` which the `type` names. An error's path stays a path in the body."""
    known = {name: kind for kind in kinds for name in get_args(kind.model_fields["type"].annotation)}
    default = kinds[0].model_fields["type"].default

    def validate(value: Any) -> Part:
        if not isinstance(value, dict):
            raise ValueError("must be an object")
        name = default if value.get("type") is None else value["type"]
        if isinstance(name, str) and name in known:
            return known[name].model_validate(value)
        advice = hints.get(str(name), hint) if "type" in value else ""
        text = f"must be {' or '.join(map(repr, known))} (got {quote(value.get('type'))})"
        raise FieldError(f"{text}; {advice}" if advice else text, "type")

    return PlainValidator(validate, json_schema_input_type=reduce(operator.or_, kinds))


class Body(Part):
    """A whole body. A field that it does not declare is refused by name, unless it cannot change the answer."""

    harmless: ClassVar[Collection[str]] = ()
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # not supported, but for the values that ask for nothing
    hints: ClassVar[Mapping[str, str]] = {}  # what to do instead

    model: str | None = None

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            fault = error.errors()[0]
            if fault["loc"] or fault["type"] == "value_error":
                raise invalid(error) from None
            raise InvalidRequest(f"the body must be a JSON object: {explain(error)}") from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_the_unsupported(cls, fields: Any) -> Any:
        if type(fields) is not dict:
            return fields
        for name, value in check_size(fields, limits.MAX_FIELDS, "fields").items():
            if not (name in cls.model_fields or name in cls.harmless or value in (None, *cls.neutral.get(name, ()))):
                hint = f"; {cls.hints[name]}" if name in cls.hints else ""
                shown = name if name.isidentifier() and len(name) < 80 else quote(name)
                raise Unsupported(f"this parameter is not supported{hint} (got {quote(value)})", shown)
        return {name: value for name, value in fields.items() if name in cls.model_fields}

    def request(self, names: Names) -> Request | None:
        """If it has one. `names` is filled in only once the body's own errors, which need none, are past."""
        found: Names = {}
        fields = self.request_fields(found)
        names |= found
        return None if fields is None else parse_request(fields)

    def requests(self, names: Names) -> list[Request]:
        """For a body that may have several."""
        return [request] if (request := self.request(names)) else []

    def request_fields(self, names: Names) -> Json | None:
        """As `parse_request` takes them."""
        return None


def with_fields(base: type[Body], names: Collection[str]) -> Any:
    """`base` with these fields of `Request`, which only `Request` validates."""
    kinds: dict[str, Any] = {name: plain_type(Request.model_fields[name].annotation) for name in names}
    fields: dict[str, Any] = {
        name: (Annotated[_AS_JSON.get(name, kind) | None, SkipValidation], None) for name, kind in kinds.items()
    }
    return create_model(base.__name__, __base__=base, **fields)


def shared_fields(*but: str) -> list[str]:
    """Those fields of `Request` that a body takes under their own names."""
    return [name for name in Request.model_fields if name not in (*_NEVER_SHARED, *but)]


def constrain(fields: Json, names: Names, schema: Json, path: str) -> None:
    """Make `schema`, which the body has at `path`, the answer's constraint."""
    if clash := next((name for name in ("json_schema", "regex", "grammar", "allowed_texts") if fields[name]), None):
        raise InvalidRequest(f"cannot be combined with {path}", clash)
    fields["json_schema"], names["json_schema"] = schema, path


def documented(kind: type[BaseModel]) -> Json:
    """The routes read their own bodies, after the key and off the event loop, so FastAPI must be told of them."""
    schema = kind.model_json_schema()
    definitions = schema.pop("$defs", {})
    schema["properties"]["model"] = {"type": "string"}

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(inlined, node))
        if not isinstance(node, dict):
            return node
        named = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else {}
        return {key: inlined(value) for key, value in (named | node).items() if key != "$ref"}

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inlined(schema)}}}}
