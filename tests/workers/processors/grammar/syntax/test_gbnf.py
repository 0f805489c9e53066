import itertools
import json
import random

import pytest

from tandem.workers.errors import InvalidRequest
from tandem.workers.processors.grammar.syntax import lexemes
from tandem.workers.processors.grammar.syntax.expressions import Lexeme, Text, leaves
from tandem.workers.processors.grammar.syntax.gbnf_parser import TokenTable, parse
from tests.workers.processors.grammar.languages import accepts, matcher_of
from tests.workers.processors.rows import END, admits, allowed, byte_level, chain_of, check, ids_of, sentencepiece

ALPHABET, LONGEST = "abé", 5
CLASSES = {"[ab]": "ab", "[^a]": "bé", "[b-\\u00e9]": "bé", ".": ALPHABET, "[\\xe9]": "é"}
COUNTS = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{1,3}": (1, 3), "{2,}": (2, 9), "{0,5}": (0, 5)}


def joined(left, right):
    return {one + other for one in left for other in right if len(one) + len(other) <= LONGEST}


def repeated(strings, least, most):
    powers = itertools.accumulate([strings] * most, joined, initial={""})
    return set().union(*itertools.islice(powers, least, None))


def random_expression(rng, names, depth):
    """Its text, and a function from the rules' short strings to its own. That function is the reference."""
    kind = rng.choice(["text", "class", "rule", *["sequence", "sequence", "choice", "repeat"] * min(depth, 2)])
    if kind == "text":
        text = "".join(rng.choices(ALPHABET, k=rng.choice([0, 1, 1, 2, 2, 3])))
        return json.dumps(text, ensure_ascii=rng.random() < 0.5), lambda known: {text}
    if kind in ("class", "rule"):
        text = rng.choice(list(CLASSES) if kind == "class" else names)
        return text, lambda known: set(CLASSES.get(text) or known[text])
    (one, first), (other, second) = (random_expression(rng, names, depth - 1) for _ in range(2))
    if kind == "sequence":
        return f"{one} {other}", lambda known: joined(first(known), second(known))
    if kind == "choice":
        return f"({one} | {other})", lambda known: first(known) | second(known)
    mark = rng.choice(list(COUNTS))
    return f"({one}){mark}", lambda known: repeated(first(known), *COUNTS[mark])


def random_grammar(rng):
    """Its text, and its sentences of up to `LONGEST` characters, as the least fixed point of its rules."""
    names = ["root", "x", "y-1"]
    rules = {name: [random_expression(rng, names, rng.randint(0, 3)) for _ in range(2)] for name in names}
    known, grown = None, {name: set() for name in names}
    while grown != known:
        known = grown
        grown = {name: set().union(*(strings(known) for _, strings in rules[name])) for name in names}
    return "\n".join(f"{name} ::= {' | '.join(text for text, _ in rules[name])}" for name in names), known["root"]


def short_sentences(matcher, prefix=""):
    found = {prefix} if matcher.is_accepting() else set()
    for char in ALPHABET if len(prefix) < LONGEST else ():
        onward = matcher.deep_copy()
        if all(onward.compute_logit_bias()[byte] and onward.consume_token(byte) for byte in char.encode()):
            found |= short_sentences(onward, prefix + char)
    return found


@pytest.mark.parametrize(("steps", "grammars"), [(lexemes.ANALYSIS_STEPS, 250), (0, 30)])
def test_a_random_grammar_admits_exactly_its_own_sentences(monkeypatch, steps, grammars):
    monkeypatch.setattr(lexemes, "ANALYSIS_STEPS", steps)
    for seed in range(grammars):
        grammar, sentences = random_grammar(random.Random(seed))
        assert short_sentences(matcher_of(grammar)) == sentences, grammar


def test_the_random_grammars_expose_lexemes_that_are_never_split(monkeypatch):
    monkeypatch.setattr(lexemes, "greedy_lexemes", lambda *_: set())
    cases = (random_grammar(random.Random(seed)) for seed in range(250))
    assert any(short_sentences(matcher_of(grammar)) != sentences for grammar, sentences in cases)


