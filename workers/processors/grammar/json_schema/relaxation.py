"""Drops from a JSON schema the keywords that keep it from being enforced, and no others."""

from collections.abc import Callable
from typing import Any

from tandem.workers.processors.grammar.json_schema.keywords import APPLICATORS, ASSERTIONS, DRAFT_3, NEVER_ENFORCED
from tandem.workers.processors.grammar.json_schema.subschemas import BY_NAME, Schema, subschemas, typed

MAX_TRIAL_KEYWORDS = 100_000  # over all trials, each of which compiles the whole schema
MAX_MULTIPLE_DIGITS = 5  # compile time grows with the value of a `multipleOf`

_IDENTIFIERS = ("$schema", "$id", "id", "$anchor")
_ORDER = (*_IDENTIFIERS, *APPLICATORS, *ASSERTIONS)
_SHAPE = (*_IDENTIFIERS, "type", "properties", "additionalProperties", "required", "items", "anyOf", "$ref")
# Without the first keyword, the others would apply to what it covered.
_DEPENDENT = {
    "properties": ("additionalProperties",),
    "patternProperties": ("additionalProperties",),
    "prefixItems": ("items",),
}

_Site = tuple[int, str]  # a node's index, and one of its keywords


class Relaxation:
    """Starts from no keywords, and puts back by bisection all those with which the schema still compiles."""

    def __init__(self, root: Schema, compiles: Callable[[Schema], bool], *, shape_only: bool) -> None:
        self._root, self._compiles = root, compiles
        self._dropped: set[str] = set()
        for node in subschemas(root):
            self._drop_hopeless(node)
        self._nodes = list(subschemas(root))
        self._originals = [dict(node) for node in self._nodes]
        self._sites = [(at, key) for key in _ORDER for at, node in enumerate(self._nodes) if key in node]
        self._tried = [site for site in self._sites if not shape_only or site[1] in _SHAPE]
        self._trials = MAX_TRIAL_KEYWORDS // (len(self._sites) + len(self._nodes))
        self._kept: set[_Site] = set()

    def run(self) -> list[str]:
        """Change the schema in place, and return the keywords that it lost."""
        self._keep(self._tried)
        self._write(self._kept)
        lost = {key for at, key in self._sites if key not in self._nodes[at] and key not in _IDENTIFIERS}
        return sorted(self._dropped | lost)

    def _drop_hopeless(self, node: Schema) -> None:
        old = DRAFT_3 if "draft-03" in typed(self._root, "$schema", str) else ()
        for key in (*NEVER_ENFORCED, *old):
            if key in node and not (node.pop(key) is False and key == "uniqueItems"):
                self._dropped.add(key)
        if len(str(node.get("multipleOf", "")).replace(".", "").lstrip("0")) > MAX_MULTIPLE_DIGITS:
            self._dropped.add("multipleOf")
            del node["multipleOf"]
        for key in BY_NAME:
            for name, schema in (named := typed(node, key, dict)).items():
                if not isinstance(schema, dict | bool):
                    self._dropped.add(key)
                    named[name] = {}

    def _keep(self, sites: list[_Site]) -> None:
        if self._trials < 0:
            return
        self._trials -= 1
        self._write(trial := self._kept.union(sites))
        if self._compiles(self._root):
            self._kept = trial
        elif len(sites) > 1:
            self._keep(sites[: len(sites) // 2])
            self._keep(sites[len(sites) // 2 :])

    def _write(self, kept: set[_Site]) -> None:
        for at, (node, original) in enumerate(zip(self._nodes, self._originals, strict=True)):
            absent = {key for key in original if key in _ORDER and (at, key) not in kept}
            absent.update(*(_DEPENDENT.get(key, ()) for key in absent))
            written: dict[str, Any] = {key: value for key, value in original.items() if key not in absent}
            # The branches of a `oneOf` still hold when it is not known that only one of them does.
            if "oneOf" in absent and "anyOf" not in original and _are_schemas(original["oneOf"]):
                written["anyOf"] = original["oneOf"]
            node.clear()
            node.update(written)


def _are_schemas(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value) and bool(value)
