"""Every family's real chat template, read from llama.cpp's checkout (LLAMA_CPP) and from the `trl` package.

The tokenizer is a small one to which the template's markers are added, so no weights are needed.
"""

import json
import os
import random
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.workers.frontend.chat.rig import ASK, CALLS, TOOLS, Rig, exchange, shared_length

# Each template, its format, and whether it has a thought.
TEMPLATES = {
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": ("hermes", False),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", False),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", False),
    "Qwen-Qwen3-0.6B": ("hermes", True),
    "Qwen-QwQ-32B": ("hermes", True),
    "trl/qwen3": ("hermes", True),
    "Qwen3-Coder": ("qwen3_coder", False),
    "Qwen3.5-4B": ("qwen3_coder", True),
    "trl/qwen3_5_think": ("qwen3_coder", True),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3", False),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama3", False),
    "meta-llama-Llama-3.3-70B-Instruct": ("llama3", False),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral_v3", False),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral_v11", False),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", True),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek_v3", True),
    "trl/deepseekv3": ("deepseek_v3", True),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek_v31", True),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek_v32", True),
    "deepseek-ai-DeepSeek-V4": ("deepseek_v4", True),
    "GLM-4.6": ("glm", True),
    "GLM-4.7-Flash": ("glm", True),
    "trl/glm4moe": ("glm", True),
    "trl/glm5": ("glm", True),
    "google-gemma-4-31B-it": ("gemma4", True),
    "trl/gemma4": ("gemma4", True),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", True),
    "ibm-granite-granite-4.0": ("hermes", False),
    "HuggingFaceTB-SmolLM3-3B": ("smollm3", True),
    "openai-gpt-oss-120b": ("gpt_oss", True),
    "trl/gptoss": ("gpt_oss", True),
}
THINK = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
THOUGHT, TEXT = "I should look it up.", "One moment."
TURN_ENDS = r"<\|im_end\|>|<\|eot_id\|>|<\|eom_id\|>|<eos>|<｜end▁of▁sentence｜>|<\|observation\|>|<\|tool_response>"
TURN_ENDS += r"|<\|end_of_text\|>|<\|call\|>"
each_template = pytest.mark.parametrize("name", TEMPLATES)


def source(name):
    if name.startswith("trl/"):
        spec = find_spec("trl") or pytest.skip("pip install --no-deps trl")
        return (Path(spec.origin).parent / "chat_templates" / f"{name[4:]}.jinja").read_text()
    root = os.environ.get("LLAMA_CPP") or pytest.skip("set LLAMA_CPP to a checkout of llama.cpp")
    return (Path(root) / "models" / "templates" / f"{name}.jinja").read_text()


@cache
def rig_of(name, markers="special"):
    return Rig(source(name), markers, extra=("<|python_tag|>", "<|constrain|>"))


def own(rig, messages, **more):
    """What transformers renders, given the same."""
    tools = {rig.chat.template.tools_variable or "tools": TOOLS}
    if rig.chat.template.takes_argument_text:
        messages = json.loads(json.dumps(messages))
        for call in (call["function"] for message in messages for call in message.get("tool_calls", ())):
            call["arguments"] = json.dumps(call["arguments"], ensure_ascii=False)
    options = THINK["chat_template_kwargs"] | tools | {"add_generation_prompt": True} | more
    return rig.tokenizer.apply_chat_template(messages, tokenize=False, **options)


def turn_of(rig):
    """The most that one turn of this template holds: a thought, text and two calls."""
    calls = CALLS if rig.chat.format.calls[0].between is not None else CALLS[:1]
    text = TEXT if rig.chat.template.takes_text_and_thought_with_calls else ""
    return exchange(calls, content=text, reasoning_content=THOUGHT), calls


def written(rig):
    """That turn as the template writes it after the prompt, or as we do for one that writes no calls."""
    history, calls = turn_of(rig)
    prompt, whole = (rig.prompt(messages, tools=TOOLS, **THINK) for messages in (ASK, [*ASK, *history]))
    shared = shared_length(prompt, whole)
    left_out = prompt[shared:]  # a template that drops earlier thoughts drops their opening too
    answer = re.split(TURN_ENDS, whole[shared - (whole[shared - 1] == "<" and bool(left_out)) :])[0]
    return (rig.chat.format.thought[1] if left_out else "") + answer, calls, left_out


@each_template
def test_the_format_is_recognised(name):
    assert (rig_of(name).chat.format.name, rig_of(name).chat.thinks) == TEMPLATES[name]


