"""From Python arguments, or a JSON object, to the one validated `Request`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from tandem.workers import limits
from tandem.workers.errors import InvalidRequest, quote
from tandem.workers.request import Message, Request

Messages = Sequence[Mapping[str, Any] | Message]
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
            raise InvalidRequest(
                f"must be a pydantic class; a dict goes in json_schema (got {quote(schema)})", "schema"
            )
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
    for name in ("json_schema", "chat_template_kwargs"):
        if isinstance(given.get(name), Mapping | bool):
            given[name] = json_text(name, given[name])
    for name, most, convert in (("messages", limits.MAX_MESSAGES, _message), ("tools", limits.MAX_TOOLS, _tool)):
        if isinstance(given.get(name), list | tuple) and len(given[name]) <= most:
            given[name] = [
                convert(_set_fields(each), f"{name}.{index}") if isinstance(each, Mapping) else each
                for index, each in enumerate(given[name])
            ]
    if isinstance(choice := given.get("tool_choice"), Mapping):
        given["tool_choice"] = _function(choice).get("name", choice)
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
        raise InvalidRequest(f"must be plain JSON ({error})", field) from None


def _set_fields(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if value is not None}


def _function(entry: Mapping[str, Any]) -> dict[str, Any]:
    """A tool or a call, which may be wrapped as chat templates take it: {"type": "function", "function": {...}}."""
    inner = entry.get("function", {})
    if entry.get("type", "function") != "function" or not isinstance(inner, Mapping):
        return dict(entry)
    return _set_fields({**{key: entry[key] for key in entry if key not in ("type", "function")}, **inner})


def _tool(entry: dict[str, Any], path: str) -> dict[str, Any]:
    tool = _function(entry)
    if "parameters" in tool and "parameters_json" not in tool:
        schema = tool.pop("parameters")
        is_class = isinstance(schema, type) and issubclass(schema, BaseModel)
        tool["parameters_json"] = json_text(f"{path}.parameters", _closed_schema(schema) if is_class else schema)
    return tool


def _message(message: dict[str, Any], path: str) -> dict[str, Any]:
    parts = message.get("content")
    if isinstance(parts, list):
        message["content"] = joined_text(parts, f"{path}.content")
    if isinstance(calls := message.get("tool_calls"), list | tuple) and len(calls) <= limits.MAX_TOOLS:
        message["tool_calls"] = [_function(call) if isinstance(call, Mapping) else call for call in calls]
        for index, call in enumerate(message["tool_calls"]):
            if isinstance(call, dict) and isinstance(call.get("arguments"), Mapping):
                call["arguments"] = json_text(f"{path}.tool_calls.{index}.arguments", call["arguments"])
    return message


def joined_text(parts: Sequence[Any], field: str) -> str:
    """Content that is given as a list of parts. Raises `InvalidRequest` for a part that is not text."""
    for part in parts:
        if isinstance(part, Mapping) and part.get("type") != "text":
            raise InvalidRequest(f"only parts of type 'text' are supported, not {quote(part.get('type'))}", field)
        if not (isinstance(part, Mapping) and isinstance(part.get("text"), str)):
            raise InvalidRequest("each part must be like {'type': 'text', 'text': '...'}", field)
    return "\n".join(part["text"] for part in parts)


def _processor(entry: object) -> object:
    if isinstance(entry, str):
        return {"name": entry}
    if not isinstance(entry, Mapping) or "params" not in entry:
        return entry
    if "params_json" in entry:
        raise InvalidRequest("set at most one of params and params_json", "processors")
    rest = {key: value for key, value in entry.items() if key != "params"}
    return rest if entry["params"] is None else {**rest, "params_json": json_text("processors", entry["params"])}
