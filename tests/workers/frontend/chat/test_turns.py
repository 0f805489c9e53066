"""No message is lost, whatever the template would drop."""

import json
import re

import pytest

from tandem import InvalidRequest
from tests.workers.frontend.chat.rig import ASK, TOOLS, Rig, exchange
from tests.workers.frontend.chat.templates import BY_FORMAT, HERMES, OPENS_THOUGHT, PLAIN


def skipping(condition):
    return PLAIN.replace("in messages %}", f"in messages %}}{{% if {condition} %}}{{% continue %}}{{% endif %}}")


def refusing(condition, source=PLAIN):
    check = f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"
    return "{% for m in messages %}" + check + "{% endfor %}" + source


def said(*roles):
    return [{"role": role, "content": f"said {index}."} for index, role in enumerate(roles)]


def test_results_that_are_written_as_text_ask_for_what_the_grammar_admits():
    rig, result = Rig(PLAIN), {"role": "tool", "content": "21"}
    assert "plain sentence" in rig.prompt([*ASK, result], tools=TOOLS)
    in_json = rig.prompt([*ASK, result], tools=TOOLS, json_schema={"type": "object"})
    assert "plain sentence" not in in_json and "result to JSON" in in_json


@pytest.mark.parametrize(
    "source",
    [
        PLAIN,
        HERMES,
        BY_FORMAT["llama3"],
        skipping("message.role == 'system' and not loop.first"),
        skipping("message.role == 'system' and (not loop.first or messages[-1].role != 'user')"),
        skipping("message.role not in ('user', 'assistant')"),
        refusing("m.role == 'system' or (not loop.first and m.role == loop.previtem.role)"),
        refusing("m.role == 'tool' and m.tool_call_id | length != 9", HERMES),
    ],
    ids=range(8),
)
def test_every_message_call_and_result_reaches_the_model(source):
    messages = said("system", "developer", "user", "user", "assistant", "system", "user")
    call, first, second = json.loads(json.dumps(exchange(content=None)).replace("callid", "a_long_call_id"))
    prompt = Rig(source).prompt([*messages, call, second, first], tools=TOOLS)
    wanted = [message["content"] for message in messages] + ["The weather now.", '"days": 2', "result of time"]
    assert [text for text in wanted if prompt.count(text) != 1] == []
    assert 0 < prompt.index("result of weather") < prompt.index("result of time")


def test_a_template_that_shows_everything_gets_the_conversation_as_it_is():
    rig = Rig(HERMES)
    messages = [*said("system", "user", "system", "user"), *exchange(content="Wait.", reasoning_content="Hm.")]
    own = rig.tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False, add_generation_prompt=True)
    assert rig.prompt(messages, tools=TOOLS) == own


def test_a_template_that_ignores_tools_is_told_of_them_and_of_calls_in_text():
    prompt = Rig(PLAIN).prompt([*ASK, *exchange([("time", {})])], tools=TOOLS)
    assert re.match(r"<\|start\|>system\nYou can call .*The weather now", prompt, re.DOTALL)
    assert (
        'assistant\n<tool_call>[{"name": "time", "arguments": {}}]</tool_call><|end|>\n<|start|>user\nThe f' in prompt
    )


def test_what_cannot_be_shown_is_refused_by_name():
    rig = Rig(skipping("message.role == 'context'"))
    assert "said 1." in rig.prompt(said("user", "document"))
    broken = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": '{"a": "\\ud800"}'}]}
    thought = {"messages": [*ASK, {"role": "assistant", "reasoning_content": "So"}], "continue_final_message": True}
    for source, fields, field in (
        (rig, {"messages": said("user", "context")}, "messages.1.role"),
        (rig, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content"),
        (rig, {"tools": [*TOOLS, {"name": "f", "parameters": {"enum": {1}}}]}, "tools.2.parameters"),
        (rig, {"messages": [*ASK, *exchange([("f", {"a": {1}})])]}, "messages.1.tool_calls.0.arguments"),
        (rig, thought, "messages.1.reasoning_content"),
        (Rig(HERMES), thought | {"reasoning_effort": "none"}, "messages.1.reasoning_content"),
        (rig, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        (rig, {"chat_template_kwargs": "[]"}, "chat_template_kwargs"),
        (rig, {"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
        (Rig(HERMES), {"messages": [*ASK, broken]}, "messages"),
    ):
        with pytest.raises(InvalidRequest) as refusal:
            source.prompt(**fields)
        assert refusal.value.field == field


def test_the_last_message_can_be_continued_and_so_can_its_thought():
    rig = Rig(HERMES)
    for last, ending, parsed in (
        ({"content": "It is"}, "assistant\nIt is", None),
        ({"content": "<think>So"}, "assistant\n<think>So", ("a", "b", [])),
        ({"reasoning_content": "So"}, "assistant\n<think>So", ("a", "b", [])),
    ):
        asked = {"messages": [*ASK, {"role": "assistant", **last}], "continue_final_message": True}
        assert rig.prompt(**asked).endswith(ending)
        job = rig.job(**asked)  # without a layout, all of the answer is text
        assert (job.layout and rig.parse(job, " a</think>b")) == parsed
    assert rig.prompt(add_generation_prompt=False).endswith("Paris?<|end|>")


def test_the_effort_and_the_variables_reach_the_template():
    rig = Rig("{{ reasoning_effort }} {{ mood }} " + HERMES)
    assert rig.prompt(reasoning_effort="xhigh", chat_template_kwargs={"mood": "glad"}).startswith("high glad ")
    assert rig.prompt(reasoning_effort="none").endswith("<think></think>")
    assert rig.prompt(chat_template_kwargs={"enable_thinking": False}).endswith("<think></think>")
    assert Rig(OPENS_THOUGHT).prompt(reasoning_effort="none").endswith("<think>\n</think>")


def test_special_tokens_and_stop_strings_can_be_kept_in_an_answer_that_is_parsed():
    rig, answer = Rig(HERMES), "<think>a<bos>b</think>c <bos>d. e"
    for fields, parsed in (
        ({}, ("ab", "c d. e")),
        ({"skip_special_tokens": False}, ("a<bos>b", "c <bos>d. e")),
        ({"skip_special_tokens": False, "include_stop_str_in_output": True}, ("a<bos>b", "c <bos>d. e<eos>")),
        ({"stop": ".", "include_stop_str_in_output": True}, ("ab", "c d.")),
    ):
        assert rig.parse(rig.job(**fields), answer) == (*parsed, [])


def test_a_result_follows_its_own_call_where_a_turn_has_one_call():
    rig, (call, first, second) = Rig(BY_FORMAT["llama3"]), exchange()
    for results, order in (
        ([second], ['"days": 2', '"time", "parameters"', "result of time"]),
        ([first, first | {"content": "and more"}, second], ["result of weather", "and more", '"time", "parameters"']),
    ):
        places = list(map(rig.prompt([*ASK, call, *results]).index, order))
        assert places == sorted(places)
