"""GBNF against llama.cpp's sample grammars and the cases of its grammar tests, read from the checkout at LLAMA_CPP."""

import json
import os
import random
import re
from functools import cache
from pathlib import Path

import pytest
import torch
from llguidance import LLTokenizer

from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.config import DEFAULT_DRAFT
from tandem.workers.processors.base import Tokens
from tandem.workers.processors.grammar.guard_process import _Tokens
from tandem.workers.processors.grammar.syntax import lexemes
from tandem.workers.processors.grammar.syntax.gbnf_parser import TokenTable, parse
from tests.workers.processors.grammar.languages import accepts, matcher_of
from tests.workers.processors.rows import chain_of, check

if not os.environ.get("LLAMA_CPP"):
    pytest.skip("set LLAMA_CPP to a checkout of llama.cpp", allow_module_level=True)
CHECKOUT = Path(os.environ["LLAMA_CPP"])
SAMPLES = sorted((CHECKOUT / "grammars").glob("*.gbnf"))
FIRST_BYTE = 2000  # in the tests' vocabulary, the single bytes follow the tokens that they name by id
TABLE = TokenTable(FIRST_BYTE + 256)
CPP = re.compile(
    r'R"(?P<mark>[^(\s]*)\((?P<raw>.*?)\)(?P=mark)"|"(?P<text>(?:\\.|[^"\\])*)"|//[^\n]*|\w+|\S', re.DOTALL
)
# A token that both a token rule and text could match goes to the token rule, so these admit fewer token sequences.
NARROWER = {"token rule alternative after a char rule", "tokens named by a negated set are opaque to char rules"}
# Here llama.cpp refuses a token that leaves a character incomplete. A token rule of ours takes any token.
WIDER = {"byte-split characters under token rules"}


def calls(file, function):
    """The arguments of each call that opens with a literal. A string is a list of bytes and (id, piece) parts."""
    source = (CHECKOUT / "tests" / file).read_text()
    for call in re.finditer(rf'\b{function}\(\s*(?=R?")', source):
        yield arguments(CPP.finditer(source, call.end()))


def arguments(tokens):
    values = [[]]
    for token in tokens:
        if token["raw"] is not None:
            values[-1].append(token["raw"].encode())
        elif token["text"] is not None:
            values[-1].append(token["text"].encode().decode("unicode_escape").encode("latin-1"))
        elif token[0] == "token":
            next(tokens)
            [token_id], *piece = arguments(tokens)
            values[-1].append((token_id, b"".join(piece[0]) if piece else None))
        elif token[0].isdigit():
            values[-1].append(int(token[0]))
        elif token[0] in "({":
            values[-1] += arguments(tokens)
        elif token[0] == ",":
            values.append([])
        elif token[0] in ")}":
            break
    return [value for value in values if value]


def admitted(grammar, parts):
    named = {
        i
        for low, high in re.findall(r"(?<=[\[,])(\d+)(?:-(\d+))?", grammar)
        for i in range(int(low), int(high or low) + 1)
    }
    pieces = {part[0]: part[1] for part in parts if isinstance(part, tuple) and part[1]}
    tokens = [pieces.get(i) or (b"\xff" if i in named else b"") + b"<%d>" % i for i in range(FIRST_BYTE)]
    tokens += [*(bytes([byte]) for byte in range(256)), b"\xffend"]
    ids = [i for part in parts for i in (part[:1] if isinstance(part, tuple) else [FIRST_BYTE + b for b in part])]
    return accepts(matcher_of(grammar, LLTokenizer(_Tokens(tokens, TABLE.size), slices=[]), TABLE), ids)


CASES = [[*case, [], []][:4] for case in calls("test-grammar-integration.cpp", "test_grammar")]


def test_the_cases_were_found():
    assert len(CASES) > 20 and sum(len(case[2]) + len(case[3]) for case in CASES) > 200 and len(SAMPLES) > 5


@pytest.mark.parametrize(("name", "grammar", "passing", "failing"), CASES, ids=[case[0][0].decode() for case in CASES])
def test_a_case_of_the_integration_test_agrees(name, grammar, passing, failing):
    grammar = b"".join(grammar).decode()
    missed = [parts for parts in passing if not admitted(grammar, parts)]
    assert bool(missed) == (name[0].decode() in NARROWER), missed
    extra = [parts for parts in failing if admitted(grammar, parts)]
    assert len(extra) == (name[0].decode() in WIDER), extra