@pytest.mark.parametrize(
    ("grammar", "sentences", "others"),
    [
        (r'root ::= "d\u00e9cembre"', ["décembre"], ["d\ue9cembre"]),
        (r'root ::= "caf\u00e9" "\x41b\U0001F600f"', ["caféAb😀f"], []),
        (r"root ::= [\u0430-\u044F]+", ["да"], ["da"]),
        (r"root ::= [a\-c]{2}", ["a-", "cc"], ["ab"]),
        (r"root ::= [a-] [-a] [\[\]^] [^^] [&&~~/]", ["--]x/", "aa^a&"], ["aa^^&"]),
        ("root ::= ([x]*)*", ["", "xx"], ["y"]),
        ('root ::= "a" . "b"', ["a\nb", "a😀b"], ["ab"]),
        ('root ::= words " four"\nwords ::= [a-z, ]+', [" three, four"], [" three"]),
        ('root ::= "(" root ")" | words " four"\nwords ::= [a-z, ]+', ["( three, four)"], ["( four)"]),
        ('root ::= "a" root "bc" | "ab" "d" | ""', ["abc", "aabdbc"], ["ab"]),
        ('root ::= "ab"+? "c" { 1 , 2 } "d"{0} []', ["c", "ababcc"], ["abbc", "cd"]),
        ('\ufeff# start: x\r\nroot ::=\r\n "a" | # b\r\n ("b"\r\n"c")\r\n  | "#"\r\n', ["a", "bc", "#"], ["b"]),
        ('root ::= "\nstart: x"', ["\nstart: x"], []),
        ('root ::= A a start\nA ::= "1"\na ::= "2"\nstart ::= "3"\na ::= "4"', ["143"], ["123"]),
        ('root ::= [z-a] | [^\\x00-\\U0010FFFF] | "a" [\\uD800-\\uE000]', ["a\ue000"], ["", "z"]),
        ('root ::= root "+" [0-9] | [0-9]', ["1+2+3"], ["1+"]),
        ("root ::= " + '("a" | "b" ' * 100 + "root" + ")" * 100, ["bba"], ["bb"]),
    ],
    ids=lambda value: str(value)[:32],
)
def test_a_grammar_means_what_it_means_in_llama_cpp(grammar, sentences, others):
    assert all(admits(text, grammar=grammar) for text in sentences)
    assert not any(admits(text, grammar=grammar) for text in others)


def test_a_list_by_right_recursion_may_be_longer_than_a_row_of_the_parser():
    assert accepts(matcher_of('root ::= item ("," root)?\nitem ::= "x" | "(" root ")"'), "x," * 3000 + "(x)")


def test_a_lexeme_that_cannot_change_the_language_is_kept_whole():
    grammar = 'root ::= "[" ws (root ws)* "]" | "\'" [^\']* "\'" | "null"\nws ::= " "*'
    rules, _ = lexemes.divide(parse(grammar, TokenTable()), "root")
    bodies = [leaf.body for body in rules.values() for leaf in leaves(body) if isinstance(leaf, Lexeme)]
    assert any({"'", "null"} <= {leaf.text for leaf in leaves(body) if isinstance(leaf, Text)} for body in bodies)


def test_tokens_are_matched_by_id_even_where_their_ranges_overlap():
    [a], [b], [x], [y] = map(ids_of, "abxy")
    chain = chain_of(
        grammar=f'root ::= <[{a}]> "x" | <[{a}-{b}]> "y" | !<[0-{b + 1},{b + 3}-{byte_level().vocab_size - 1}]>'
    )
    assert allowed(chain) == {a, b, b + 2}
    assert (allowed(chain, [a]), allowed(chain, [b])) == ({x, y}, {y})
    assert END in allowed(chain, [b + 2])


def test_a_special_token_is_allowed_only_where_the_grammar_names_it():
    model_info, start = sentencepiece(), 1
    assert allowed(chain_of(model_info, grammar="root ::= <s> .*"), model_info=model_info) == {start}
    assert start not in allowed(chain_of(model_info, grammar="root ::= <s> .*"), [start], model_info=model_info)


def test_a_token_is_found_by_its_name():
    assert parse("root ::= !<think>", TokenTable(9, {"<think>": 4}))["root"].ranges == ((0, 3), (5, 8))


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('root ::= "a"\nx ::= y', "line 2, column 7: rule 'y' is not defined"),
        ('main ::= "a"', "rule named 'root'"),
        (r'root ::= "\d"', "column 11: expected one of the escapes"),
        (r'root ::= "\x4"', "escapes"),
        (r'root ::= "\ud83d\ude00"', "U\\+D83D is not a character"),
        ('root ::= "a', "expected '\"'"),
        ("root ::= [a-", "expected ']'"),
        ('root ::= ("a"', r"expected '\)'"),
        ('root ::= "a"{3,2}', "must ascend"),
        ('root ::= "a"{,2}', "expected a number"),
        ("root ::= * x", "the end of the rule"),
        ("root ::= <nothing>", "'<nothing>' is not one token"),
        ("root ::= <[99999999]>", "be below"),
        ("root ::= " + "(" * 5000, "at most 256 deep"),
        ('root ::= "a"' + "?" * 5000, "at most 256 deep"),
        ('root ::= "a" root' + "|" * 200_000, "at most 100000 symbols"),
        ("root ::= [z-a]", "no text"),
    ],
    ids=lambda value: value[:24],
)
def test_a_fault_is_refused_with_its_place_and_cause(grammar, words):
    with pytest.raises(InvalidRequest, match=f"^grammar: .*{words}"):
        check(grammar=grammar)
