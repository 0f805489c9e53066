"""Finding the schemas within a JSON schema: by walking it, and by following a reference."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

MAX_REF_DEPTH = 8
BY_NAME = ("properties", "patternProperties", "definitions", "$defs", "dependencies", "dependentSchemas")
_DATA = ("const", "enum", "default", "examples", "required", "dependentRequired")

Schema = dict[str, Any]


def subschemas(node: Any) -> Iterator[Schema]:
    """Parents first. Any key that holds neither data nor names may hold schemas: a $ref can point anywhere."""
    pending = [node]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += reversed(node)
        elif isinstance(node, dict):
            yield node
            for key, value in reversed(node.items()):
                if key not in _DATA:
                    pending.append([*value.values()] if key in BY_NAME and isinstance(value, dict) else value)


def referenced(reference: Any, root: Schema) -> Any:
    """What a JSON pointer through objects leads to. None for any other reference."""
    start, *path = str(reference).split("/")
    node = root if start == "#" else None
    for part in path:
        node = node.get(unquote(part).replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def resolve(node: Any, root: Schema) -> Schema:
    """The schema at the end of local references. For any other reference, the empty schema, which admits all."""
    for _ in range(MAX_REF_DEPTH):
        if not isinstance(node, dict):
            break
        if "$ref" not in node:
            return node
        node = referenced(node["$ref"], root)
    return {}


def typed(node: Schema, key: str, kind: type) -> Any:
    """A keyword's value, or an empty one if it is missing or of another type."""
    return value if isinstance(value := node.get(key), kind) else kind()