def test_what_the_parser_test_reads_is_read():
    grammars = [b"".join(call[0]).decode() for call in calls("test-grammar-parser.cpp", "verify_parsing")]
    assert len(grammars) > 10 and all(parse(grammar, TABLE) for grammar in grammars)


def test_what_the_parser_test_refuses_is_refused_unless_only_its_counts_are_too_high():
    grammars = [b"".join(call[0]).decode() for call in calls("test-grammar-parser.cpp", "verify_failure")]
    grammars = [grammar for grammar in grammars if not re.search(r"\{(5000|0,99)", grammar)]
    assert grammars
    for grammar in grammars:
        with pytest.raises(ValueError, match="GBNF line"):
            parse(grammar, TABLE)


def test_the_grammars_that_llama_cpp_makes_of_schemas_compile():
    source = (CHECKOUT / "tests" / "test-json-schema-to-grammar.cpp").read_text()
    grammars = [found["raw"] for found in CPP.finditer(source) if re.search(r"^\s*root ::=", found["raw"] or "", re.M)]
    assert len(grammars) > 50 and all(any(matcher_of(grammar).compute_bitmask()) for grammar in grammars)


def random_walk(matcher, other, rng):
    """Two matchers must allow the same bytes at each step."""
    for _ in range(150):
        mask = matcher.compute_logit_bias()
        assert mask == other.compute_logit_bias()
        if not (allowed := [byte for byte in range(255) if mask[byte]]):
            return
        marks = [byte for byte in allowed if byte < 128 and not chr(byte).isalnum()]
        byte = rng.choice(marks if marks and rng.random() < 0.5 else allowed)
        assert matcher.consume_token(byte) and other.consume_token(byte)


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.name)
def test_a_sample_has_the_same_masks_with_its_lexemes_as_without(path, monkeypatch):
    grammar = path.read_text(encoding="utf-8")
    with_lexemes = matcher_of(grammar)
    monkeypatch.setattr(lexemes, "ANALYSIS_STEPS", 0)
    monkeypatch.setattr(lexemes, "_regular", lambda rules: {})
    by_character = matcher_of(grammar)
    for seed in range(10):
        random_walk(with_lexemes.deep_copy(), by_character.deep_copy(), random.Random(seed))


VALUE = {"name": 'Ada "L"', "years": [1815, -1.5e3], "notes": {"é": None}}
SENTENCES = {
    "arithmetic.gbnf": "total+1 =(rate*12)\n",
    "c.gbnf": "int main(){int total = add(1, 2);// a sum\n/* of two */while(total<10){total = total+1;}return total;}",
    "chess.gbnf": "1. e4 e5\n2. Nf3 Nc6\n",
    "english.gbnf": "Hello there, world!",
    "japanese.gbnf": "こんにちは 世界",
    "json.gbnf": json.dumps(VALUE, ensure_ascii=False, indent=1),
    "json_arr.gbnf": f"[\n{json.dumps(VALUE)},\n1]",
    "list.gbnf": "- one thing\n- another\n",
}


@pytest.mark.parametrize("name", SENTENCES)
def test_a_sample_admits_a_sentence_in_real_tokens_without_leaving_the_step_loop(name):
    model_info, grammar = real_model(), (CHECKOUT / "grammars" / name).read_text(encoding="utf-8")
    check(model_info, grammar=grammar)
    guided = chain_of(model_info, grammar=grammar).entries[0].processor
    ids = tuple(model_info.tokenizer.encode(SENTENCES[name], add_special_tokens=False))
    for position, token_id in enumerate((*ids, model_info.end_token_ids[0])):
        logits = torch.full((model_info.vocab_size,), -torch.inf).index_fill(0, torch.tensor(token_id), 0)
        assert guided(Tokens((0,), ids[:position]), logits)[token_id] == 0, position
    assert not guided._tracker.private


@cache
def real_model():
    return ModelInfo.load(DEFAULT_DRAFT)
