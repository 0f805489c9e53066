import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import torch

from tandem.workers.errors import InvalidRequest
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.grammar import compiler, guard, matchers, translation
from tests.workers.processors.rows import (
    END,
    SECOND_END,
    admits,
    allowed,
    byte_level,
    chain_of,
    check,
    ids_of,
    named,
    processed,
    random_answer,
    sentencepiece,
)

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"enum": [None, True, 1.5, "é"]}, "maxItems": 3},
        "age": {"type": "integer", "minimum": -3, "maximum": 120},
    },
    "required": ["name", "tags"],
    "additionalProperties": False,
}
TEXTS = ["red", "red fox", " red", 'é"\\\n😀', "<|end|></s>", ""]
CONSTRAINTS = {
    "schema": ({"json_schema": json.dumps(SCHEMA)}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    "regex": ({"regex": r"^the \d{2}/(fox|犬)[^a]$"}, lambda text: re.fullmatch(r"the [0-9]{2}/(fox|犬)[^a]", text)),
    "texts": ({"allowed_texts": TEXTS}, TEXTS.__contains__),
    "lark": ({"grammar": 'start: "(" start ")" | "x" | "y"'}, lambda text: re.fullmatch(r"\(*[xy]\)*", text)),
    "gbnf": ({"grammar": 'root ::= "red" (" " [0-9]){2}'}, lambda text: re.fullmatch(r"red \d \d", text)),
    "empty": ({"regex": ""}, lambda text: text == ""),
    "named": ({"processors": [named("json_schema", schema={"const": [1]})]}, lambda text: text == "[1]"),
}


def after(text):
    return Tokens((5,), tuple(ids_of(text)))


@pytest.mark.parametrize("model_info", [byte_level, sentencepiece])
@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_every_answer_that_ends_satisfies_its_constraint(model_info, kind):
    fields, satisfies = CONSTRAINTS[kind]
    for seed in range(12):
        text = random_answer(chain_of(model_info(), **fields), model_info(), seed, 120)
        assert text is not None and satisfies(text), text


def test_every_listed_text_can_be_written():
    assert all(admits(text, allowed_texts=TEXTS) for text in TEXTS)
    assert not admits("red f", allowed_texts=TEXTS)


def test_any_end_token_ends_a_finished_grammar_and_none_an_unfinished_one():
    [a], [b], [stop] = ids_of("a"), ids_of("b"), ids_of("!")
    chain = chain_of(regex="[a!]b?", stop_token_ids=[stop])
    assert allowed(chain) == {a, stop}  # as text
    assert not chain.is_satisfied(Tokens((5,), ())) and chain.is_satisfied(Tokens((5,), (stop,)))
    assert allowed(chain, [a]) == {b, END, SECOND_END, stop}
    assert allowed(chain, [a, b]) == {END, SECOND_END, stop}


def test_a_token_without_text_is_never_allowed_as_text():
    model_info = sentencepiece()
    assert all(
        model_info.token_bytes.text(i) for i in allowed(chain_of(model_info, regex="(?s:.+)"), model_info=model_info)
    )
    assert max(allowed(chain_of(regex="(?s:.+)"))) < len(byte_level().tokenizer)


def test_min_tokens_bans_the_end_only_while_the_grammar_allows_another_token():
    chain = chain_of(regex="ab?", min_tokens=9)
    assert allowed(chain, ids_of("a")) == set(ids_of("b"))
    assert allowed(chain, ids_of("a") + ids_of("b")) == {END, SECOND_END}


@pytest.mark.parametrize("model_info", [byte_level, sentencepiece])
def test_forced_text_is_offered_in_its_canonical_tokens(model_info):
    model_info = model_info()
    chain = chain_of(model_info, regex="the red fox!")
    forced = chain.forced(Tokens((5,), ()))
    assert b"".join(map(model_info.token_bytes.text, forced)) == b"the red fox!"
    assert forced[-3:] == ids_of("a red fox!", model_info)[-3:]
    assert [allowed(chain, forced[:at], model_info=model_info) for at in range(len(forced))] == [{i} for i in forced]


def test_forced_text_is_tokenized_another_way_where_its_canonical_token_is_banned():
    chain = chain_of(regex=" fox", bad_words=["fox"])
    assert {byte_level().token_bytes.text(i) for i in allowed(chain)} >= {b" "}
    assert not allowed(chain) & set(ids_of(" fox"))


def test_a_mask_follows_from_the_history_alone_whatever_was_asked_before():
    fields = CONSTRAINTS["schema"][0]
    used, answer = chain_of(**fields), ids_of('{"name": "Ada", "tags": [null, 1.5]}')
    for length in (3, 9, 2, len(answer), 0, 11, 12):
        used.forced(Tokens((5,), (*answer[:length], END, 7)))
        processed(used.fork(), answer[: length + 2])
        assert torch.equal(processed(used, answer[:length]), processed(chain_of(**fields), answer[:length]))


def test_an_illegal_proposal_ends_the_forks_row_and_nothing_else():
    chain = chain_of(regex="[ab]cd")
    fork = chain.fork()
    with pytest.raises(InvalidRequest, match=r"regex.*breaks it"):
        processed(fork, ids_of("x"))
    assert fork.forced(after("x")) == [] and fork.failures == 0
    assert chain.forced(after("a")) == ids_of("cd")


def test_a_grammar_is_compiled_once_for_all_choices_and_threads(monkeypatch):
    compiles, started = [], matchers.started
    monkeypatch.setattr(matchers, "started", lambda *arguments: compiles.append(1) or started(*arguments))
    with ThreadPoolExecutor(4) as pool:
        masks = list(pool.map(lambda _: allowed(chain_of(regex="once [a-z]+"), ids_of("once")), range(16)))
    assert len(compiles) == 1 and all(mask == masks[0] for mask in masks)


def test_other_threads_run_while_llguidance_compiles():
    vocabulary = chain_of(regex="a").entries[0].processor.request_info.vocabulary
    grammar = translation.from_json_schema(json.dumps({"enum": [{"a": i} for i in range(3000)]}), None)
    thread = threading.Thread(target=compiler.compiled, args=(vocabulary, grammar))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so this thread resumes only when the other releases the GIL
    try:
        thread.start()
        frame = sys._current_frames()[thread.ident]
        where = frame.f_code.co_name, frame.f_locals.get("matcher")
    finally:
        sys.setswitchinterval(interval)
    thread.join()
    assert where == ("started", None)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"regex": "(?<=a)b"}, "regex.*look-around"),
        ({"regex": r"[^\s\S]"}, "regex.*no text"),
        ({"grammar": "start: missing"}, "grammar.*missing"),
        ({"grammar": "root = 1"}, "grammar.*neither Lark"),
        ({"grammar": "start: <|start|>"}, "grammar.*special token"),
    ],
)
def test_a_bad_regex_or_grammar_is_refused_in_one_line(fields, words):
    with pytest.raises(InvalidRequest, match=words) as refusal:
        check(**fields)
    assert str(refusal.value).isprintable() and len(str(refusal.value)) < 600


def test_a_grammar_that_would_overflow_the_stack_is_refused():
    rules = "".join(f"a{i}: a{i + 1}\n" for i in range(15_000))
    with pytest.raises(InvalidRequest, match="chains of references"):
        check(grammar=f'start: a0\n{rules}a15000: "a"')


def test_a_schema_that_would_compile_for_minutes_is_refused():
    with pytest.raises(InvalidRequest, match=f"within {guard.CPU_SECONDS} s"):
        check(json_schema='{"type": "integer", "multipleOf": 99999989}')


def test_ten_thousand_allowed_texts_compile():
    texts = [f"item {i * 7919}" for i in range(10_000)]
    check(allowed_texts=texts)
    assert admits(texts[-1], allowed_texts=texts) and not admits("item 1", allowed_texts=texts)
