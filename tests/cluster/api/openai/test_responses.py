"""The Responses API through the official package, on a real server."""

import json
from typing import Literal

import openai
import pytest
import requests
from pydantic import BaseModel, Field

from tests.cluster.api import sdk_types
from tests.servers import CONTEXT, MODEL, user

ASK = "Name a fruit."
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 8}}, "required": ["city"]}
TOOLS = [{"type": "function", "name": "weather", "parameters": CITY}, {"type": "function", "name": "time"}]
CALLS = (
    '<tool_call>[{"name": "weather", "arguments": {"city": "Paris"}}, {"name": "time", "arguments": {}}]</tool_call>'
)
UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


def saying(text):
    return {"processors": {"say": {"text": text}}}


@pytest.fixture(scope="module", params=["whole", "streamed"])
def respond(request, smol_server):
    """Gives the response, with it and each of its events held to the SDK's types."""

    def respond(**fields):
        body = {"input": ASK, "temperature": 0, "max_output_tokens": 60, "stream": request.param == "streamed"}
        reply = requests.post(f"{smol_server.http}/v1/responses", json=body | fields)
        assert reply.status_code == 200, reply.text
        if not body["stream"]:
            return sdk_types.response(reply.json())
        first, *_, last = sdk_types.response_events(sdk_types.events_in(reply.text))
        assert (first.type, last.type) == ("response.created", f"response.{last.response.status}")
        return last.response

    return respond


def test_instructions_and_a_seed_give_the_tokens_of_the_same_conversation(respond, client):
    asked = {"seed": 7, "temperature": 0.9, "min_p": 0.02}
    same = client.chat([{"role": "system", "content": "Be kind."}, *user(ASK)], max_tokens=8, **asked)
    response = respond(instructions="Be kind.", max_output_tokens=8, return_token_ids=True, store=True, **asked)
    assert (response.token_ids, response.output_text) == (same.token_ids, same.text)
    assert (response.usage.input_tokens, response.usage.output_tokens) == (same.usage.prompt_tokens, 8)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[0].status, response.store, response.temperature) == ("incomplete", False, 0.9)


def test_its_output_goes_back_as_input_with_the_results(respond):
    first = respond(tools=TOOLS, **saying("One moment.\n" + CALLS))
    said, *calls = first.output
    assert (first.status, said.content[0].text) == ("completed", "One moment.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", {"city": "Paris"}), ("time", {})]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "21"} for call in calls]
    items = [*user(ASK), *(item.model_dump() for item in first.output), *results]
    second = respond(tools=TOOLS, input=items, **saying("Warm."))
    assert (second.output_text, second.usage.input_tokens > first.usage.total_tokens) == ("Warm.", True)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 32


@pytest.mark.parametrize(
    "choice", [{"type": "function", "name": "time"}, {"type": "allowed_tools", "mode": "required", "tools": TOOLS[1:]}]
)
def test_a_tool_choice_forces_its_call(respond, choice):
    response = respond(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, **saying("No."))
    assert [item.name for item in response.output] == ["time"]
    assert response.tool_choice.type == choice["type"]


def test_what_a_schema_could_not_enforce_is_listed(respond):
    assert respond(tools=[TOOLS[0] | {"parameters": UNIQUE}], max_output_tokens=1).unenforced == [
        "weather: uniqueItems"
    ]


def test_logprobs_are_those_of_chat_completions(respond, api):
    asked = {"top_logprobs": 2, "temperature": 0}
    [part] = respond(**asked, **saying("Pear 🍐")).output[0].content
    chat = api.chat.completions.create(
        model=MODEL, messages=user(ASK), logprobs=True, extra_body=saying("Pear 🍐"), **asked
    )
    assert [each.to_dict() for each in part.logprobs] == [each.to_dict() for each in chat.choices[0].logprobs.content]


def test_parse_returns_an_instance_of_a_pydantic_class_whole_or_streamed(api):
    class Fruit(BaseModel):
        name: str = Field(max_length=12)
        colour: Literal["red", "é"]

    asked = {"model": MODEL, "input": ASK, "text_format": Fruit, "temperature": 0}
    fruit = api.responses.parse(**asked).output_parsed
    assert isinstance(fruit, Fruit)
    with api.responses.stream(**asked) as stream:
        assert stream.get_final_response().output_parsed == fruit


def test_input_tokens_are_counted_even_past_the_context(api, client):
    count = api.responses.input_tokens.count(model=MODEL, input="word " * CONTEXT, tools=TOOLS).input_tokens
    assert count == len(client.tokenize(user("word " * CONTEXT), tools=TOOLS)) > CONTEXT


def schema_format(schema):
    return {"format": {"type": "json_schema", "name": "x", "schema": schema}}


@pytest.mark.parametrize(
    ("fields", "param", "said"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation in input"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0.type", "stores nothing"),
        ({"tools": [TOOLS[0], {"type": "web_search"}]}, "tools.1.type", "(got 'web_search'); Tandem runs no tool"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "run it in the client"),
        ({"tool_choice": "any"}, "tool_choice", "'required'"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "x"}}, "tool_choice", "not among the tools"),
        ({"tools": [TOOLS[0] | {"parameters": UNIQUE, "strict": True}]}, "tools.0.parameters", "uniqueItems"),
        ({"tools": [TOOLS[0] | {"name": "a b"}]}, "tools.0.name", "'a b'"),
        ({"background": True}, "background", "not supported"),
        ({"truncation": "auto"}, "truncation", "oldest items"),
        ({"n": 2}, "n", "not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content.0.type", "only text"),
        ({"input": [{"type": "function_call", "call_id": "a", "name": "f"}]}, "input.0.arguments", "required"),
        ({"input": [{"type": "reasoning", "encrypted_content": "gAAA"}]}, "input.0.encrypted_content", "cannot read"),
        ({"input": [{"type": "reasoning"}]}, "input", "at least one message"),
        ({"input": []}, "input", "at least 1"),
        ({"input": "word " * CONTEXT}, "input", f"context of {CONTEXT}"),
        ({"max_output_tokens": -1}, "max_output_tokens", "(got -1)"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort", "'huge'"),
        ({"text": schema_format(UNIQUE)}, "text.format", "uniqueItems"),
        ({"text": schema_format({}), "regex": "a"}, "regex", "text.format"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "'low'"),
        ({"tools": TOOLS, "top_logprobs": 1}, "top_logprobs", "/v1/chat/completions"),
        ({"seed": "x"}, "seed", "'x'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_400_that_names_its_parameter(api, fields, param, said):
    with pytest.raises(openai.BadRequestError) as caught:
        api.responses.create(model=MODEL, input=ASK, extra_body=fields, stream=True)
    assert caught.value.param == param
    assert caught.value.body["message"].startswith(f"{param}: ") and said in caught.value.body["message"]


def test_a_failure_in_mid_stream_is_raised_by_the_sdk_and_ends_the_response(api, smol_server):
    failing = {"input": ASK, "processors": {"fail_after": {"tokens": 6}}, "ignore_eos": True, "draft_tokens": 0}
    with pytest.raises(openai.APIError, match="fail_after"):
        list(api.responses.create(model=MODEL, extra_body=failing, stream=True))
    reply = requests.post(f"{smol_server.http}/v1/responses", json=failing | {"stream": True})
    *_, error, last = sdk_types.response_events(sdk_types.events_in(reply.text))
    assert (error.code, last.type, last.response.error.code) == ("internal_error", "response.failed", "server_error")
