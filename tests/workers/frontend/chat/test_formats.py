"""Each chat format: recognised from its template, admitted by its grammar, and parsed back."""

import json
import random
from functools import cache

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem import CallSyntax, ChatFormat, InvalidRequest, StartupError, ToolCall
from tandem.workers.frontend.chat.call_writer import write_calls
from tandem.workers.frontend.chat.formats import BUILT_IN
from tests.workers.frontend.chat.rig import ASK, CALLS, TOOLS, Rig, exchange
from tests.workers.frontend.chat.templates import BY_FORMAT, HERMES, PLAIN, template

ACME = ChatFormat("acme", (CallSyntax("<run>", " ", "</run><run>", "</run>", "<run>"),), ("<plan>", "</plan>"))
NOT_JSON = ["qwen3_coder", "glm", "deepseek_v32", "gemma4"]


@cache
def rig_of(name, markers="special"):
    return Rig(BY_FORMAT[name], markers, extra=("<|python_tag|>", "<|constrain|>"))


def written(rig, calls, variant=0):
    texts = [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]  # as templates write them
    made = [ToolCall(id="abcdefgh1", name=name, arguments=text) for name, text in texts]
    return write_calls(rig.chat.format.calls[variant], made)


def test_every_format_has_a_template_here():
    assert {each.name for each in BUILT_IN} - BY_FORMAT.keys() == {"smollm3"}


@pytest.mark.parametrize("name", BY_FORMAT)
def test_a_turn_that_the_template_writes_is_admitted_and_parses_back_however_it_is_cut(name):
    rig = rig_of(name)
    assert (rig.chat.format.name, rig.chat.thinks) == (name, True)
    calls, text = (CALLS, "One moment.") if rig.chat.format.calls[0].trigger else (CALLS[:1], "")
    turn = exchange(calls, content=text, reasoning_content="Hm.")[0]
    whole = rig.prompt([*ASK, turn], tools=TOOLS, add_generation_prompt=False)
    job, tokens = rig.job(tools=TOOLS), rig.ids(whole.removeprefix(rig.prompt(tools=TOOLS)).removesuffix("<|end|>"))
    assert rig.admits(job, tokens)
    for cuts in ((), range(len(tokens)), range(0, len(tokens), 3)):
        assert rig.parse(job, tokens, cuts) == ("Hm.", text, calls)
    assert not rig.admits(job, written(rig, [("weather", {"city": "a", "days": 10})]))
    assert not rig.admits(job, written(rig, [("weather", {"days": 1})]))


@pytest.mark.parametrize("markers", ["special", "added"])
def test_text_that_spells_a_marker_is_text(markers):
    rig = rig_of("hermes", markers)
    text, job = "<think>a</think>" + written(rig, CALLS[1:]), rig.job(tools=TOOLS)
    assert rig.admits(job, rig.spelled(text)) and rig.parse(job, rig.spelled(text)) == ("", text, [])
    assert rig.admits(job, text) and rig.parse(job, text) == ("a", "", CALLS[1:])
    assert not rig.admits(job, "a <tool_call> b")


def test_tool_choice_decides_what_the_grammar_admits():
    rig = rig_of("tandem", "text")
    one, two = written(rig, CALLS[1:]), written(rig, CALLS[::-1])
    for fields, admitted in (
        ({}, {"", "a <tool_cal", one, two, f"Well. {one}", '{"a": "b"}'}),
        ({"tool_choice": "required"}, {one, two}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {one}),
        ({"tool_choice": "time"}, {one}),
        ({"allowed_tools": ["time"], "json_schema": {"type": "object"}}, {one, '{"a": "b"}', '{"a": "<tool_call>"}'}),
    ):
        job = rig.job(tools=TOOLS, **fields)
        texts = {"", "a <tool_cal", one, two, f"Well. {one}", one[:-1], one + "a", '{"a": "b"}', '{"a": "<tool_call>"}'}
        assert {text for text in texts if rig.admits(job, text)} == admitted, fields
    assert rig.parse(job, '{"a": "<tool_call>"}') == ("", '{"a": "<tool_call>"}', [])


def test_granite_may_spell_its_tag_without_bars():
    rig = rig_of("granite")
    job, text = rig.job(tools=TOOLS), written(rig, CALLS, 1)
    assert text.startswith("<tool_call>[") and rig.admits(job, text) and rig.parse(job, text) == ("", "", CALLS)


