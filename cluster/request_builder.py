"""From Python arguments, or a JSON object, to the one validated `Request`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from tandem.workers.errors import InvalidRequest, quote
from tandem.workers.request import Request

Messages = Sequence[Mapping[str, str]]
Input = str | Sequence[int] | Messages


def _closed_schema(kind: type[BaseModel]) -> dict[str, Any]:
    """Pydantic admits unknown keys and then drops them, so a model could spend all its tokens on such keys."""
    schema = kind.model_json_schema()
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def build_request(source: Input, options: Mapping[str, Any], schema: type[BaseModel] | None = None) -> Request:
    """Text is a prompt, integers are token ids, and anything else is a conversation."""
    fields = dict(options)
    if schema is not None:
        if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
            raise InvalidRequest(f"schema: must be a pydantic class; a dict goes in json_schema (got {quote(schema)})")
        if fields.get("json_schema") is not None:
            raise InvalidRequest("set at most one of schema and json_schema")
        fields["json_schema"] = _closed_schema(schema)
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
