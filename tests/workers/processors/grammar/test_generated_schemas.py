"""The schemas that pydantic and zod write for their common types."""

import datetime
import enum
import ipaddress
import itertools
import json
import re
import uuid
from typing import Annotated, Literal, NamedTuple

import jsonschema
import pytest
from pydantic import UUID4, BaseModel, Field, PositiveInt, StringConstraints, TypeAdapter

from tandem.workers.errors import InvalidRequest
from tandem.workers.processors.grammar.json_schema.string_formats import KNOWN_LOOK_AHEADS
from tandem.workers.processors.grammar.matchers import byte_matcher
from tandem.workers.processors.grammar.schema import enforceable
from tests.workers.processors.grammar.languages import accepts, random_sentences
from tests.workers.processors.rows import admits, check

NULL, TEXT = {"type": "null"}, {"type": "string"}
Colour = enum.Enum("Colour", {"RED": "red", "GREEN": "green"})


class Cat(BaseModel):
    kind: Literal["cat"]
    kitten: "Cat | None" = None


class Dog(BaseModel):
    kind: Literal["dog"]
    age: PositiveInt


class Point(NamedTuple):
    x: bool
    y: bool


TYPES = [
    *(Colour, Point, uuid.UUID, UUID4, datetime.date, ipaddress.IPv4Address, tuple[bool, ...], bool | None),
    Annotated[Cat | Dog, Field(discriminator="kind")],
    Annotated[float, Field(gt=0, le=1)],
    Annotated[str, StringConstraints(pattern=r"^\w+$", max_length=4)],
    *(dict[key, bool] for key in (str, Colour, uuid.UUID, UUID4, datetime.date, Literal["a"], Literal["a", "b"])),
    dict[Annotated[str, StringConstraints(min_length=2, max_length=3)], Cat],
]


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: str(kind)[:40])
def test_pydantic_validates_every_answer_to_its_own_schema(kind):
    adapter = TypeAdapter(kind)
    answers = random_sentences(12, json_schema=json.dumps(adapter.json_schema()))
    assert len(set(answers)) > 1
    for answer in answers:
        adapter.validate_json(answer)


ID = "0a1b2c3d-0000-4000-8000-00000000000f"
ZOD_UUID = {**TEXT, "format": "uuid", "pattern": "^([0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-8[0-9a-f]{3}-[0-9a-f]{12})$"}
KEYS = ["", "a", "b", "ab", "abc", "é", '"', ID, ID.replace("4", "9")]


@pytest.mark.parametrize(
    "rest",
    [
        {},
        {"additionalProperties": NULL},
        {"properties": {"a": {"const": 1}, "abc": NULL}, "additionalProperties": False},
    ],
    ids=["open", "typed", "closed"],
)
@pytest.mark.parametrize(
    "names",
    [
        *(True, False, TEXT, ZOD_UUID, {"format": "uuid"}, {"$ref": "#/$defs/key"}, {"const": "b"}),
        *({"enum": ["a", "abc", 1], "maxLength": 2}, {"anyOf": [{"const": "a"}, {"enum": ["é"]}]}),
        *({"pattern": "b"}, {"pattern": '^[^"]+$'}, {"minLength": 1, "maxLength": 2}),
        {"pattern": "^[a-z]+$", "maxLength": 2},
    ],
    ids=lambda names: str(names)[:32],
)
def test_property_names_admits_exactly_the_valid_objects(names, rest):
    schema = {"type": "object", "propertyNames": names, **rest, "$defs": {"key": {**TEXT, "enum": ["a", "b"]}}}
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    matcher = byte_matcher(json_schema=enforceable(json.dumps(schema)))
    for instance in [{}, *({key: value} for key in KEYS for value in (None, 1))]:
        text = json.dumps(instance, ensure_ascii=False)
        assert accepts(matcher, text) == validator.is_valid(instance), text


@pytest.mark.parametrize(
    "schema",
    [
        {"propertyNames": {"pattern": "^a", "format": "uuid"}},
        {"propertyNames": {"pattern": "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$|^x$", "format": "uuid"}},
        {"propertyNames": {"pattern": "^(ab)+$", "maxLength": 3}},
        {"propertyNames": {"maxLength": 3}, "patternProperties": {"a": NULL}},
    ],
)
def test_property_names_that_no_one_pattern_expresses_is_refused_by_name(schema):
    with pytest.raises(InvalidRequest, match="propertyNames"):
        check(json_schema=json.dumps(schema))


def test_not_of_the_empty_schema_admits_nothing():
    never = {"not": {"description": "anything"}}
    schema = json.dumps({"properties": {"a": {"anyOf": [{"not": {}}, NULL]}, "b": never, "c": {"not": False}}})
    assert admits('{"a": null, "c": 1}', json_schema=schema)
    assert not any(admits(text, json_schema=schema) for text in ('{"a": 1}', '{"b": null}'))


@pytest.mark.parametrize("pattern", KNOWN_LOOK_AHEADS, ids=lambda pattern: pattern[:16])
def test_a_known_look_ahead_is_replaced_by_patterns_that_say_the_same(pattern):
    pieces = ["1Y", "1D", "T", "1.5S", "1M", "1W"] if "P(" in pattern else ["a", "0", ".", "-", "@a.aa", "a." * 126]
    texts = [
        "P" * ("P(" in pattern) + "".join(some) for size in range(6) for some in itertools.product(pieces, repeat=size)
    ]
    for text in texts:
        assert bool(re.search(pattern, text)) == all(re.search(each, text) for each in KNOWN_LOOK_AHEADS[pattern]), text
    for answer in random_sentences(5, json_schema=json.dumps({**TEXT, "pattern": pattern})):
        assert re.search(pattern, json.loads(answer))