def test_llama_may_answer_in_json_that_names_no_tool_and_may_use_its_tag():
    rig = rig_of("llama3")
    job = rig.job(tools=TOOLS)
    for text, parsed in (('{"name": "Ada"}', ('{"name": "Ada"}', [])), (written(rig, CALLS[1:], 1), ("", CALLS[1:]))):
        assert rig.admits(job, text) and rig.parse(job, text, range(40))[1:] == parsed


def test_harmony_has_headers_before_its_text_and_may_announce_a_call():
    rig = rig_of("gpt_oss")
    thought, final = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant", "<|channel|>final<|message|>"
    announced = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" + written(rig, CALLS[1:], 1)
    for fields, text, parsed in (
        ({}, thought + final + "Yes.", ("Hm.", "Yes.", [])),
        ({"regex": "a+"}, thought + final + "aa", ("Hm.", "aa", [])),
        ({"regex": "a+"}, final + "aa", ("", "aa", [])),
        ({"tools": TOOLS}, thought + final + "Yes.", ("Hm.", "Yes.", [])),
        ({"tools": TOOLS}, thought + announced, ("Hm.", "Wait.", CALLS[1:])),
    ):
        job = rig.job(**fields)
        assert rig.admits(job, text) and rig.parse(job, text, range(90)) == parsed
    assert not rig.admits(rig.job(regex="a+"), thought + "aa")


RICH = {
    "type": "object",
    "properties": {
        "either": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "integer", "minimum": 10, "maximum": 99}]},
        "maybe": {"type": ["string", "null"], "maxLength": 4},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "unit": {"$ref": "#/$defs/unit"},
        "tree": {"$ref": "#/$defs/tree"},
        "day": {"type": "string", "format": "date"},
    },
    "required": ["either", "maybe", "code", "unit", "tree"],
    "additionalProperties": {"type": "boolean"},
    "$defs": {
        "unit": {"enum": ["C", "F", 3]},
        "tree": {
            "type": "object",
            "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}},
            "additionalProperties": False,
        },
    },
}


@pytest.mark.parametrize(("name", "markers"), [*((name, "added") for name in NOT_JSON), ("glm", "text")])
def test_whatever_the_grammar_admits_parses_to_arguments_that_fit_a_strict_schema(name, markers):
    rig = rig_of(name, markers)
    tools = [{"name": "f", "parameters": RICH, "strict": True}]
    job = rig.job(tools=tools, tool_choice="f", reasoning_effort="none")
    answers = list(filter(None, (rig.sample(job, random.Random(seed), 400) for seed in range(4))))
    assert answers
    for tokens in answers:
        [(_, arguments)] = rig.parse(job, tokens, range(len(tokens)))[2]
        jsonschema.validate(arguments, RICH, format_checker=jsonschema.FormatChecker())


TRICKY = st.lists(st.sampled_from([*'{}[]",:\\ \n<é7', "null", "</", "<tool_", "<|"]), max_size=5).map("".join)
VALUES = st.recursive(
    TRICKY | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "b"]), inner),
    max_leaves=4,
)


@cache
def open_job(name):
    schema = {"properties": {"text": {"type": "string"}, "more": {"type": "array"}}}
    return rig_of(name, "text").job(tools=[{"name": "f", "parameters": schema}])


@settings(max_examples=60)
@given(
    name=st.sampled_from(["hermes", "mistral_v3", *NOT_JSON]),
    text=TRICKY,
    arguments=st.lists(st.fixed_dictionaries({"text": TRICKY, "more": st.lists(VALUES, max_size=2)}), max_size=2),
    cuts=st.lists(st.integers(0, 999), max_size=40),
)
def test_any_text_and_arguments_parse_back_however_they_are_cut(name, text, arguments, cuts):
    rig, calls = rig_of(name, "text"), [("f", each) for each in arguments]
    answer = text + (written(rig, calls) if calls else "")
    assert rig.parse(open_job(name), answer, cuts) == ("", text.rstrip() if calls else text, calls)


def test_a_format_takes_the_white_space_of_its_template():
    rig = Rig(template('<tool_call>{"name":"{{ f.name }}","arguments":{{ f.arguments | tojson }}}</tool_call>'))
    assert rig.chat.format.name == "hermes"
    assert rig.admits(rig.job(tools=TOOLS), '<tool_call>{"name":"time","arguments":{}}</tool_call>')


