"""Thoughts, calls and stops in the real engine: the same with any draft, and after a move at any step."""

import json

import jsonschema
import pytest

from tandem.cluster.answer import JobProgress, join
from tandem.cluster.request_builder import parse_request
from tandem.testing.tiny_model import write_tiny_model
from tandem.workers.protocol import Failed, FinishReason, Piece
from tests.workers.engine.test_stops import WAYS, recite, reciting
from tests.workers.frontend.chat.rig import ASK, TOOLS, WEATHER, Rig, parts
from tests.workers.frontend.chat.templates import HERMES, OPENS_THOUGHT
from tests.workers.harness import SMOL, load_model_info, make_engine

SEEDED = {"messages": ASK, "temperature": 1, "seed": 3, "thinking_budget": 7, "max_tokens": 300, "draft_tokens": 3}


@pytest.fixture(scope="module")
def thinkers(tmp_path_factory):
    """A random model whose template opens a thought: alone, with a draft, and as its own draft."""
    tokenizer = Rig(OPENS_THOUGHT).tokenizer
    model, draft = (
        str(write_tiny_model(tmp_path_factory.mktemp("thinker"), tokenizer=tokenizer, noise=noise))
        for noise in (0, 0.1)
    )
    return [make_engine(model), make_engine(model, draft), make_engine(model, model, exact_draft=True)]


def answer(engines, fields, move_every=None):
    """As a gateway gets it. The job moves on to the next engine after every `move_every` pieces."""
    preprocessor, found = engines[0].preprocessor, []
    job = preprocessor.prepare(parse_request(fields))
    progress = JobProgress(job, preprocessor.parsers(job))
    while not progress.finished:
        engine, *others = engines
        engines, until = [*others, engine], len(found) + (move_every or 10**9)
        engine.add(progress.remainder())
        while not progress.finished and len(found) < until:
            for output in engine.step():
                assert not isinstance(output, Failed), output.error
                found.append(progress.record([output]))
        engine.abort(job.id)
    return join(found)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS, "tool_choice": "weather", "stop": ["a", '"']},
        {"json_schema": WEATHER | {"additionalProperties": False}, "stop": ["a", '"']},
        {"stop": ["e", "o"], "min_tokens": 8},
    ],
    ids=["call", "schema", "stop"],
)
def test_a_seeded_answer_with_a_thought_is_the_same_with_any_draft_and_after_any_move(thinkers, fields):
    first, *others = [answer([engine], SEEDED | fields) for engine in thinkers] + [
        answer(thinkers, SEEDED | fields, move_every) for move_every in (1, 4)
    ]
    [choice] = first.choices
    assert choice.reasoning_content and first.usage.reasoning_tokens == 7
    if "tools" in fields:
        assert choice.finish_reason == "tool_calls"
        jsonschema.validate(json.loads(choice.tool_calls[0].arguments), WEATHER)
    elif "json_schema" in fields:
        jsonschema.validate(json.loads(choice.text), WEATHER)
    else:
        assert choice.matched_stop and not {"e", "o"} & set(choice.text)
    for other in others:
        assert (other.choices[0].message, other.choices[0].token_ids) == (choice.message, choice.token_ids)
        assert other.usage.reasoning_tokens == 7
    assert others[1].usage.accepted_tokens > 0


@pytest.mark.parametrize("way", ["off", "self"])
@pytest.mark.parametrize("markers", ["special", "text"])
def test_a_stop_string_and_a_constraint_begin_after_the_thought(way, markers):
    rig = Rig(HERMES, markers)
    tokens = rig.ids("<think>red fox\n</think>\n\nthe red fox")
    say = recite(way, rig.model_info, tokens, messages=ASK)
    result = say(stop=["fox", "\n"])
    assert (result.tokens, result.matched_stop) == (tokens, "fox")
    assert rig.parse(rig.job(stop=["fox", "\n"]), tokens) == ("red fox", "the red ", [])
    assert say(regex="the red fox", stop=["red"]).tokens == [*tokens, rig.end]
    cut = say(regex="[0-9]", thinking_budget=2).tokens[:-1]
    whole = rig.answer(rig.job(regex="[0-9]", thinking_budget=2), cut)
    assert whole.usage.reasoning_tokens == 2 and whole.choices[0].text.isdigit()


def test_an_engine_that_gives_only_text_still_has_its_thought_and_calls_parsed():
    rig = Rig(HERMES)
    job = rig.job(tools=TOOLS)
    progress = JobProgress(job, rig.preprocessor.parsers(job))
    texts = ["<think>", "Hm.", "</think>", "<tool_call>", '\n{"name": "time", "arguments": {}}\n', "</tool_call>"]
    assert parts(join(progress.record([Piece(job.id, text)]) for text in texts).choices[0]) == (
        "Hm.",
        "",
        [("time", {})],
    )


@pytest.mark.parametrize("way", WAYS)
def test_a_stop_string_that_names_a_special_token_matches_that_token(way):
    say, tokens = reciting(way, " a\n<|im_start|>user b")
    for stop, text, count in (("<|im_start|>", " a\n", 3), ("\n<|im_start|>user", " a", 4)):
        result = say(stop=[stop])
        assert (result.text, result.matched_stop, result.tokens) == (text, stop, tokens[:count])
    assert say(stop=["im", "|", "<|im_start|>assistant"]).text == " a\nuser b"


@pytest.mark.parametrize("way", ["off", "self"])
def test_an_ordinary_stop_token_is_text_until_the_constraint_is_satisfied(way):
    say, tokens = reciting(way, "1.5.7")
    [dot] = load_model_info(SMOL).tokenizer.encode(".")
    result = say(regex=r"1\.5(\.7)?", stop_token_ids=[dot])
    assert (result.text, result.tokens, result.reason) == ("1.5", tokens[:4], FinishReason.STOP)
