"""One conversation is the same `Request` in each API's own form."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.cluster.api.anthropic.bodies import MessageBody
from tandem.cluster.api.http.conversation import pack_thought
from tandem.cluster.api.http.errors import renamed
from tandem.cluster.api.openai.bodies import ChatBody
from tandem.cluster.api.openai.responses.bodies import ResponseBody
from tandem.cluster.request_builder import parse_request
from tandem.workers import limits
from tandem.workers.errors import InvalidRequest

ASK = {"role": "user", "content": "?"}
TEXTS = st.text(min_size=1, max_size=4)
ARGUMENTS = st.dictionaries(TEXTS, TEXTS | st.integers(), max_size=2)
# An ask, a thought, a text, and calls with their results.
EXCHANGES = st.tuples(
    TEXTS, st.text(max_size=2), st.text(max_size=2), st.lists(st.tuples(ARGUMENTS, TEXTS), max_size=2)
)


def request_of(kind, **fields):
    body, names = kind.read(json.dumps(fields).encode()), {}
    try:
        return parse_request(body.request_fields()) if kind is ChatBody else body.request(names)
    except InvalidRequest as error:
        raise renamed(error, names) from None


def call_item(call_id="c", arguments="{}"):
    return {"type": "function_call", "call_id": call_id, "name": "f", "arguments": arguments}


def result_item(call_id="c", output="!"):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def use_block(call_id="c", arguments=None):
    return {"type": "tool_use", "id": call_id, "name": "f", "input": arguments or {}}


@settings(max_examples=60)
@given(TEXTS, st.lists(EXCHANGES, max_size=3), st.booleans())
def test_each_api_gives_the_same_messages(system, exchanges, is_packed):
    chat, items, messages = [{"role": "system", "content": system}], [], []
    for ask, thought, text, pairs in exchanges:
        calls = [(f"c{at}", each, json.dumps(each, ensure_ascii=False), out) for at, (each, out) in enumerate(pairs)]
        made = [{"id": i, "function": {"name": "f", "arguments": written}} for i, _, written, _ in calls]
        chat += [{"role": "user", "content": ask}]
        chat += [{"role": "assistant", "content": text, "reasoning_content": thought, "tool_calls": made}]
        chat += [{"role": "tool", "tool_call_id": i, "content": out} for i, _, _, out in calls]

        held = {"encrypted_content": pack_thought(thought)} if is_packed else {"content": [{"text": thought}]}
        items += [{"role": "user", "content": ask}, {"type": "reasoning", **held}]
        items += [{"role": "assistant", "content": [{"type": "output_text", "text": text}]}]
        items += [call_item(i, written) for i, _, written, _ in calls] + [result_item(i, out) for i, _, _, out in calls]

        held = {"thinking": "", "signature": pack_thought(thought)} if is_packed else {"thinking": thought}
        blocks = [{"type": "thinking", **held}, {"type": "text", "text": text}, *(use_block(*c[:2]) for c in calls)]
        messages += [{"role": "user", "content": ask}, {"role": "assistant", "content": blocks}]
        if results := [{"type": "tool_result", "tool_use_id": i, "content": out} for i, _, _, out in calls]:
            messages += [{"role": "user", "content": results}]
    expected = request_of(ChatBody, messages=[*chat, ASK]).messages
    assert request_of(ResponseBody, instructions=system, input=[*items, ASK]).messages == expected
    assert request_of(MessageBody, system=system, messages=[*messages, ASK], max_tokens=1).messages == expected


def test_a_text_between_a_call_and_its_result_joins_the_calls_turn():
    said = {"role": "assistant", "content": "Wait."}
    _, turn, result = request_of(ResponseBody, input=[ASK, call_item(), said, result_item()]).messages
    assert (turn.content, len(turn.tool_calls), result.tool_call_id) == ("Wait.", 1, "c")
    assert len(request_of(ResponseBody, input=[ASK, said, said, ASK]).messages) == 4


def test_results_come_before_the_text_beside_them_and_a_failure_says_so():
    failed = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "No."}], "is_error": True}
    told = {"role": "user", "content": [{"type": "text", "text": "Go on."}, failed]}
    request = request_of(
        MessageBody, messages=[ASK, {"role": "assistant", "content": [use_block()]}, told], max_tokens=1
    )
    assert [(each.role, each.content) for each in request.messages[2:]] == [("tool", "Error: No."), ("user", "Go on.")]


@pytest.mark.parametrize(
    ("fields", "effort", "budget"),
    [
        ({}, None, None),
        ({"output_config": {"effort": "low"}}, "low", None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "none", None),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "max", None),
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, "medium", 7),
    ],
)
def test_thinking_becomes_an_effort_and_a_budget(fields, effort, budget):
    request = request_of(MessageBody, messages=[ASK], max_tokens=9, **fields)
    assert (request.reasoning_effort, request.thinking_budget) == (effort, budget)


@pytest.mark.parametrize(
    ("kind", "sound"), [(ResponseBody, {"input": "a"}), (MessageBody, {"messages": [ASK], "max_tokens": 1})]
)
def test_any_value_in_any_field_is_taken_or_gets_a_short_refusal_that_names_the_field(kind, sound):
    bad, keys = [[None]] * 300, {f"k{index}": "x" for index in range(300)}
    for name in kind.model_fields:
        for value in (bad, [keys], keys, {"type": bad}, [{"type": bad}], [{"role": "user", "content": bad}], "", 1.5):
            try:
                request_of(kind, **sound | {name: value})
            except InvalidRequest as error:
                assert error.field.split(".")[0] == name and len(str(error)) < 1000


def test_a_limit_on_the_turns_names_the_place_in_the_body():
    calls = limits.MAX_TOOLS + 1
    with pytest.raises(InvalidRequest, match=rf"^input.{calls}: one turn must have at most {calls - 1} calls"):
        request_of(ResponseBody, input=[ASK, *[call_item()] * calls])
    with pytest.raises(InvalidRequest, match=rf"^input: must be at most {limits.MAX_MESSAGES} turns"):
        request_of(ResponseBody, instructions="!", input=[ASK] * limits.MAX_MESSAGES)
    with pytest.raises(InvalidRequest, match=r"^input.2: .* at most 4194304 characters"):
        request_of(ResponseBody, instructions="!", input=[ASK, call_item(), result_item(output="a" * (2**22 + 1))])


def test_an_earlier_refusal_reaches_the_model_as_text():
    chat = request_of(ChatBody, messages=[ASK, {"role": "assistant", "content": None, "refusal": "No."}, ASK])
    item = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    for request in (chat, request_of(ResponseBody, input=[ASK, item, ASK])):
        assert [message.content for message in request.messages] == ["?", "No.", "?"]