def test_a_checkpoints_response_template_gives_the_format():
    fields = {
        "thinking": {"open": "<plan>", "close_pattern": r"</plan>\s*"},
        "tool_calls": {
            "open_pattern": r"<run=(?P<name>[^>\n]+)>\s*",
            "close": "</run>",
            "content": "json",
            "repeats": True,
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    }
    source = template("<run={{ f.name }}>\n{{ f.arguments | tojson }}</run>", thought=("<plan>", "</plan>"))
    rig = Rig(source, response_template={"start_anchor": "assistant\n", "fields": fields})
    job, answer = rig.job(tools=TOOLS), "<plan>Hm.</plan>Yes.<run=time>\n{}</run>"
    assert rig.admits(job, answer) and rig.parse(job, answer) == ("Hm.", "Yes.", CALLS[1:])
    assert rig.tokenizer.parse_response(answer, prefix="")["thinking"] == "Hm."


def test_the_format_and_the_template_can_be_named(tmp_path):
    rig = Rig(PLAIN, chat_format=f"{__name__}:ACME")
    assert rig.parse(rig.job(tools=TOOLS), "<plan>Hm.</plan><run>time {}</run>") == ("Hm.", "", CALLS[1:])
    assert "<run>function_name {" in rig.prompt(tools=TOOLS)
    (tmp_path / "t.jinja").write_text(HERMES, encoding="utf-8-sig")
    assert Rig(PLAIN, chat_template=str(tmp_path / "t.jinja")).chat.describe() == "hermes, with reasoning"
    (tmp_path / "bad.jinja").write_text("{% for %}")
    for settings_, said in (
        ({"chat_format": "hermess"}, "one of .*hermes"),
        ({"chat_format": f"{__name__}:RICH"}, "must be a tandem.ChatFormat"),
        ({"chat_template": str(tmp_path / "none")}, "cannot be read"),
        ({"chat_template": str(tmp_path / "bad.jinja")}, "cannot show"),
    ):
        with pytest.raises(StartupError, match=said):
            Rig(PLAIN, **settings_)


def test_an_installed_plugins_format_is_recognised_and_can_be_named(tmp_path, monkeypatch):
    source = template("<run>{{ f.name }} {{ f.arguments | tojson }}</run>", thought=ACME.thought)
    assert Rig(source).chat.format.name == "tandem"
    (about := tmp_path / "acme-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (about / "entry_points.txt").write_text(f"[tandem.chat_formats]\nacme = {__name__}:ACME\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert Rig(source).chat.describe() == "acme, with reasoning"
    assert Rig(PLAIN, chat_format="acme").chat.format == ACME


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4"])
@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "^(?!a)"}, "pattern"),
        ({"$ref": "#/nowhere"}, "$ref"),
    ],
)
def test_only_a_strict_tool_is_refused_for_its_schema(name, schema, named):
    rig, parameters = rig_of(name), {"properties": {"a": schema, "n": {"type": "integer"}}, "required": ["n"]}
    job = rig.job(tools=[*TOOLS, {"name": "f", "parameters": parameters}])
    assert job.unenforced == (f"f: {named}",)
    assert rig.admits(job, written(rig, [("f", {"n": 1})])) and not rig.admits(job, written(rig, [("f", {"n": 1.5})]))
    with pytest.raises(InvalidRequest, match="'f'") as refusal:
        rig.job(tools=[*TOOLS, {"name": "f", "parameters": parameters, "strict": True}])
    assert refusal.value.field == "tools.2.parameters_json"


KEYWORDS = st.sampled_from(
    ["type", "properties", "required", "$ref", "oneOf", "allOf", "enum", "items", "pattern", "a"]
)
JUNK = st.recursive(
    st.sampled_from([None, True, 1.5, "a", "object", "string", "#", "#/properties/a", '"\n}']),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=30)
@given(
    name=st.sampled_from(["hermes", "glm", "gemma4"]),
    schema=st.dictionaries(KEYWORDS, JUNK, max_size=3),
    inner=st.booleans(),
)
def test_no_schema_gets_a_loose_tool_refused(name, schema, inner):
    parameters = {"properties": {"a": schema}, "required": ["a"]} if inner else schema
    assert rig_of(name).job(tools=[{"name": "f", "parameters": parameters}]).request.grammar
