"""The Messages API through the official package, on a real server."""

from typing import Literal

import anthropic
import pytest
import requests
from pydantic import BaseModel

from tests.cluster.api import sdk_types
from tests.servers import CONTEXT, MODEL, user

ASK = user("Name a fruit.")
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 8}}, "required": ["city"]}
TOOLS = [{"name": "weather", "input_schema": CITY}, {"name": "time", "input_schema": {}}]
CALLS = (
    '<tool_call>[{"name": "weather", "arguments": {"city": "Paris"}}, {"name": "time", "arguments": {}}]</tool_call>'
)
UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
CACHED = {"cache_control": {"type": "ephemeral"}}


def saying(text):
    return {"processors": {"say": {"text": text}}}


def assistant(content):
    return {"role": "assistant", "content": content}


@pytest.fixture(scope="module", params=["whole", "streamed"])
def create(request, anthropic_api):
    """Gives the message, with it or each of its events held to the SDK's types."""

    def create(messages=ASK, max_tokens=60, **fields):
        asked = {"model": MODEL, "messages": messages, "max_tokens": max_tokens}
        asked["extra_body"] = {"temperature": 0} | fields
        if request.param == "whole":
            return sdk_types.message(anthropic_api.messages.with_raw_response.create(**asked).http_response.json())
        with anthropic_api.messages.with_streaming_response.create(**asked, stream=True) as raw:
            first, *_, last = sdk_types.message_events(sdk_types.events_in(raw.text()))
        assert (first.type, last.type) == ("message_start", "message_stop")
        with anthropic_api.messages.stream(**asked) as stream:
            return stream.get_final_message()

    return create


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_system_blocks_and_a_seed_give_the_text_of_the_same_conversation(create, client):
    asked = {"seed": 7, "temperature": 0.9, "top_k": 30, "max_tokens": 8}
    same = client.chat([{"role": "system", "content": "Be kind.\nBe long."}, *ASK], **asked)
    system = [{"type": "text", "text": "Be kind."}, {"type": "text", "text": "Be long.", **CACHED}]
    message = create(system=system, metadata={"user_id": "u"}, **asked, **CACHED)
    assert (message.content[0].text, message.stop_reason) == (same.text, "max_tokens")
    assert (prompt_tokens(message), message.usage.output_tokens) == (same.usage.prompt_tokens, 8)
    assert message.usage.cache_read_input_tokens == 16


def test_each_way_of_ending_has_its_reason(create):
    ended, stopped = create(**saying("Pear, fig")), create(stop_sequences=["!", ", "], **saying("Pear, fig"))
    assert (ended.content[0].text, ended.stop_reason, ended.stop_sequence) == ("Pear, fig", "end_turn", None)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("Pear", "stop_sequence", ", ")


def test_max_tokens_of_0_fills_the_cache_and_answers_nothing(create, request):
    messages = user(f"{request.node.name} " * 2)
    warmed = create(messages, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert create(messages, max_tokens=1).usage.input_tokens <= 16


def test_the_contexts_end_is_told_from_max_tokens(anthropic_api):
    asked = {"model": MODEL, "messages": user("word " * (CONTEXT - 33)), "extra_body": {"ignore_eos": True}}
    message = anthropic_api.messages.create(**asked, max_tokens=4096)
    assert message.stop_reason == "model_context_window_exceeded"
    assert prompt_tokens(message) + message.usage.output_tokens == CONTEXT


def test_a_prefilled_last_turn_is_continued(create, client):
    messages = [*user("Count to ten."), assistant("1, 2, 3,")]
    same = client.chat(messages, continue_final_message=True, temperature=0, max_tokens=5)
    assert create(messages, max_tokens=5).content[0].text == same.text == " 4, 5"


def test_its_content_goes_back_with_the_results(create):
    first = create(tools=TOOLS, **saying("One moment.\n" + CALLS))
    said, *calls = first.content
    assert (first.stop_reason, said.text) == ("tool_use", "One moment.")
    assert [(call.name, call.input) for call in calls] == [("weather", {"city": "Paris"}), ("time", {})]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "21"} for call in calls]
    second = create([*ASK, assistant(first.content), *user(results)], tools=TOOLS, **saying("Warm."))
    assert (second.content[0].text, second.stop_reason) == ("Warm.", "end_turn")
    assert prompt_tokens(second) > prompt_tokens(first) + first.usage.output_tokens


@pytest.mark.parametrize(
    ("choice", "wish", "made"),
    [
        ({"type": "tool", "name": "time"}, "No.", ["time"]),
        ({"type": "any", "disable_parallel_tool_use": True}, CALLS, ["weather"]),
        ({"type": "none"}, "No.", ["text"]),
    ],
)
def test_a_tool_choice_decides_the_calls(anthropic_api, choice, wish, made):
    asked = {"model": MODEL, "messages": ASK, "max_tokens": 60, "extra_body": saying(wish) | {"temperature": 0}}
    message = anthropic_api.messages.create(**asked, tools=TOOLS, tool_choice=choice)
    assert [getattr(block, "name", block.type) for block in message.content] == made


