"""Tool calls through the official package, on a real server."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel

from tests.servers import MODEL, user

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 8}, "unit": {"$ref": "#/$defs/unit"}},
    "required": ["city", "unit"],
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The weather now.", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
PARIS = '{"name": "weather", "arguments": {"city": "Paris", "unit": "C"}}'
TIME = '{"name": "time", "arguments": {}}'
ASK = user("How warm is Paris?")


def written(calls):
    return f"<tool_call>[{', '.join(calls)}]</tool_call>"


def ask(api, wish=None, messages=ASK, **fields):
    fields = {"tools": TOOLS, "temperature": 0, "max_tokens": 100} | fields
    extra = {"processors": {"say": {"text": wish}}} if wish else {}
    return api.chat.completions.create(model=MODEL, messages=messages, extra_body=extra, **fields)


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def test_a_round_trip_gives_the_model_its_calls_and_their_results(api):
    first = ask(api, "One moment.\n" + written([PARIS, TIME]))
    [choice] = first.choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "One moment.")
    assert calls_of(choice) == [("weather", {"city": "Paris", "unit": "C"}), ("time", {})]
    assert len({call.id for call in choice.message.tool_calls}) == 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": "21"} for call in choice.message.tool_calls]
    second = ask(api, "It is 21 <b>C</b>.", [*ASK, choice.message, *results])
    [choice] = second.choices
    assert (choice.finish_reason, choice.message.content, calls_of(choice)) == ("stop", "It is 21 <b>C</b>.", [])
    assert second.usage.prompt_tokens > first.usage.total_tokens


def test_streamed_deltas_add_up_to_the_calls(api):
    wish = {"processors": {"say": {"text": written([PARIS, TIME])}}, "draft_tokens": 0}
    with api.chat.completions.stream(model=MODEL, messages=ASK, tools=TOOLS, extra_body=wish) as stream:
        deltas = [event.index for event in stream if event.type == "tool_calls.function.arguments.delta"]
        [choice] = stream.get_final_completion().choices
    assert calls_of(choice) == [("weather", {"city": "Paris", "unit": "C"}), ("time", {})]
    assert (choice.finish_reason, choice.message.content, set(deltas)) == ("tool_calls", None, {0, 1})


def test_required_calls_fit_their_schemas_however_wildly_the_model_samples(api):
    for choice in ask(api, tool_choice="required", parallel_tool_calls=False, n=6, temperature=3, seed=1).choices:
        [(name, arguments)] = calls_of(choice)
        assert choice.finish_reason == "tool_calls"
        jsonschema.validate(arguments, {"weather": WEATHER, "time": {"const": {}}}[name])


def test_a_named_tool_is_called_once_whatever_the_model_wants(api):
    named = {"type": "function", "function": {"name": "time"}}
    assert calls_of(ask(api, written([PARIS, PARIS]), tool_choice=named).choices[0]) == [("time", {})]


def test_none_leaves_the_tools_out(api):
    with_none = ask(api, tool_choice="none", max_tokens=4)
    without = ask(api, tools=openai.omit, max_tokens=4)
    assert (with_none.choices, with_none.usage.total_tokens) == (without.choices, without.usage.total_tokens)


def test_a_call_that_is_cut_off_says_so(api):
    [choice] = ask(api, written([PARIS]), max_tokens=18).choices
    assert choice.finish_reason == "length"


def test_parse_gives_a_pydantic_tools_arguments(api):
    class Light(BaseModel):
        state: Literal["on", "off"]

    tools = [openai.pydantic_function_tool(Light)]
    asked = {"model": MODEL, "tools": tools, "temperature": 0, "parallel_tool_calls": False}
    message = api.chat.completions.parse(messages=ASK, tool_choice="required", **asked).choices[0].message
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Light)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": [{"type": "text", "text": "ok"}]}
    assert api.chat.completions.create(messages=[*ASK, message, result], max_tokens=1, **asked).choices


def function(parameters, strict=True):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"tools": TOOLS * 2}, "'weather' twice"),
        ({"tools": [], "tool_choice": "required"}, "needs at least one tool"),
        ({"tool_choice": {"type": "function", "function": {"name": "nope"}}}, "'nope' is not among"),
        ({"tool_choice": "one"}, "tool_choice"),
        ({"tools": function({"type": "string"})}, "must be of type 'object'"),
        ({"tools": function({"properties": {"a": {"type": "array", "uniqueItems": True}}})}, "'f'.*uniqueItems"),
        ({"tools": function({"not": {"required": ["a"]}, "x-guidance": {"lenient": True}})}, "'f'.*not"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools.0.function.name"),
    ],
)
def test_tools_that_cannot_work_are_refused_by_name(api, fields, said):
    with pytest.raises(openai.BadRequestError, match=said.replace("'", ".{1,2}")):
        ask(api, **fields)


def test_a_loose_tool_is_answered_and_the_reply_names_what_was_not_enforced(api):
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True, "maxItems": 0}}, "required": ["a"]}
    asked = {"tools": function(schema, strict=False), "tool_choice": "required", "parallel_tool_calls": False}
    reply = ask(api, **asked)
    assert (calls_of(reply.choices[0]), reply.unenforced) == ([("f", {"a": []})], ["f: uniqueItems"])
    assert list(ask(api, **asked, stream=True))[-1].unenforced == ["f: uniqueItems"]


def test_a_stop_acts_in_the_text_and_not_in_a_call_or_a_json_answer(api):
    [choice] = ask(api, written([PARIS]), stop=["Paris", "Observation:"]).choices
    assert (choice.finish_reason, calls_of(choice)) == ("tool_calls", [("weather", {"city": "Paris", "unit": "C"})])
    [choice] = ask(api, "In Paris. " + written([PARIS]), stop=["Paris"]).choices
    assert (choice.finish_reason, choice.message.content, calls_of(choice)) == ("stop", "In ", [])
    as_json = {"tools": openai.omit, "response_format": {"type": "json_object"}, "stop": ["Paris"]}
    assert ask(api, '{"a": "Paris"}', **as_json).choices[0].message.content == '{"a": "Paris"}'


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"messages": [{"role": "context", "content": "a"}]}, "messages.0.role", "invalid_value"),
        ({"messages": [{"role": "user"}]}, "messages.0.content", "invalid_value"),
        ({"messages": ["context"]}, "messages.0", "invalid_value"),
        ({"messages": user("a " * 2000)}, "messages", "context_length_exceeded"),
        ({"tools": function({"uniqueItems": True, "type": "array"})}, "tools.0.function.parameters", "invalid_value"),
        (
            {"tool_choice": {"type": "function", "function": {"name": "is_not_supported"}}},
            "tool_choice",
            "invalid_value",
        ),
        ({"max_tokens": openai.omit, "max_completion_tokens": 0}, "max_completion_tokens", "invalid_value"),
        ({"reasoning_effort": "is not supported"}, "reasoning_effort", "invalid_value"),
        ({"stop": [7]}, "stop.0", "invalid_value"),
        ({"audio": {"voice": "context"}}, "audio", "unsupported_parameter"),
    ],
)
def test_an_error_carries_the_clients_own_field_and_its_code(api, fields, param, code):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(api, **fields)
    assert (refusal.value.param, refusal.value.code) == (param, code)
    assert not re.search(r"ChatMessage|function-|\w\[|[Tt]uple", refusal.value.body["message"])
