"""Reasoning and tools with real weights: about 9 GB to download. QUANTIZE=int4 makes it several times faster."""

import json
import os

import pytest
from pydantic import BaseModel, Field

import tandem

pytestmark = pytest.mark.timeout(3600)

SMOLLM3, GRANITE = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"
BRIEF = {"role": "system", "content": "Be brief."}  # in place of SmolLM3's long default


def tool(name, description, argument):
    schema = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"name": name, "description": description, "parameters": schema}


WEATHER = tool("get_weather", "Get the weather in a city.", "city")
CITY = tool("get_city", "Get the city in which a person lives.", "person")


def load(model):
    return tandem.LLM(model, quantize=os.environ.get("QUANTIZE") or None, max_context=1024, kv_cache_tokens=2048)


def user(text):
    return {"role": "user", "content": text}


def test_granite_calls_a_tool_in_its_own_format():
    with load(GRANITE) as llm:
        messages = [user("What is the weather in Paris?")]
        first = llm.chat(messages, tools=[WEATHER], temperature=0, max_tokens=40)
        print(first.message)
        assert (llm.chat_format, first.finish_reason) == ("granite", "tool_calls")
        assert first.text == ""
        [call] = first.tool_calls
        assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
        messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 21}'}]
        second = llm.chat(messages, tools=[WEATHER], temperature=0, max_tokens=30)
        print(second.message)
        assert "21" in second.text and second.usage.cached_tokens > first.usage.prompt_tokens - 16


@pytest.fixture(scope="module")
def smollm3():
    with load(SMOLLM3) as llm:
        assert llm.chat_format == "smollm3"
        yield llm


def test_smollm3_thinks_and_then_fits_a_schema(smollm3):
    class Sum(BaseModel):
        result: int = Field(ge=0, le=999)

    asked = [user("What is 17 + 25? Answer in JSON.")]  # the default system message is what asks for a thought
    answer = smollm3.chat(asked, schema=Sum, thinking_budget=20, temperature=0, max_tokens=45)
    print(answer.message)
    assert answer.reasoning_content and 0 < answer.usage.reasoning_tokens <= 20
    assert answer.parsed == Sum(result=42)


def test_smollm3_stops_thinking_when_told_to(smollm3):
    asked = [BRIEF, user("What is the capital of France?")]
    answer = smollm3.chat(asked, reasoning_effort="none", temperature=0, max_tokens=10)
    print(answer.message)
    assert (answer.reasoning_content, answer.usage.reasoning_tokens) == ("", 0) and "Paris" in answer.text


def test_smollm3_finishes_a_tool_loop_of_several_turns(smollm3):
    results = {"get_city": "Ada lives in Oslo.", "get_weather": "It is 7 degrees."}
    messages, made = [BRIEF, user("First find the city in which Ada lives. Then get the weather there.")], []
    for _ in range(4):
        answer = smollm3.chat(
            messages,
            tools=[CITY, WEATHER],
            parallel_tool_calls=False,
            reasoning_effort="none",
            temperature=0,
            max_tokens=40,
        )
        print(answer.message, answer.usage)
        if not answer.tool_calls:
            break
        [call] = answer.tool_calls
        made.append((call.name, json.loads(call.arguments)))
        messages += [answer.message, {"role": "tool", "tool_call_id": call.id, "content": results[call.name]}]
    assert made == [("get_city", {"person": "Ada"}), ("get_weather", {"city": "Oslo"})]
    assert answer.finish_reason == "stop" and "7" in answer.text
