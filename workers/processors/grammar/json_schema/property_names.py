"""Rewrites `propertyNames` into `properties` and `patternProperties`, where those can say exactly the same."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from tandem.workers.processors.grammar.json_schema.keywords import CONSTRAINING
from tandem.workers.processors.grammar.json_schema.string_formats import FORMAT_PATTERNS, KEY_FORMATS, NATIVE_FORMATS
from tandem.workers.processors.grammar.json_schema.subschemas import MAX_REF_DEPTH, Schema, referenced, typed
from tandem.workers.processors.grammar.matchers import byte_matcher

_REPEATED_CLASS = re.compile(r"\^(\[(?:\\.|[^]\\\[])+\]|\\[dw]|[.\w])([+*])\$")
_ANCHORED = re.compile(r"\^(.*)\$", re.DOTALL)


def rewrite_property_names(node: Schema, root: Schema, translate: Callable[[Schema], Schema]) -> None:
    """Leaves the keyword where it cannot be rewritten. `translate` prepares a schema for llguidance."""
    names = _inlined(node["propertyNames"], root, MAX_REF_DEPTH)
    if names is None or not isinstance(declared := node.get("properties", {}), dict):
        return
    if names.get("type") == "string":
        del names["type"]
    if not names:
        del node["propertyNames"]
        return
    matcher = byte_matcher(json_schema=translate({"allOf": [{"type": "string"}, names]}))
    if "patternProperties" in node or (matcher.is_error() and "nsatisfiable" not in matcher.get_error()):
        return
    values = node.get("additionalProperties", True)
    if values is False:
        pass
    elif (listed := _listed(names)) is not None:
        declared = {**declared, **{name: values for name in listed if name not in declared}}
    # A pattern's schema applies to the declared keys that match it too.
    elif (pattern := _pattern(names)) is not None and (not declared or values in (True, {})):
        node["patternProperties"] = {pattern: values}
    else:
        return
    if declared:
        node["properties"] = {name: schema if _admits(matcher, name) else False for name, schema in declared.items()}
    node["additionalProperties"] = False
    del node["propertyNames"]


def _inlined(names: Any, root: Schema, depth: int) -> Schema | None:
    """The keywords that constrain, with references followed. None if one cannot be."""
    if isinstance(names, bool):
        return {} if names else {"enum": []}
    if not isinstance(names, dict) or not depth:
        return None
    own = {key: value for key, value in names.items() if key in CONSTRAINING}
    if own.get("format") not in (*NATIVE_FORMATS, *FORMAT_PATTERNS):
        own.pop("format", None)
    if "$ref" in own:
        target = _inlined(referenced(own.pop("$ref"), root), root, depth - 1)
        return None if target is None or any(own[key] != target[key] for key in own.keys() & target) else own | target
    if "anyOf" in own:
        own["anyOf"] = [_inlined(branch, root, depth - 1) for branch in typed(own, "anyOf", list)]
    return None if None in own.get("anyOf", ()) else own


def _listed(names: Schema) -> list[str] | None:
    """Candidates among which are all the keys that are allowed, if there are finitely many."""
    if "const" in names or "enum" in names:
        return [name for name in (names.get("const"), *typed(names, "enum", list)) if isinstance(name, str)]
    branches = [_listed(branch) for branch in names.get("anyOf", ())]
    return None if not branches or None in branches else [name for some in branches for name in some or ()]


def _pattern(names: Schema) -> str | None:
    """One pattern for all that `names` asks. A regex has no intersection, so one demand must imply the others."""
    if names.keys() - {"pattern", "format", "minLength", "maxLength"}:
        return None
    patterns = [names["pattern"]] if "pattern" in names else []
    if "format" in names:
        if names["format"] not in KEY_FORMATS:
            return None
        patterns.append(KEY_FORMATS[names["format"]])
    if names.keys() & {"minLength", "maxLength"}:
        least, most = names.get("minLength", 0), names.get("maxLength", "")
        patterns.append(rf"^[\s\S]{{{least},{most}}}$")
        if repeated := _REPEATED_CLASS.fullmatch(patterns[0]):
            patterns[0] = f"^{repeated[1]}{{{max(least, int(repeated[2] == '+'))},{most}}}$"
    return next((one for one in patterns if all(_implies(one, other) for other in patterns)), None)


def _implies(one: str, other: str) -> bool:
    if one == other:
        return True
    inner = [_ANCHORED.fullmatch(pattern) for pattern in (one, other)]
    if not (inner[0] and inner[1]) or any(_has_outer_bar(found[1]) for found in inner if found):
        return False
    first, second = (regex_to_lark(found[1], "dw") for found in inner if found)
    matcher = byte_matcher(lark_grammar=f'start: "a" | ONLY\nONLY: "b" (/{first}/ & ~/{second}/)')
    return not matcher.is_error() and not matcher.compute_logit_bias()[ord("b")] and not matcher.is_error()


def _has_outer_bar(pattern: str) -> bool:
    """Whether anchors around the pattern would bind to its first and last alternatives alone."""
    depth = 0
    for char in re.sub(r"\\.|\[(?:\\.|[^]\\])*\]", "", pattern):
        depth += (char == "(") - (char == ")")
        if char == "|" and not depth:
            return True
    return False


def _admits(start: LLMatcher, name: str) -> bool:
    text, matcher = list(json.dumps(name, ensure_ascii=False).encode()), start.deep_copy()
    return matcher.try_consume_tokens(text) == len(text) and matcher.is_accepting()
