"""From OpenAI's conversation, tools and all, to the input of a `Request`."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any

from tandem.cluster.api.openai.bodies import ChatBody, ChatMessage
from tandem.cluster.api.openai.tool_grammar import LIST, Dialect, call_head, callable_functions, tool_grammar
from tandem.cluster.api.openai.tool_parser import CLOSE, OPEN
from tandem.cluster.request_builder import json_text, parse_request
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.errors import InvalidRequest, quote
from tandem.workers.request import Request

Turn = dict[str, Any]

TOOL_PROMPT = """You can call these functions:
<tools>{tools}</tools>

To call functions, answer in exactly this format:
{example}

If no function is needed, or you have its result already, answer in plain text."""
# The wording matters: given a bare result, or invited to "call another function", SmolLM2 makes the same call again.
AFTER_RESULTS = (
    "Do not repeat that call. Tell me the result in a plain sentence, unless you need a different function first."
)


def chat_request(body: ChatBody, model_info: ModelInfo, request_id: str) -> Request:
    fields = body.request_fields() | {"request_id": request_id}
    may_call = bool(callable_functions(body))
    has_calls = any(message.tool_calls or message.role == "tool" for message in body.messages)
    dialect = native_dialect(model_info) if may_call or has_calls else None
    shown = (tool.model_dump(exclude_unset=True, exclude={"function": {"strict"}}) for tool in body.tools)
    tools = list(shown) if may_call else []
    if may_call:
        for name in ("regex", "grammar", "allowed_texts", "stop", "ignore_eos"):
            if fields.get(name):
                raise InvalidRequest(f"{name}: cannot be combined with tools, whose grammar decides the answer's form")
        fields["grammar"] = tool_grammar(body, dialect or LIST, fields.pop("json_schema", None), model_info)
    if dialect:
        fields["prompt"] = _render(model_info, [_native_turn(message) for message in body.messages], tools)
    else:
        turns = _plain_turns(body.messages)
        fields["messages"] = _with_tool_prompt(turns, tools, _takes_system(model_info)) if tools else turns
    return parse_request(fields)


@lru_cache(maxsize=4)
def native_dialect(model_info: ModelInfo) -> Dialect | None:
    """How the model's own template writes calls, if it shows tools and results, and calls as JSON after `OPEN`."""
    call = {"type": "function", "function": {"name": "probe", "arguments": {"x": 1}}}
    result = {"role": "tool", "content": "its result", "name": "probe"}
    turns: list[Turn] = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [{"id": f"call_000{i}", **call} for i in range(2)]},
        *({"tool_call_id": f"call_000{i}", **result} for i in range(2)),
    ]
    tool = {"name": "probe", "description": "its purpose", "parameters": {"type": "object", "properties": {}}}
    try:
        text = _render(model_info, turns, [{"type": "function", "function": tool}])
    except InvalidRequest:
        return None
    written = re.escape(call_head("probe") + '{"x": 1}}')
    match = re.search(rf"{OPEN}([\s\[]*){written}(.{{1,40}}?){written}([\s\]]*{CLOSE})", text, re.DOTALL)
    return Dialect(*match.groups()) if match and "its purpose" in text and "its result" in text else None


@lru_cache(maxsize=4)
def _takes_system(model_info: ModelInfo) -> bool:
    with suppress(InvalidRequest):
        return "its content" in _render(model_info, [_turn("system", "its content"), _turn("user", "?")], [])
    return False


def _render(model_info: ModelInfo, turns: list[Turn], tools: list[Turn]) -> str:
    try:
        template = model_info.tokenizer.apply_chat_template
        return str(template(turns, tools=tools or None, tokenize=False, add_generation_prompt=True))
    except Exception as error:  # a template refuses a conversation by raising an exception of any type
        raise InvalidRequest(f"messages: the model's chat template refuses them: {quote(str(error))}") from None


def _turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def _text_turn(message: ChatMessage) -> Turn:
    speaker = f"{message.name}: " if message.name and message.role == "user" else ""
    return _turn("system" if message.role == "developer" else message.role, speaker + message.content)


def _native_turn(message: ChatMessage) -> Turn:
    turn = _text_turn(message)
    if message.role == "tool":
        turn |= {"tool_call_id": message.tool_call_id, "name": message.name}
    if message.tool_calls:
        turn["tool_calls"] = [call.model_dump() for call in message.tool_calls]
        for call in turn["tool_calls"]:  # templates expect an object
            with suppress(ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
    return turn


def _plain_turns(messages: Sequence[ChatMessage]) -> list[Turn]:
    """Calls and their results as ordinary text, which any template can show."""
    turns = []
    for are_results, run in groupby(messages, key=lambda message: message.role == "tool"):
        if are_results:
            turns.append(_turn("user", _results([message.content for message in run])))
            continue
        for message in run:
            turns.append(_text_turn(message))
            if functions := [call.function for call in message.tool_calls]:
                calls = LIST.write([call_head(each.name) + (each.arguments or "{}") + "}" for each in functions])
                turns[-1]["content"] = f"{message.content}\n{calls}".lstrip("\n")
    return turns


def _results(contents: list[str]) -> str:
    return "".join(f"The function returned: {content}\n" for content in contents) + AFTER_RESULTS


def _with_tool_prompt(turns: list[Turn], tools: list[Turn], takes_system: bool) -> list[Turn]:
    example = LIST.write([call_head("function_name") + '{"argument_name": "value"}}'])
    tool_prompt = TOOL_PROMPT.format(tools=json_text("tools", tools), example=example)
    first, *rest = turns
    if first["role"] == "system":
        return [_turn("system", f"{first['content']}\n\n{tool_prompt}"), *rest]
    if takes_system:
        return [_turn("system", tool_prompt), *turns]
    return [_turn(first["role"], f"{tool_prompt}\n\n{first['content']}"), *rest]
