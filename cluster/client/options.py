"""From Python arguments, or a JSON object, to the one validated `Request`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from tandem.workers.errors import InvalidRequest, quote
from tandem.workers.request import Request

Messages = Sequence[Mapping[str, str]]
Input = str | Sequence[int] | Messages
Params = Mapping[str, Any] | BaseModel


class Options(TypedDict, total=False):
    """The fields of a request, as `inference.proto` defines them. `None` leaves a field unset."""

    request_id: str | None
    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    n: int | None
    logprobs: int | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    bad_words: Sequence[str] | None
    allowed_token_ids: Sequence[int] | None
    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    grammar: str | None
    allowed_texts: Sequence[str] | None
    processors: Mapping[str, Params] | Sequence[str | Mapping[str, Any]] | None
    draft_tokens: int | None
    prediction: str | None


class _OnlyFields(GenerateJsonSchema):
    """Pydantic admits unknown keys and then drops them, so a model could spend all its tokens on what nobody reads."""

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> JsonSchemaValue:
        return _closed(super().typed_dict_schema(schema))


def _closed(schema: JsonSchemaValue) -> JsonSchemaValue:
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


def build_request(source: Input, options: Mapping[str, Any], schema: type[BaseModel] | None = None) -> Request:
    """Text is a prompt, integers are token ids, and anything else is a conversation."""
    fields = dict(options)
    if schema is not None:
        if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
            raise InvalidRequest(f"schema: must be a pydantic class; a dict goes in json_schema (got {quote(schema)})")
        if fields.get("json_schema") is not None:
            raise InvalidRequest("set at most one of schema and json_schema")
        fields["json_schema"] = schema.model_json_schema(schema_generator=_OnlyFields)
    if isinstance(source, str):
        name = "prompt"
    elif not isinstance(source, Sequence) or isinstance(source, bytes):
        raise InvalidRequest(f"the input must be a text, a list of token ids or of messages (got {quote(source)})")
    elif source and isinstance(source[0], str):
        raise InvalidRequest("the input is a list of texts: send one request for each, or call LLM.generate_many")
    else:
        name = "prompt_token_ids" if source and isinstance(source[0], int) else "messages"
    return parse_request({**fields, name: source})


def parse_request(fields: Mapping[str, Any]) -> Request:
    """Like `Request.parse`, but with plain JSON where the wire has JSON text, and null for unset."""
    given = {name: value for name, value in fields.items() if value is not None}
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    if isinstance(given.get("json_schema"), Mapping | bool):
        given["json_schema"] = json_text("json_schema", given["json_schema"])
    processors = given.get("processors")
    if isinstance(processors, Mapping):
        processors = [{"name": name, "params": params} for name, params in processors.items()]
    if isinstance(processors, list | tuple):
        given["processors"] = [_processor(entry) for entry in processors]
    return Request.parse(given)


def conversation(messages: str | Messages) -> Messages:
    """A bare text is one message from the user."""
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


def json_text(field: str, value: object) -> str:
    if isinstance(value, BaseModel):
        return value.model_dump_json(by_alias=True)
    try:
        return json.dumps(dict(value) if isinstance(value, Mapping) else value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"{field}: must be plain JSON ({error})") from None


def _processor(entry: object) -> object:
    if isinstance(entry, str):
        return {"name": entry}
    if not isinstance(entry, Mapping) or "params" not in entry:
        return entry
    if "params_json" in entry:
        raise InvalidRequest("processors: set at most one of params and params_json")
    rest = {key: value for key, value in entry.items() if key != "params"}
    return rest if entry["params"] is None else {**rest, "params_json": json_text("processors", entry["params"])}
