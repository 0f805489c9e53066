"""From a client's JSON schema to one that llguidance enforces in full, or refuses by keyword."""

from typing import Any

from tandem.workers.errors import quote
from tandem.workers.processors.strict_json import read_json

ENFORCED_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")

# These replace whatever the client wrote under "x-guidance", where it could switch checks off.
# One optional space after a comma or a colon is all the whitespace there is, so it cannot run on.
OPTIONS = {
    "lenient": False,
    "coerce_one_of": False,
    "whitespace_flexible": False,
    "item_separator": ",\x20?",
    "key_separator": ":\x20?",
}

_DATA = ("const", "enum", "default", "examples", "required", "dependentRequired")
_BY_NAME = ("properties", "patternProperties", "definitions", "$defs", "dependencies", "dependentSchemas")


def enforceable(text: str) -> dict[str, Any]:
    """The schema as llguidance should see it. Raises `ValueError`."""
    schema = read_json(text)
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError(f"must be a JSON object (got {quote(schema)})")
    return {**_rewrite(schema), "x-guidance": OPTIONS}


def _rewrite(node: Any) -> Any:
    """Any key that holds neither data nor names may hold schemas: a $ref can point anywhere."""
    if isinstance(node, list):
        return [_rewrite(item) for item in node]
    if not isinstance(node, dict):
        return node
    rewritten = {}
    for key, value in node.items():
        if key in _DATA:
            rewritten[key] = value
        elif key in _BY_NAME and isinstance(value, dict):
            rewritten[key] = {name: _rewrite(inner) for name, inner in value.items()}
        elif not _asks_nothing(key, value):
            rewritten[key] = _rewrite(value)
    return rewritten


def _asks_nothing(key: str, value: Any) -> bool:
    if key == "format":
        return isinstance(value, str) and value not in ENFORCED_FORMATS
    return key == "x-guidance" or (key == "uniqueItems" and value is False)
