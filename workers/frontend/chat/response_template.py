"""A chat format from a checkpoint's `response_template`, which transformers reads to parse that model's answers.

A grammar needs literal delimiters, so a pattern is used if it is literal text but for white space and its groups.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tandem.workers.chat_format import CallSyntax, ChatFormat, TaggedArguments

NAME = "response_template"
_GROUP = re.compile(r"\(\?P<\w+>(?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\[\\])*\)")
_OPTIONAL_SPACE = re.compile(r"(?:\\[sn]|[ \n])[*?]")
_LITERAL = re.compile(r"(?:\\[^A-Za-z0-9]|\\n|[^\\.^$*+?()\[\]{}|])*", re.DOTALL)
_TAG = re.compile(r"<[^<>]*>|\[[^\[\]]*\]")


def thought_markers(spec: Mapping[str, Any]) -> tuple[str, str] | None:
    for name in ("reasoning_content", "thinking", "reasoning"):
        opening, closing = (_texts(spec["fields"].get(name, {}), side) for side in ("open", "close"))
        if len(opening) == len(closing) == 1 and opening[0].strip() and closing[0].strip():
            return opening[0], closing[0]
    return None


def format_of(spec: Mapping[str, Any]) -> ChatFormat | None:
    field = spec["fields"].get("tool_calls", {})
    opening, closing = _texts(field, "open"), _texts(field, "close")
    if not (opening and opening[0].strip() and len(closing) == 1):
        return None
    head, close, content, arguments = opening[0].lstrip(), closing[0], field.get("content"), None
    trigger = tag[0] if (tag := _TAG.match(head)) else head
    if content == "xml-inline":
        if len(tags := _texts(field.get("content_args", {}), "tag")) != 3:
            return None
        arguments = TaggedArguments(*tags)
    if len(opening) == 2 and content in ("json", "xml-inline"):  # the name is a group of the pattern
        syntax = CallSyntax(head, opening[1], close + head, close, trigger, arguments)
    elif len(opening) == 1 and content == "json" and field.get("transform_each"):
        syntax = CallSyntax(head + '[{"name": "', '", "arguments": ', '}, {"name": "', "}]" + close, trigger)
        return ChatFormat(NAME, (syntax,))
    elif len(opening) == 1 and content == "json":
        head += '{"name": "'
        syntax = CallSyntax(head, '", "arguments": ', "}" + close + head, "}" + close, trigger)
    else:
        return None
    return ChatFormat(NAME, (syntax if field.get("repeats") else replace(syntax, between=None),))


def _texts(field: Mapping[str, Any], key: str) -> list[str]:
    """The literal texts around the named groups of a delimiter. Empty if it is not literal."""
    if literal := field.get(key):
        return [literal if isinstance(literal, str) else literal[0]]
    if not (pattern := field.get(f"{key}_pattern")):
        return []
    parts = [_OPTIONAL_SPACE.sub("", part) for part in _GROUP.split(pattern)]
    if not all(map(_LITERAL.fullmatch, parts)):
        return []
    return [re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], part) for part in parts]
