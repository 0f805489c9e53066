import json

import pytest
from llguidance import LLParserLimits

from tandem.workers.errors import InvalidRequest
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.grammar import guided, matchers
from tandem.workers.processors.grammar.jump_forward import LOOKAHEAD_BYTES
from tests.workers.processors.rows import END, admits, allowed, byte_level, chain_of, ids_of, processed, sentencepiece

ENDLESS = 'start: ("a"|"b") x\nx: "' + "c" * 20 + '" x'
DOUBLING = "".join(f"x{i}: x{i + 1} x{i + 1}\n" for i in range(17))
ARRAY = {"prefixItems": [{"enum": [1, 2]}, {"const": "c" * 9000}], "type": "array", "minItems": 2}
LONG_RUNS = {
    "endless": ({"grammar": ENDLESS}, "a"),
    "own options": ({"grammar": ENDLESS + '\n%llguidance {"no_forcing": false}'}, "a"),
    "doubling": ({"grammar": f'start: ("a"|"b") x0\n{DOUBLING}x17: "c"'}, "a"),
    "gbnf": ({"grammar": 'root ::= [ab] x\nx ::= "cc" x'}, "a"),
    "regex": ({"regex": "[ab]c{60000}"}, "a"),
    "schema": ({"json_schema": json.dumps(ARRAY)}, '[1, "'),
    "texts": ({"allowed_texts": ["a" + "c" * 9000, "b"]}, "a"),
}


def text_of(ids, model_info=None):
    return b"".join(map((model_info or byte_level()).token_bytes.text, ids))


@pytest.mark.parametrize("kind", LONG_RUNS)
def test_a_long_forced_run_is_found_one_lookahead_at_a_time(kind):
    fields, start = LONG_RUNS[kind]
    chain, output = chain_of(**fields), ids_of(start)
    for _ in range(4):
        forced = chain.forced(Tokens((5,), tuple(output)))
        assert LOOKAHEAD_BYTES // 2 < len(text_of(forced)) <= LOOKAHEAD_BYTES and set(text_of(forced)) == set(b"c")
        assert allowed(chain, output) == {forced[0]}
        assert chain.entries[0].processor._tracker._cursor.matcher.compute_ff_tokens() == []  # its own search is off
        output += forced


def test_a_run_of_sixty_thousand_characters_can_be_written_to_its_end():
    chain, output = chain_of(regex="[ab]c{60000}"), ids_of("a") + ids_of("c") * 59_999
    assert allowed(chain, output) == set(ids_of("c"))
    assert END in allowed(chain, output + ids_of("c"))


@pytest.mark.parametrize("model_info", [byte_level, sentencepiece])
def test_a_text_longer_than_the_lookahead_keeps_its_canonical_tokens(model_info):
    model_info, text = model_info(), "the red fox é犬😀 and the dog, " * 8
    chain, output = chain_of(model_info, allowed_texts=[text + "!"]), []
    while END not in (choices := allowed(chain, output, model_info=model_info)):
        assert choices == allowed(chain_of(model_info, allowed_texts=[text + "!"]), output, model_info=model_info)
        [token_id] = choices
        output.append(token_id)
    assert output == chain.entries[0].processor.request_info.vocabulary.tokenize(text + "!")


def test_forced_text_omits_a_last_token_that_could_merge_with_what_follows():
    chain = chain_of(regex="the fo[a-z]")
    assert chain.forced(Tokens((5,), ())) == ids_of("the")
    assert set(ids_of(" fox")) < allowed(chain, ids_of("the"))


def test_a_grammar_that_counts_tokens_is_not_limited_to_as_many_bytes():
    assert admits(" fox fox!", grammar='start: words "!"\nwords[max_tokens=3]: /[a-z ]+/')


def test_a_limit_of_the_matcher_is_reported_as_that_limit(monkeypatch):
    for name in ("LIMITS", "STEP_LOOP_LIMITS"):
        monkeypatch.setattr(matchers, name, LLParserLimits(max_lexer_states=50, verbose_errors=False))
    with pytest.raises(InvalidRequest, match="too many states"):
        processed(chain_of(regex="[ab]c{1900}"), ids_of("a") + ids_of("c") * 900)


def test_asking_for_forced_tokens_never_raises(monkeypatch):
    def panic(self, tokens):
        raise BaseException("a panic")

    monkeypatch.setattr(guided.Guided, "forced", panic)
    assert chain_of(regex="abc").forced(Tokens((5,), ())) == []