def test_parse_returns_an_instance_of_a_pydantic_class_whole_or_streamed(anthropic_api):
    class Fruit(BaseModel):
        colour: Literal["red", "é"]
        is_sweet: bool

    asked = {"model": MODEL, "messages": ASK, "max_tokens": 60, "output_format": Fruit, "extra_body": {"seed": 1}}
    fruit = anthropic_api.messages.parse(**asked).parsed_output
    assert isinstance(fruit, Fruit)
    with anthropic_api.messages.stream(**asked) as stream:
        assert stream.get_final_message().parsed_output == fruit


def test_the_tool_runner_goes_on_without_the_thread_that_it_asks_for(anthropic_api):
    asked = {"model": MODEL, "messages": ASK, "max_tokens": 9, "extra_body": saying("Fig.")}
    with pytest.raises(anthropic.BadRequestError, match=r"thread: .* stores nothing"):
        anthropic_api.beta.messages.create(**asked, thread={"type": "create"})
    assert anthropic_api.beta.messages.tool_runner(**asked, tools=TOOLS).until_done().content[0].text == "Fig."


def test_the_count_is_that_of_the_answers_prompt(anthropic_api):
    asked = {"model": MODEL, "messages": ASK, "system": "Be kind.", "tools": TOOLS}
    message = anthropic_api.beta.messages.create(**asked, max_tokens=1)
    assert anthropic_api.messages.count_tokens(**asked).input_tokens == prompt_tokens(message)


USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
FORMAT = {"format": {"type": "json_schema", "schema": CITY}}


@pytest.mark.parametrize(
    ("fields", "field", "said"),
    [
        ({"max_tokens": None}, "max_tokens", "required"),
        ({"max_tokens": -1}, "max_tokens", "(got -1)"),
        ({"temperature": -1}, "temperature", "(got -1)"),
        ({"stop_sequences": ["a", ""]}, "stop_sequences.1", "at least 1 character"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role", "'tool'"),
        ({"messages": user([{"type": "image"}])}, "messages.0.content.0.type", "only text"),
        ({"messages": user([{"type": "text"}])}, "messages.0.content.0.text", "required"),
        ({"messages": user([USE])}, "messages.0.content.0", "needs the role 'assistant'"),
        ({"system": "!", "messages": [*ASK, *user([USE])]}, "messages.1.content.0", "needs the role"),
        ({"system": "!", "messages": [*ASK, *user("a" * (2**22 + 1))]}, "messages.1", "4194304 characters"),
        ({"messages": [*ASK, assistant([USE])]}, "messages.1", "tool_result must follow"),
        ({"messages": [assistant([{"type": "redacted_thinking"}])]}, "messages.0.content.0.type", "leave it out"),
        ({"messages": user("word " * CONTEXT)}, "messages", "prompt is too long"),
        ({"system": [{"type": "image"}]}, "system.0.type", "only text"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type", "run it in the client"),
        ({"tools": [{"name": "f", "input_schema": UNIQUE, "strict": True}]}, "tools.0.input_schema", "uniqueItems"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "x"}}, "tool_choice.name", "not among the tools"),
        ({"tool_choice": {"type": "any"}}, "tool_choice", "at least one tool"),
        ({"thinking": {"type": "enabled"}}, "thinking.budget_tokens", "required"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens", "(got -1)"),
        ({"output_config": {"format": FORMAT["format"] | {"schema": UNIQUE}}}, "output_config.format", "uniqueItems"),
        ({"output_config": FORMAT, "messages": [*ASK, assistant("{")]}, "output_config.format", "prefilled"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers", "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_400_that_names_its_field(anthropic_api, fields, field, said):
    with pytest.raises(anthropic.BadRequestError) as caught:
        anthropic_api.messages.create(model=MODEL, messages=ASK, max_tokens=9, extra_body=fields, stream=True)
    error = anthropic.types.ErrorResponse.model_validate(caught.value.body).error
    assert error.type == "invalid_request_error"
    assert error.message.startswith(f"{field}: ") and said in error.message


def test_a_failure_has_its_status_at_once_and_is_an_event_later(anthropic_api, smol_server):
    def failing(tokens):
        own = {"processors": {"fail_after": {"tokens": tokens}}, "ignore_eos": True, "draft_tokens": 0}
        return {"model": MODEL, "messages": ASK, "max_tokens": 9, "stream": True, "extra_body": own}

    with pytest.raises(anthropic.InternalServerError, match="fail_after"):
        anthropic_api.messages.create(**failing(0))
    stream = anthropic_api.messages.create(**failing(6))
    with pytest.raises(anthropic.APIStatusError, match="fail_after"):
        list(stream)
    body = failing(6)
    reply = requests.post(f"{smol_server.http}/v1/messages", json=body.pop("extra_body") | body)
    assert sdk_types.message_events(sdk_types.events_in(reply.text))[-1].error.type == "api_error"
