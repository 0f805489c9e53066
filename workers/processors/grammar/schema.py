"""From a client's JSON schema to one that llguidance enforces in full, or a refusal that names the keyword.

Most of the rewrites are for cases in which llguidance would admit an invalid instance.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from tandem.workers.errors import quote
from tandem.workers.processors.grammar.json_schema.keywords import CONSTRAINING, DRAFT_3
from tandem.workers.processors.grammar.json_schema.one_of import as_any_of
from tandem.workers.processors.grammar.json_schema.property_names import rewrite_property_names
from tandem.workers.processors.grammar.json_schema.relaxation import Relaxation
from tandem.workers.processors.grammar.json_schema.string_formats import (
    FORMAT_PATTERNS,
    KNOWN_LOOK_AHEADS,
    NATIVE_FORMATS,
)
from tandem.workers.processors.grammar.json_schema.subschemas import Schema, subschemas, typed
from tandem.workers.processors.grammar.matchers import byte_matcher
from tandem.workers.processors.strict_json import read_json

# These replace whatever the client wrote under "x-guidance", where it could switch checks off.
# One optional space after a comma or a colon is all the whitespace there is, so it cannot grow without bound.
OPTIONS = {
    "lenient": False,
    "coerce_one_of": False,
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}
EXACT_INTEGERS = 2**53  # llguidance reads every number as a double

_INT64_MAX = 2**63 - 1
_NEGATED_CLASS = re.compile(r"\\.|(\[\^)(?!\])(-?)", re.DOTALL)
_NEEDS_U_ESCAPE = re.compile(r"\\u00[01]|\\u007f|(?<!\[\^\\)\\x[01]")


def enforceable(text: str) -> dict[str, Any]:
    """The schema as llguidance should see it. Raises `ValueError`."""
    root = read_json(text)
    if root is True:
        root = {}
    if not isinstance(root, dict):
        raise ValueError(f"must be a JSON object (got {quote(root)})")
    if _admits_all(root.get("not")):
        raise ValueError('cannot be enforced: its "not" excludes every value')
    own_base_uris = any(node is not root and _sets_base_uri(node) for node in subschemas(root))
    for node in list(subschemas(root)):
        _simplify_not(node)
        if "propertyNames" in node:
            rewrite_property_names(node, {} if own_base_uris else root, lambda names: enforceable(json.dumps(names)))
    nodes = list({id(node): node for node in subschemas(root)}.values())  # a rewrite may use a schema twice
    options: dict[str, Any] = dict(OPTIONS)
    # "\u0061" would pass as a key other than "a", escape its schema, and then overwrite it.
    if any(map(_has_open_keys, nodes)) and not _NEEDS_U_ESCAPE.search(json.dumps(root)):
        options["json_allowed_escapes"] = 'nrbtf\\"'
    # An inner id changes what a reference means, and a reference into a oneOf needs it to stay where it is.
    if "/oneOf/" not in text and not own_base_uris:
        unions = [(node, as_any_of(node, root)) for node in nodes if "oneOf" in node and "anyOf" not in node]
        for node, branches in unions:
            if branches:
                node["anyOf"] = branches
                del node["oneOf"]
    draft_3 = "draft-03" in typed(root, "$schema", str)
    for node in nodes:
        _refuse_unenforceable(node, draft_3=draft_3)
        _tighten(node)
        _drop_annotations(node)
    return {**root, "x-guidance": options}


def relax(schema: Schema, *, shape_only: bool = False) -> tuple[Schema, list[str]]:
    """A copy that can be enforced, and the sorted keywords that were dropped somewhere in it to make it so.

    It admits all that `schema` admits. This compiles the schema, so a server calls it through `compiler.relaxed`.
    `shape_only` also drops the bounds and patterns, which can be slow to compile.
    """
    root: Schema = json.loads(json.dumps(schema))
    return root, Relaxation(root, _compiles, shape_only=shape_only).run()


def _compiles(schema: Schema) -> bool:
    try:
        matcher = byte_matcher(json_schema=enforceable(json.dumps(schema)))
    except ValueError:
        return False
    matcher.compute_bitmask()
    return not matcher.is_error()


def _simplify_not(node: Schema) -> None:
    """Generators write `not: {}` for a type without values."""
    if node.get("not") is False:
        del node["not"]
    elif _admits_all(node.get("not")):
        del node["not"]
        node["enum"] = []


def _admits_all(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and CONSTRAINING.isdisjoint(schema))


def _has_open_keys(node: dict[str, Any]) -> bool:
    """Whether an object has declared properties and allows additional ones too."""
    named = node.get("properties") or node.get("patternProperties")
    return bool(named) and node.get("additionalProperties") is not False


def _sets_base_uri(node: dict[str, Any]) -> bool:
    return any(isinstance(name := node.get(key), str) and not name.startswith("#") for key in ("$id", "id"))


def _refuse_unenforceable(node: dict[str, Any], *, draft_3: bool) -> None:
    if draft_3 and (old := [key for key in DRAFT_3 if key in node]):
        raise ValueError(f"cannot be enforced: {old[0]} is a keyword of draft 3")
    least, required = node.get("minProperties"), node.get("required")
    free_keys = node.get("additionalProperties") is not False or node.get("patternProperties")
    if free_keys and isinstance(least, int | float) and least > 1 + len(required if isinstance(required, list) else ()):
        raise ValueError(
            f"cannot be enforced: minProperties is {least}, and a grammar cannot keep made-up keys from repeating; "
            "list the keys under required"
        )
    for key in ("const", "enum"):
        if (rounded := next(_rounded_integers(node.get(key)), None)) is not None:
            raise ValueError(f"cannot be enforced: an integer in {key} must be within ±2^53 (got {quote(rounded)})")


def _rounded_integers(value: Any) -> Iterator[int]:
    if isinstance(value, int) and abs(value) > EXACT_INTEGERS:
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _rounded_integers(inner)


def _drop_annotations(node: dict[str, Any]) -> None:
    node.pop("x-guidance", None)
    if isinstance(node.get("format"), str) and node["format"] not in NATIVE_FORMATS:
        del node["format"]
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]


def _tighten(node: dict[str, Any]) -> None:
    if (known := KNOWN_LOOK_AHEADS.get(typed(node, "pattern", str))) and isinstance(node.get("allOf", []), list):
        del node["pattern"]
        node.setdefault("allOf", []).extend({"pattern": pattern} for pattern in known)
    if isinstance(node.get("pattern"), str):
        node["pattern"] = _without_nul(node["pattern"])
    if by_pattern := typed(node, "patternProperties", dict):
        node["patternProperties"] = {_without_nul(pattern): schema for pattern, schema in by_pattern.items()}
    if (pattern := FORMAT_PATTERNS.get(str(node.get("format")))) and isinstance(node.setdefault("allOf", []), list):
        node["allOf"].append({"pattern": pattern})
    for keys, inward in ((("minimum", "exclusiveMinimum"), 1), (("maximum", "exclusiveMaximum"), -1)):
        for key in keys:
            if isinstance(bound := node.get(key), int | float):
                node[key] = _representable(bound, inward, integer=node.get("type") == "integer")


def _without_nul(pattern: str) -> str:
    """A class with every control character is taken to hold the escaped quote and backslash too, unless NUL is out."""
    return _NEGATED_CLASS.sub(lambda found: r"[^\x00" + (found[2] and r"\-") if found[1] else found[0], pattern)


def _representable(bound: float, inward: int, *, integer: bool) -> float:
    """The bound itself, or the nearest one inside the range that llguidance represents exactly."""
    if bound * inward <= -_INT64_MAX:  # such as the limits of an int64 or a double, which generators write out
        if not integer:
            return -inward * (EXACT_INTEGERS - 1)
        return _INT64_MAX if inward < 0 else int(math.nextafter(-_INT64_MAX, 0))
    if isinstance(bound, int) and EXACT_INTEGERS < abs(bound) < _INT64_MAX:
        return int(math.nextafter(bound, inward * math.inf))
    return bound
