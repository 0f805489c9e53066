"""Tool calls: through the official package on a real server, and the grammar, prompt and reader on their own."""

import json
from typing import Literal

import jsonschema
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from tandem.cluster.api.openai.bodies import ChatBody
from tandem.cluster.api.openai.prompts import chat_request, native_dialect
from tandem.cluster.api.openai.tool_grammar import LIST, Dialect, call_head
from tandem.cluster.api.openai.tool_parser import CallReader
from tandem.testing.tiny_model import CHAT_TEMPLATE, tiny_tokenizer
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.errors import InvalidRequest
from tandem.workers.processors.grammar import compiler
from tandem.workers.processors.vocabulary import vocabulary_of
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
PARIS, TIME = call_head("weather") + '{"city": "Paris", "unit": "C"}}', call_head("time") + "{}}"
ASK = user("How warm is Paris?")


def ask(api, wish=None, messages=ASK, **fields):
    fields = {"tools": TOOLS, "temperature": 0, "max_tokens": 100} | fields
    extra = {"processors": {"say": {"text": wish}}} if wish else {}
    return api.chat.completions.create(model=MODEL, messages=messages, extra_body=extra, **fields)


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def test_a_round_trip_gives_the_model_its_calls_and_their_results(api):
    first = ask(api, "One moment.\n" + LIST.write([PARIS, TIME]))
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
    wish = {"processors": {"say": {"text": LIST.write([PARIS, TIME])}}, "draft_tokens": 0}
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
    assert calls_of(ask(api, LIST.write([PARIS, PARIS]), tool_choice=named).choices[0]) == [("time", {})]


def test_none_leaves_the_tools_out(api):
    with_none = ask(api, tool_choice="none", max_tokens=4)
    without = ask(api, tools=openai.omit, max_tokens=4)
    assert (with_none.choices, with_none.usage.total_tokens) == (without.choices, without.usage.total_tokens)


def test_a_call_that_is_cut_off_says_so(api):
    [choice] = ask(api, LIST.write([PARIS]), max_tokens=18).choices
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


def function(parameters):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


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
        ({"stop": "x"}, "stop: cannot be combined with tools"),
    ],
)
def test_tools_that_cannot_work_are_refused_by_name(api, fields, said):
    with pytest.raises(openai.BadRequestError, match=said.replace("'", ".{1,2}")):
        ask(api, **fields)


