import itertools
import json

import jsonschema
import pytest

from tandem.workers.errors import InvalidRequest
from tests.workers.processors.rows import admits, chain_of, check

NULL = {"type": "null"}


def text_of(format_name):
    return {"type": "string", "format": format_name}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ("", "not JSON"),
        ("{'type': 'object'}", "not JSON"),
        ('{"minimum": NaN}', "finite"),
        ("[]", "JSON object"),
        ("false", "JSON object"),
        ('{"items":' * 65 + "{}" + "}" * 65, "64 levels"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"properties": {"a": {"not": NULL}}}, '"not"'),
        ({"not": NULL, "x-guidance": {"lenient": True}}, '"not"'),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}], "x-guidance": {"coerce_one_of": True}}, "oneOf"),
        ({"if": NULL, "then": False}, '"if"'),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"minProperties": 2}, "minProperties"),
        ({"enum": [1, [2**53 + 1]]}, "enum"),
        ({"$schema": "http://json-schema.org/draft-03/schema#", "divisibleBy": 2}, "divisibleBy"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"type": "text"}, "type"),
        ({"oneOf": [{"type": [{}], "required": 3, "properties": []}, {"$ref": 5}, None]}, "json_schema"),
        ('{"const": "\\ud800"}', "json_schema"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(schema, words):
    with pytest.raises(InvalidRequest, match=words):
        check(json_schema=schema if isinstance(schema, str) else json.dumps(schema))


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (True, "[1, {}]", "[1,  2]"),
        ({"type": "array", "x-guidance": {"whitespace_pattern": " +"}}, "[1,2]", "[ ]"),
        (text_of("html-selector"), '"anything"', "1"),
        ({"type": "array", "uniqueItems": False}, "[1, 1]", "1"),
        ({"properties": {"format": {"const": {"format": "x"}}}}, '{"format": {"format": "x"}}', '{"format": {}}'),
        (text_of("date"), '"2024-02-29"', '"2023-02-29"'),
        (text_of("date"), '"2000-02-29"', '"1900-02-29"'),
        (text_of("date-time"), '"2023-12-31T23:59:59Z"', '"2023-02-29T00:00:00Z"'),
        (text_of("uri-template"), '"/users/{id}{?a,b.c*}"', '"/users/{"'),
        (text_of("json-pointer"), '"/a~1b/0"', '"/a~2"'),
        (text_of("relative-json-pointer"), '"1/a"', '"01/a"'),
        ({"type": "string"}, r'"\u0001\n\"\\"', '"\n"'),
        ({"type": "string", "pattern": '^[^"]*$'}, r'"a\\b"', r'"a\"b"'),
        ({"type": "string", "pattern": r"^\[[^-\\]*$"}, r'"[+\""', r'"[\\"'),
        ({"properties": {"a": NULL}}, '{"a": null, "b": 1}', r'{"a": null, "\u0061": 1}'),
        ({"properties": {"a": {"const": "\x01"}}}, r'{"a": "\u0001"}', '{"a": ""}'),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, "-12.5", "1e999"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, str(-(2**62)), str(-(2**63) - 1)),
        ({"type": "integer", "minimum": 1 - 2**63}, "-5", str(-(2**63))),
        ({"type": "integer", "minimum": 2**53 + 1}, str(2**54), str(2**53)),
        ({"type": "integer", "maximum": 2**63 - 1}, str(2**63 - 1), str(2**63)),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_schema_admits_what_is_valid_and_nothing_else(schema, valid, invalid):
    assert admits(valid, json_schema=json.dumps(schema))
    assert not admits(invalid, json_schema=json.dumps(schema))


BRANCHES = [
    NULL,
    {"$ref": "#/$defs/a"},
    {"type": "object", "required": ["b"]},
    {"required": ["a", "b"]},
    {"type": "object", "properties": {"a": {"const": "x"}}, "required": ["a"]},
    {"type": "object", "properties": {"a": {"enum": ["y"]}}, "additionalProperties": False},
]
INSTANCES = [None, 1, {}, {"a": "x"}, {"a": "y"}, {"b": 1}, {"a": "x", "b": 1}, {"b": 1, "a": "x"}, {"b": 1, "a": 2}]


def one_of(*branches):
    return {"oneOf": list(branches), "$defs": {"a": {"type": "object", "required": ["a"]}}}


def test_one_of_never_admits_an_instance_of_two_branches():
    enforced = 0
    for schema in itertools.starmap(one_of, itertools.combinations_with_replacement(BRANCHES, 2)):
        try:
            chain_of(json_schema=json.dumps(schema))
        except InvalidRequest as refusal:
            assert "oneOf" in str(refusal)
            continue
        enforced += 1
        for instance in INSTANCES:
            if admits(json.dumps(instance), json_schema=json.dumps(schema)):
                jsonschema.validate(instance, schema)
    assert enforced >= 7


def test_one_of_is_enforced_behind_references_and_between_required_keys():
    schema = json.dumps(one_of(*BRANCHES[:3]))
    assert all(admits(text, json_schema=schema) for text in ("null", '{"a": 1}', '{"b": 1, "c": 2}'))
