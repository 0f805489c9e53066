"""Turns `oneOf` into `anyOf` where its branches can be made disjoint, which a grammar can then enforce."""

from dataclasses import dataclass
from typing import Any

from tandem.workers.processors.grammar.json_schema.subschemas import resolve, typed

MAX_BRANCHES = 64  # every pair is compared
_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})


@dataclass(frozen=True, slots=True)
class _Facts:
    """What holds for every instance of a branch."""

    types: frozenset[str]
    required: tuple[str, ...]
    properties: dict[str, Any]
    closed: bool  # no other properties than those


def as_any_of(node: dict[str, Any], root: dict[str, Any]) -> list[Any] | None:
    """`anyOf` branches that admit only instances which match exactly one branch of `node["oneOf"]`.

    Objects that differ in no more than their required keys are made disjoint by forbidding, in each branch, a
    key that the other needs and this one does not mention. None if that is not enough.
    """
    branches = node["oneOf"]
    if not isinstance(branches, list) or len(branches) > MAX_BRANCHES:
        return None
    facts = [_facts(resolve(branch, root), node) for branch in branches]
    separated = []
    for branch, own in zip(branches, facts, strict=True):
        forbidden = {}
        for other in facts:
            if other is own or _disjoint(own, other, root):
                continue
            foreign = [key for key in other.required if key not in own.required and key not in own.properties]
            if own.types & other.types != {"object"} or not foreign:
                return None
            forbidden[foreign[0]] = False
        separated.append({"allOf": [branch, {"properties": forbidden}]} if forbidden else branch)
    return separated


def _disjoint(one: _Facts, other: _Facts, root: dict[str, Any]) -> bool:
    if (shared := one.types & other.types) != {"object"}:
        return not shared
    for a, b in ((one, other), (other, one)):
        for key in a.required:
            ours, theirs = _strings(a.properties.get(key), root), _strings(b.properties.get(key), root)
            if (b.closed and key not in b.properties) or (ours and theirs and not ours & theirs):
                return True
    return False


def _facts(branch: dict[str, Any], parent: dict[str, Any]) -> _Facts:
    required = [key for node in (branch, parent) for key in typed(node, "required", list) if isinstance(key, str)]
    closed = branch.get("additionalProperties") is False and "patternProperties" not in branch
    return _Facts(_types(branch) & _types(parent), tuple(required), typed(branch, "properties", dict), closed)


def _types(node: dict[str, Any]) -> frozenset[str]:
    named = node.get("type", [*_TYPES])
    names = map(str, named if isinstance(named, list) else [named])
    return frozenset("number" if name == "integer" else name for name in names)


def _strings(node: Any, root: dict[str, Any]) -> set[str] | None:
    """The values that a schema lists, if they are all strings."""
    node = resolve(node, root)
    values = [node["const"]] if "const" in node else typed(node, "enum", list)
    return set(values) if all(isinstance(value, str) for value in values) else None
