"""Reads a JSON schema as plain alternatives, with its references followed and its `allOf` merged."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import unquote

from tandem.workers.processors.grammar.json_schema.keywords import CONSTRAINING, DRAFT_3, NEVER_ENFORCED
from tandem.workers.processors.grammar.json_schema.string_formats import FORMAT_PATTERNS, NATIVE_FORMATS

Schema = dict[str, Any]

TYPES = frozenset({"string", "number", "integer", "boolean", "null", "object", "array"})
PYTHON_LITERALS = {"True": True, "False": False, "None": None}
MAX_BRANCHES = 256
MAX_NODES = 20_000  # read for one schema, which bounds the time that references to references can take

_DAY = "[0-9]{4}-((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|[12][0-9]))"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
# Of the formats that llguidance enforces only inside JSON, those that a bare string can be held to.
_BARE_FORMATS = {
    "date": _DAY,
    "time": _TIME,
    "date-time": f"{_DAY}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
}
_REGEX_PART = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL)


def type_of(value: Any) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
    return names.get(type(value), "null")


class SchemaView:
    def __init__(self, root: Schema) -> None:
        self.root = root
        self.unenforced: set[str] = set()  # keywords that were met and not followed
        self._nodes = 0

    def note(self, node: Schema, keywords: Iterable[str]) -> None:
        self.unenforced.update(keyword for keyword in keywords if keyword in node)

    def branches(self, schema: Any, following: tuple[str, ...] = ()) -> list[Schema]:
        """Schemas without `$ref`, `allOf`, `anyOf` and `const`. A value fits `schema` if it fits one of them."""
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        self._nodes += 1
        if self._nodes > MAX_NODES:
            raise ValueError(f"must have at most {MAX_NODES} parts once its references are followed")
        self.note(schema, ("not", *DRAFT_3, *(key for key in NEVER_ENFORCED if schema.get(key) is not False)))
        own = {key: value for key, value in schema.items() if key in CONSTRAINING}
        factors = [[{"enum": [own.pop("const")]}]] if "const" in own else []
        if (reference := own.pop("$ref", None)) is not None:
            target = None if reference in following else self._target(reference)
            self.unenforced.update(["$ref"] if target is None else [])
            factors.append(self.branches(target, (*following, reference)))
        factors += (self.branches(each, following) for each in own.pop("allOf", ()))
        for keyword in ("anyOf", "oneOf"):
            if keyword in own:
                factors.append([branch for each in own.pop(keyword) for branch in self.branches(each, following)])
                if keyword == "oneOf" and not self._are_disjoint(factors[-1]):
                    self.unenforced.add(keyword)
        merged = [own]
        for factor in factors:
            if len(merged) * len(factor) > MAX_BRANCHES:
                raise ValueError(f"must have at most {MAX_BRANCHES} alternatives for one value")
            merged = [self._merge(left, right) for left in merged for right in factor]
        return [each for each in merged if self.types(each)]

    def types(self, node: Schema) -> frozenset[str]:
        declared = node.get("type", TYPES)
        types = frozenset([declared] if isinstance(declared, str) else declared)
        types |= {"integer"} if "number" in types else set()
        return types & set(map(type_of, node["enum"])) if "enum" in node else types & TYPES

    def standalone(self, schema: Any, types: Sequence[str] | None) -> Schema:
        """A part of the root as a schema of its own, perhaps narrowed to some types."""
        part = {"allOf": [schema if isinstance(schema, dict) else {}, {"type": list(types)}]} if types else schema
        if not isinstance(part, dict) or '"$ref"' not in json.dumps(part):
            return part if isinstance(part, dict) else {}
        return {"allOf": [_rebased(part)], "$defs": {"root": _rebased(self.root)}}

    def patterns(self, node: Schema) -> list[str]:
        """Regexes that the whole of a string must match."""
        name = node.get("format")
        found = [_BARE_FORMATS[name]] if name in _BARE_FORMATS else []
        if name in NATIVE_FORMATS and not found:
            self.unenforced.add("format")
        for pattern in filter(None, [node.get("pattern"), FORMAT_PATTERNS.get(str(name))]):
            if (whole := _whole(pattern)) is None:
                self.unenforced.add("pattern")
            else:
                found.append(whole)
        return found

    def _target(self, reference: str) -> Any:
        node: Any = self.root if reference == "#" or reference.startswith("#/") else None
        for step in unquote(reference).split("/")[1:]:
            if isinstance(node, list):
                node = dict(enumerate(node)).get(int(step) if step.isdecimal() else -1)
            else:
                node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node

    def _merge(self, left: Schema, right: Schema) -> Schema:
        merged = left | right
        for key in (key for key in left if key in right and left[key] != right[key]):
            if key == "type":
                merged[key] = sorted(self.types({key: left[key]}) & self.types({key: right[key]}))
            elif key == "enum":
                merged[key] = [item for item in left[key] if item in right[key]]
            elif key == "required":
                merged[key] = [*left[key], *right[key]]
            elif key == "properties":
                both = {
                    name: {"allOf": [left[key][name], right[key][name]]} for name in left[key] if name in right[key]
                }
                merged[key] = left[key] | right[key] | both
            else:
                self.unenforced.add(key)
        for one, other in ((left, right), (right, left)):  # each side's own properties say which keys are additional
            if one.get("additionalProperties", True) is not True and other.get("properties", {}).keys() - one.get(
                "properties", {}
            ):
                self.unenforced.add("additionalProperties")
        return merged

    def _are_disjoint(self, branches: Sequence[Schema]) -> bool:
        """By their types, their listed values, or those of a key that all require."""
        if sum(len(self.types(each)) for each in branches) == len({t for each in branches for t in self.types(each)}):
            return True
        keys = set.intersection(*(set(each.get("required", ())) for each in branches))
        tags = [[self.branches(each.get("properties", {}).get(key)) for each in branches] for key in keys]
        return any(map(_list_distinct_values, [branches, *([node for own in tag for node in own] for tag in tags)]))


def _list_distinct_values(nodes: Sequence[Schema]) -> bool:
    values = [json.dumps(item, sort_keys=True) for node in nodes for item in node.get("enum", ())]
    return all("enum" in node for node in nodes) and len(values) == len(set(values))


def _rebased(node: Any) -> Any:
    """With its references pointing into the copy of the root that `standalone` adds."""
    if isinstance(node, list):
        return list(map(_rebased, node))
    if not isinstance(node, dict):
        return node
    rebased = {key: _rebased(value) for key, value in node.items() if key != "$id" or not isinstance(value, str)}
    if isinstance(reference := node.get("$ref"), str) and (reference == "#" or reference.startswith("#/")):
        rebased["$ref"] = "#/$defs/root" + reference[1:]
    return rebased


def _whole(pattern: str) -> str | None:
    """A schema's pattern matches anywhere unless it is anchored. None if it has an anchor inside a group."""
    alternatives: list[list[str]] = [[]]
    depth = 0
    for part in _REGEX_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(part)
    whole = []
    for parts in alternatives:
        starts, ends = parts[:1] == ["^"], parts[-1:] == ["$"]
        if {"^", "$"} & set(inner := parts[starts : len(parts) - ends]):
            return None
        whole.append("(?s:.*)" * (not starts) + "".join(inner) + "(?s:.*)" * (not ends))
    return "|".join(whole)
