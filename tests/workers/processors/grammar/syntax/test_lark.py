import json

import pytest

from tandem.workers.errors import InvalidRequest
from tests.workers.processors.rows import admits, allowed, chain_of, check, ids_of

CALCULATOR = """\ufeff// Sums and products.\r
?start: sum\r
?sum.2: product\r
    // between two alternatives\r
\r
    | sum "+" product   -> add\r
!?product: _atom | product "*" _atom -> mul\r
_atom: NUMBER \\\r
       [UNIT]\r
     | "(" sum ")"\r
UNIT.-1: "km"i\r
%import common (NUMBER, WS_INLINE)\r
%import common.NUMBER\r
%ignore WS_INLINE\r
"""


@pytest.mark.parametrize(
    ("grammar", "sentences", "others"),
    [
        (CALCULATOR, ["1 + 2.5KM*(3+4)"], ["1 +", "km"]),
        ('start: _list{A, ","} _list{_list{"b", "-"}, ";"}\n_list{x, s}: x (s x)*\nA: "a"', ["a,ab-b;b"], ["a;ab"]),
        ('start: x\nx: "a"\n%extend x: "b"\n%override start: x "!"', ["a!", "b!"], ["a"]),
        ('start: INT\n%import common.INT\n%extend INT: "none"', ["12", "none"], [""]),
        ("start: S\n%import common.ESCAPED_STRING -> S", [r'"a\"b"'], ['"a\nb"']),
        ('start: "\\d\t\\x41\\U0001F600\\"//#"', ['\\d\tA😀"//#'], []),
        (r"start: /{[^[\]]{,2}}\<\/\p{L}/", ["{ab}</é", "{}</a"], ["{[}</a", "{abc}</a"]),
        ("start: /'.*?'/ \"!\"", ["'a'!"], ["'a'b'!"]),
        ('start: C+\nC: "<" /(.|\\n)*?/ ">" | "x"', ["<a\n>x<>"], ["<a>b>"]),
        ('start: "a"~2..3 "b" ~ 2 ("0".."9")?', ["aabb", "aaabb7"], ["abb"]),
        ('start: head "!"\nhead[lazy]: /[a-z]*/ "x"', ["abx!"], ["axbx!"]),
        ('start: %lark {\n?start: "a"+\n} "b"', ["aab"], ["b"]),
        ('start: "%json {" %json {\n  "type": "array"\n} "}"', ["%json {[1, 2]}"], ["%json {[ 1]}", "%json {[1,  2]}"]),
        ('start: %json {"type": "string", "format": "date"}', ['"2024-02-29"'], ['"2023-02-29"']),
    ],
    ids=lambda value: str(value)[:32],
)
def test_a_grammar_means_what_it_means_in_lark(grammar, sentences, others):
    assert all(admits(text, grammar=grammar) for text in sentences)
    assert not any(admits(text, grammar=grammar) for text in others)


def test_a_token_can_be_named_by_its_id():
    [fox], [a] = ids_of(" fox"), ids_of("a")
    check(grammar=(grammar := f'start: <[{fox}]> "a"'))
    assert (allowed(chain_of(grammar=grammar)), allowed(chain_of(grammar=grammar), [fox])) == ({fox}, {a})


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ("start: INDENT\n%declare INDENT", "line 2: %declare"),
        ("start: NAME\n%import python.NAME", "line 2: %import.*python.NAME"),
        ("start: X\n%import common.X", "common.X"),
        ('start: "a"\n%extend x: "b"', "earlier definition of 'x'"),
        ('start: t{"a"}\nt{x}: t{t{x}}', "templates must expand to at most"),
        ('start: t{"a", "b"}\nt{x}: x', "takes 1 arguments"),
        ('start: t{{"a"}}\nt{x}: x', "expecting rule"),
        ("start: A\nA: B" + "?" * 100_000, "Expected value"),
        ("start: /a.*?b+/", "lazy quantifier"),
        (r'start: /".*?(?<!\\)"/', "look-behind"),
        ('start: "a', "not closed"),
        ('// one\n\n?start: "a"\n\nx: y ]', r"5\("),
        ("start: %json {", "%json is not JSON"),
        ('\nstart: %json {"minProperties": 2}', "line 2: %json cannot be enforced: minProperties"),
        ("start: %json " + json.dumps({"uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        ("start: %json " + "[" * 9000, "nest"),
    ],
    ids=lambda value: value[:24],
)
def test_what_cannot_be_enforced_is_refused_by_name(grammar, words):
    with pytest.raises(InvalidRequest, match=f"^grammar: .*{words}"):
        check(grammar=grammar)
