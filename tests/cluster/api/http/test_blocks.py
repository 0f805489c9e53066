"""However an answer is cut into parts, each SDK builds from its events what the whole reply holds."""

import json
from types import SimpleNamespace

import openai
import pytest
from anthropic.lib.streaming._messages import accumulate_event
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.responses import ResponseStreamState

from tandem.cluster.answer import Answer, Choice, Usage, join
from tandem.cluster.api.anthropic.bodies import MessageBody
from tandem.cluster.api.anthropic.replies import MessageReply
from tandem.cluster.api.openai.responses.bodies import ResponseBody
from tandem.cluster.api.openai.responses.replies import ResponseReply
from tandem.cluster.request_builder import parse_request
from tandem.workers import limits
from tandem.workers.errors import InvalidRequest
from tandem.workers.protocol import Job
from tandem.workers.request import ToolCall
from tests.cluster.api import sdk_types

USAGE = Usage(prompt_tokens=40, cached_tokens=16, completion_tokens=9, reasoning_tokens=2)
MODEL = SimpleNamespace(name="m", preprocessor=SimpleNamespace(model_info=SimpleNamespace(end_token_ids=())))
RESPONSE = ResponseReply, ResponseBody.model_validate({"input": "a"})
MESSAGE = MessageReply, MessageBody.model_validate({"messages": [{"role": "user", "content": "a"}], "max_tokens": 9})


def reply_of(kind, body):
    job = Job("job", parse_request(body.request_fields({}) | {"request_id": "id"}), (1,), 9)
    return kind(body, SimpleNamespace(job=job, request_id="id", progress=SimpleNamespace(usage=USAGE)), MODEL)


def both_ways(api, parts):
    streaming = reply_of(*api)
    events = [json.loads(json.dumps(event)) for part in parts for event in streaming.events(part)]
    return events, json.loads(reply_of(*api).whole(join(parts)))


@st.composite
def answers(draw):
    def cut(text):
        places = sorted(draw(st.lists(st.integers(0, len(text)), max_size=2)))
        return [text[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]

    texts = st.text(max_size=6)
    pieces = [Choice(reasoning_content=each) for each in cut(draw(texts))] + [Choice(text=t) for t in cut(draw(texts))]
    calls = draw(st.lists(st.dictionaries(texts, texts | st.integers(), max_size=2), max_size=3))
    for index, arguments in enumerate(calls):
        first, *rest = cut(json.dumps(arguments, ensure_ascii=False))
        pieces.append(Choice(tool_calls=[ToolCall(id=f"call_{index}", name="f", arguments=first, index=index)]))
        pieces += [Choice(tool_calls=[ToolCall(arguments=each, index=index)]) for each in rest]
    pieces[-1].finish_reason = "tool_calls" if calls else "stop"
    parts = [Answer(choices=[piece]) for piece in pieces]
    parts[-1].usage, place = USAGE, draw(st.integers(1, len(parts)))
    return [join(parts[:place]), *parts[place:]]


def without_ids(items):
    return [{key: value for key, value in item.items() if key != "id"} for item in items]


@settings(max_examples=40)
@given(answers())
def test_a_responses_events_add_up_to_it(parts):
    payloads, whole = both_ways(RESPONSE, parts)
    events, [choice] = sdk_types.response_events(payloads), join(parts).choices
    state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
    *_, last = (each for event in events for each in state.handle_event(event))
    assert last.response.output_text == sdk_types.response(whole).output_text == choice.text
    done = [each["item"] for each in payloads if each["type"] == "response.output_item.done"]
    assert done == payloads[-1]["response"]["output"] and without_ids(done) == without_ids(whole["output"])
    streamed = [
        "".join(getattr(event, "delta", "") for event in events if getattr(event, "item_id", "") == item["id"])
        for item in done
    ]
    assert streamed == [item.get("arguments") or item["content"][0]["text"] for item in done]
    expected = [choice.reasoning_content, choice.text, *(call.arguments for call in choice.tool_calls)]
    assert list(filter(None, streamed)) == list(filter(None, expected))
    assert {item["type"] for item in done} - {"reasoning"}


@settings(max_examples=40)
@given(answers())
def test_a_messages_events_add_up_to_it(parts):
    payloads, whole = both_ways(MESSAGE, parts)
    built, buffers, [choice] = None, {}, join(parts).choices
    for event in sdk_types.message_events(payloads):
        built = accumulate_event(event=event, current_snapshot=built, json_bufs=buffers)
    assert built.to_dict(exclude_none=True) == sdk_types.message(whole).to_dict(exclude_none=True)
    found = [block.get("thinking") or block.get("text") or block["input"] for block in whole["content"]]
    texts = filter(None, [choice.reasoning_content, choice.text])
    assert found == [*texts, *(json.loads(call.arguments) for call in choice.tool_calls)]
    assert (whole["usage"]["input_tokens"], whole["usage"]["cache_read_input_tokens"]) == (24, 16)


@pytest.mark.parametrize(
    ("arguments", "reason", "shown"),
    [
        ('{"a": 1e999, "b": 0.10000000000000000001}', "tool_calls", b'{"a": 1e999, "b": 0.10000000000000000001}'),
        ('{"a": [1, 2], "b": "cut sho', "length", b'{"a":[1,2]}'),
        ('{"a": 1e999, "b', "length", b'{"a":null}'),
        ("", "length", b"{}"),
    ],
)
def test_a_calls_input_is_the_models_own_json_or_what_is_whole_of_it(arguments, reason, shown):
    call = ToolCall(id="call_0", name="f", arguments=arguments)
    whole = reply_of(*MESSAGE).whole(Answer(choices=[Choice(tool_calls=[call], finish_reason=reason)], usage=USAGE))
    assert b'"input":%s}' % shown in whole
    assert sdk_types.message(json.loads(whole)).stop_reason == {"length": "max_tokens"}.get(reason, "tool_use")


def test_a_streamed_response_is_bounded_since_its_last_event_holds_it_all(monkeypatch):
    monkeypatch.setattr(limits, "MAX_WHOLE_ANSWER", 3)
    reply, part = reply_of(*RESPONSE), Answer(choices=[Choice(text="ab", token_ids=[1, 2])])
    list(reply.events(part))
    with pytest.raises(InvalidRequest, match="at most 3 tokens"):
        list(reply.events(part))
