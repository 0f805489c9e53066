import json

import pytest

from tandem.workers.processors.grammar.schema import relax
from tests.workers.processors.rows import admits

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def tool(argument, **more):
    return {"type": "object", "properties": {"a": argument, "b": WHOLE}, "required": ["a"], **more}


@pytest.mark.parametrize(
    ("argument", "dropped", "admitted", "refused"),
    [
        ({**TEXT, "pattern": "^x+$"}, [], '"xx"', '"y"'),
        ({"type": "array", "items": WHOLE, "uniqueItems": True}, ["uniqueItems"], "[1, 1]", '["x"]'),
        ({"type": "array", "uniqueItems": False}, [], "[1, 1]", "1"),
        ({**TEXT, "pattern": r"^(?=.*\d).+$", "maxLength": 2}, ["pattern"], '"xy"', '"xyz"'),
        ({"oneOf": [WHOLE, {"type": "number"}]}, ["oneOf"], "1", '"x"'),
        ({**WHOLE, "not": {"const": 1}, "if": {}, "then": {}}, ["if", "not", "then"], "1", "1.5"),
        ({"$ref": "other.json", **WHOLE}, ["$ref"], "1", "null"),
        ({"$ref": "#/$defs/bad"}, ["pattern"], '"x"', "1"),
        ({"type": "str", "maxLength": 1}, ["type"], '"x"', '"xy"'),
        ({**WHOLE, "minimum": 3, "maximum": 2}, ["maximum"], "3", "2"),
        ({**WHOLE, "multipleOf": 99999989}, ["multipleOf"], "1", "1.5"),
        ({**WHOLE, "multipleOf": 5, "required": True}, [], "5", "1"),
        ({**WHOLE, "enum": [2**60]}, ["enum"], str(2**60), "1.5"),
        ({"type": "object", "minProperties": 2}, ["minProperties"], "{}", "1"),
        (
            {"type": "object", "patternProperties": {"a": WHOLE, "b": WHOLE}, "additionalProperties": False},
            ["additionalProperties", "patternProperties"],
            '{"ab": 1}',
            "1",
        ),
        ("string", ["properties"], '"x"', "x"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_only_what_cannot_be_enforced_is_dropped(argument, dropped, admitted, refused):
    schema = tool(argument, **{"$defs": {"bad": {**TEXT, "pattern": "(?<=a)b"}}})
    before = json.dumps(schema)
    relaxed, names = relax(schema)
    assert names == dropped and json.dumps(schema) == before
    text = json.dumps(relaxed)
    assert admits(f'{{"a": {admitted}, "b": 1}}', json_schema=text)
    assert not admits(f'{{"a": {refused}}}', json_schema=text)
    assert not admits(f'{{"a": {admitted}, "b": "x"}}', json_schema=text)


def test_a_keyword_is_dropped_only_where_it_fails():
    relaxed, names = relax({"properties": {"a": {"pattern": "(?!x)"}, "b": {"pattern": "x"}}})
    assert (relaxed, names) == ({"properties": {"a": {}, "b": {"pattern": "x"}}}, ["pattern"])
