"""Calls as text, for a template that does not write them itself, and for the example in a prompt."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tandem.workers.chat_format import CALL_ID, CallSyntax, QuotedArguments, TaggedArguments
from tandem.workers.processors.strict_json import read_json
from tandem.workers.request import ToolCall


def write_calls(syntax: CallSyntax, calls: Sequence[ToolCall]) -> str:
    between = syntax.close + syntax.open if syntax.between is None else syntax.between
    ends = [*[between] * (len(calls) - 1), syntax.close]
    return syntax.open + "".join(
        call.name
        + syntax.after_name.replace(CALL_ID, call.id)
        + _arguments(syntax, call)
        + end.replace(CALL_ID, call.id)
        for call, end in zip(calls, ends, strict=True)
    )


def arguments_of(call: ToolCall) -> dict[str, Any] | None:
    """None if they are no JSON object, as when the call was cut off."""
    with suppress(ValueError):
        if isinstance(value := read_json(call.arguments or "{}"), dict):
            return value
    return None


def _arguments(syntax: CallSyntax, call: ToolCall) -> str:
    style, arguments = syntax.arguments, arguments_of(call)
    if style is None or arguments is None:
        return call.arguments or "{}"
    if isinstance(style, QuotedArguments):
        return quoted(arguments, style.quote)
    return "".join(_tagged(style, key, value) for key, value in arguments.items())


def _tagged(style: TaggedArguments, key: str, value: Any) -> str:
    if isinstance(value, str):
        return style.before_key + key + (style.before_string or style.before_value) + value + style.after_value
    return style.before_key + key + style.before_value + json.dumps(value, ensure_ascii=False) + style.after_value


def quoted(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{quoted(value[key], quote)}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(quoted(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)