# Of the shape that Qwen's and Hermes' templates have: each call in a block of its own.
TOOL_TEMPLATE = (
    "{% if tools %}<|start|>system\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ '\\n<tool_call>\\n' }}"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "{{ '\\n</tool_call>' }}{% endfor %}<|end|>\n{% endfor %}<|start|>assistant\n"
)
BLOCKS = Dialect("\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHAT_TEMPLATE
HISTORY = [
    *ASK,
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "time", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": "1", "content": "noon"},
]


def model_info_with(template):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>"])
    tokenizer.chat_template = template
    return ModelInfo("tiny", tokenizer, len(tokenizer), 1024, (0,))


def request_for(model_info, **fields):
    return chat_request(ChatBody.model_validate({"messages": HISTORY, "tools": TOOLS} | fields), model_info, "id")


def test_a_template_that_knows_tools_renders_them_itself():
    model_info = model_info_with(TOOL_TEMPLATE)
    assert native_dialect(model_info) == BLOCKS
    prompt = request_for(model_info).prompt
    assert json.dumps(TOOLS[1]) in prompt and BLOCKS.write([TIME]) in prompt and "tool\nnoon" in prompt


@pytest.mark.parametrize(("template", "role"), [(CHAT_TEMPLATE, "system"), (NO_SYSTEM, "user")])
def test_a_template_that_ignores_tools_is_told_of_them_in_its_first_message(template, role):
    first, *_, call, result = request_for(model_info_with(template)).messages
    assert first.role == role and "The weather now." in first.content
    assert (call.content, result.role) == (LIST.write([TIME]), "user") and "noon" in result.content


@pytest.mark.parametrize(("template", "dialect"), [(CHAT_TEMPLATE, LIST), (TOOL_TEMPLATE, BLOCKS)])
def test_the_grammar_admits_text_and_fitting_calls_and_no_other_call(template, dialect):
    model_info = model_info_with(template)

    def admits(text, **fields):
        vocabulary = vocabulary_of(model_info)
        matcher = compiler.compiled(
            vocabulary, compiler.from_grammar, request_for(model_info, **fields).grammar
        ).deep_copy()
        ids = vocabulary.encode(text)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    one, two = dialect.write([PARIS]), dialect.write([PARIS, TIME])
    for text in ("", "plain", "<think>a < b <tool_cal", one, two, f"Well.\n{one}"):
        assert admits(text), text
    unfit = [PARIS.replace('"C"', '"K"'), PARIS.replace('"C"', '"C", "x": 1'), TIME.replace("time", "date")]
    for text in ("a <tool_call> b", one[:-1], one + "more", *(dialect.write([call]) for call in unfit)):
        assert not admits(text), text
    assert admits(two, tool_choice="required") and not admits("plain", tool_choice="required")
    assert admits(one, parallel_tool_calls=False) and not admits(two, parallel_tool_calls=False)
    narrowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert admits(dialect.write([TIME]), tool_choice=narrowed) and not admits(one, tool_choice=narrowed)
    as_json = {"response_format": {"type": "json_object"}}
    assert admits('{"a": "<tool_call>"}', **as_json) and admits(one, **as_json) and not admits("plain", **as_json)


TRICKY = st.lists(st.sampled_from([*'{}"\\ \n<é', "<tool_", "call>", "</tool_call>", call_head("x")])).map("".join)


def read(text, cuts, **how):
    reader, content, calls = CallReader(**how), "", {}
    edges = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    for place in range(1, len(edges)):
        more, deltas = reader.feed(text[edges[place - 1] : edges[place]], last=place == len(edges) - 1)
        content += more
        for delta in deltas:
            call = calls.setdefault(delta["index"], [delta["function"].get("name"), ""])
            call[1] += delta["function"]["arguments"]
    return content, [(name, json.loads(arguments)) for name, arguments in calls.values()]


@given(
    content=TRICKY.filter(lambda text: "<tool_call>" not in text),
    arguments=st.lists(st.dictionaries(TRICKY, TRICKY | st.dictionaries(TRICKY, TRICKY), max_size=2), max_size=3),
    dialect=st.sampled_from([LIST, BLOCKS]),
    cuts=st.lists(st.integers(0, 10_000), max_size=60),
)
def test_the_reader_finds_the_same_content_and_calls_however_the_text_is_cut(content, arguments, dialect, cuts):
    calls = [call_head("f") + json.dumps(each, ensure_ascii=False) + "}" for each in arguments]
    text = content + dialect.write(calls) * bool(calls)
    assert read(text, cuts) == (content.rstrip() if calls else content, [("f", each) for each in arguments])


def test_a_marker_inside_a_json_answer_is_no_call():
    text = json.dumps({"a": "<tool_call>", "b": {"name": "x", "arguments": {}}})
    assert read(text, [0, 1, 9], json_content=True) == (text, [])
    assert read(LIST.write([TIME]), [0, 1, 9], json_content=True) == ("", [("time", {})])


KEYWORDS = st.sampled_from(
    ["type", "properties", "required", "$ref", "oneOf", "allOf", "enum", "format", "pattern", "a"]
)
JUNK = st.recursive(
    st.sampled_from([None, True, 1.5, "a", "object", "date", "#", "#/properties/a", '"\n}']),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def tool_model_info():
    return model_info_with(TOOL_TEMPLATE)


@given(parameters=st.dictionaries(KEYWORDS, JUNK, max_size=3), arguments=st.sampled_from(["", "{", '"\\ud800"', "NaN"]))
def test_any_schema_and_any_earlier_call_give_a_request_or_a_refusal_that_names_the_field(
    tool_model_info, parameters, arguments
):
    earlier = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    try:
        assert request_for(tool_model_info, tools=function(parameters), messages=[*ASK, earlier]).grammar
    except InvalidRequest as error:
        assert str(error).encode().startswith((b"tools: ", b"prompt: "))