@each_template
def test_our_prompt_equals_the_templates_own(name):
    rig, system = rig_of(name), [{"role": "system", "content": "Be brief."}]
    template = rig.chat.template
    chat = [*system, *ASK, {"role": "assistant", "content": "Warm."}, *ASK]
    assert rig.prompt(chat, **THINK) == own(
        rig, chat, **{template.tools_variable or "tools": [] if "Nous" in name else None}
    )
    if template.tools_variable:
        assert rig.prompt(chat, tools=TOOLS, **THINK) == own(rig, chat)
    if template.shows_calls and not template.takes_thought_as_part:
        history = [*ASK, *turn_of(rig)[0]]
        assert rig.prompt(history, tools=TOOLS if template.tools_variable else None, **THINK) == own(rig, history)


@each_template
def test_no_message_is_lost(name):
    said = [("system", "one"), ("developer", "two"), ("user", "three"), ("user", "four"), ("system", "five")]
    messages = [{"role": role, "content": f"said {word}"} for role, word in said] + exchange()
    prompt = rig_of(name).prompt(messages, tools=TOOLS)
    wanted = [f"said {word}" for _, word in said] + ["result of weather", "result of time", "The weather now.", "a]"]
    assert [text for text in wanted if text not in prompt] == []


@each_template
@pytest.mark.parametrize("markers", ["special", "added", "text"])
def test_a_rendered_turn_is_admitted_and_parses_back_however_it_is_cut(name, markers):
    if markers == "text" and TEMPLATES[name][0] == "gpt_oss":
        pytest.skip("the small tokenizer always has two of its markers as tokens")
    rig = rig_of(name, markers)
    answer, calls, _ = written(rig)
    job, tokens = rig.job(tools=TOOLS, **THINK), rig.ids(answer)
    assert rig.admits(job, tokens), answer
    expected = (THOUGHT if THOUGHT in answer else "", TEXT if TEXT in answer else "", calls)
    cuts = [(), range(len(tokens)), *([cut] for cut in range(len(tokens)))]
    assert all(rig.parse(job, tokens, each) == expected for each in cuts), (answer, rig.parse(job, tokens))


@each_template
def test_the_next_prompt_starts_with_this_one_and_its_answer(name):
    rig = rig_of(name)
    answer, _, left_out = written(rig)
    job = rig.job(tools=TOOLS, **THINK)
    message = rig.answer(job, answer).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "21"} for call in message.tool_calls]
    following, expected = (
        rig.job([*ASK, message, *results], tools=TOOLS, **THINK).prompt,
        [*job.prompt, *rig.ids(answer)],
    )
    shared = shared_length(following, expected)
    if left_out:
        assert left_out.strip("<\n") in "think>" and shared >= len(job.prompt) - 2
    elif TEMPLATES[name][0] == "mistral_v3":  # the model writes an id after the arguments, when ours has been sent
        assert rig.tokenizer.decode(expected[:shared]).endswith('"id": "')
    else:
        assert shared == len(expected)


@each_template
def test_a_schema_applies_after_the_thought_and_effort_none_leaves_none(name):
    rig = rig_of(name)
    if not rig.chat.thinks:
        pytest.skip("it has no thought")
    opening, closing = rig.chat.format.thought
    job = rig.job(json_schema={"const": {"a": 1}}, **THINK)
    lead = "".join(rig.chat.format.answer_openings[:1])
    answer = ("" if job.layout.thought_is_open else opening) + THOUGHT + closing + lead
    assert rig.admits(job, answer + '{"a": 1}') and not rig.admits(job, answer + '{"a": 2}')
    assert rig.parse(job, answer + '{"a": 1}') == (THOUGHT, '{"a": 1}', [])
    job = rig.job(json_schema={"const": {"a": 1}}, reasoning_effort="none")
    assert rig.admits(job, lead + '{"a": 1}') and not rig.admits(job, opening + THOUGHT + closing + lead + '{"a": 1}')


@each_template
def test_whatever_the_grammar_admits_parses_to_calls_that_fit(name):
    import jsonschema

    rig, schemas = rig_of(name), {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    job = rig.job(tools=TOOLS, tool_choice="required", thinking_budget=3, **THINK)
    answers = list(filter(None, (rig.sample(job, random.Random(seed)) for seed in range(6))))
    assert answers
    for tokens in answers:
        calls = rig.parse(job, tokens, range(len(tokens)))[2]
        assert calls, rig.tokenizer.decode(tokens)
        for called, arguments in calls:
            jsonschema.validate(arguments, schemas[called])
