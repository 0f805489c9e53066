"""The rules for a call's arguments where they are not JSON, from their JSON schema.

Strings, and the objects and arrays around them, are translated here. Every other value is left to llguidance's JSON.
A keyword that is not translated is recorded, so that the caller can refuse the tool or name what is not enforced.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from llguidance import regex_to_lark

from tandem.workers.chat_format import QuotedArguments, TaggedArguments
from tandem.workers.frontend.chat.call_writer import quoted
from tandem.workers.frontend.chat.lark import ANY_TEXT, LarkWriter, json_of, string
from tandem.workers.frontend.chat.schema_view import PYTHON_LITERALS, Schema, SchemaView, type_of

_FREE_KEY = r"/[A-Za-z0-9_.\-]{1,128}/"
_PLAIN_KEY = re.compile(r"[^\s<>:,{}\"][^\n<>:{}\"]*")
_MAX_COUNT = 4096  # the highest limit on a length that is written into a rule
# What a value that is read as each type starts with. A bare string that may also have that type must not.
_READ_AS = {
    "object": r"\{",
    "array": r"\[",
    "number": r"-?[0-9][0-9.eE+\-]*",
    "boolean": "true|false|True|False",
    "null": "null|None",
}


class ArgumentRules:
    def __init__(self, lark: LarkWriter, schema: Schema) -> None:
        self._lark, self._view = lark, SchemaView(schema)
        self._quoted_rules: dict[int, str] = {}

    @property
    def unenforced(self) -> set[str]:
        return self._view.unenforced

    def tagged(self, style: TaggedArguments) -> tuple[str, dict[str, frozenset[str]]]:
        """The rule, and the types of each argument. Those of any other key are under ""."""
        types: dict[str, frozenset[str]] = {}

        def member(key: str, pattern: str, schema: Any) -> str:
            branches = self._view.branches(schema)
            types[key] = types.get(key, frozenset()) | {kind for each in branches for kind in self._view.types(each)}
            alternatives = self._tagged_values(style, pattern, schema, branches, types[key])
            return f"{self._lark.literal(style.before_key)} {self._lark.rule(*alternatives)}"

        objects = self._view.branches(self._view.root)
        if len(objects) > 1:  # a value is read before its branch is known
            self.unenforced.add("anyOf")
            objects = [{}]
        members, extra = self._members(objects[0] if objects else {}, member, sort=False)
        return self._sequence(members, extra, ""), types

    def quoted(self, style: QuotedArguments) -> str:
        objects = self._view.branches(self._view.root) or [{}]
        return self._lark.rule(*(self._quoted_object(style, each) for each in objects))

    def _tagged_values(
        self, style: TaggedArguments, key: str, schema: Any, branches: list[Schema], types: frozenset[str]
    ) -> Iterator[str]:
        lark, others = self._lark, sorted(types - {"string"})
        if "string" in types:
            pattern = " | ".join(f"({self._string(each)})" for each in branches if "string" in self._view.types(each))
            pattern = ANY_TEXT if pattern == f"({ANY_TEXT})" else pattern
            if others and not style.before_string:
                pattern = f"({pattern}) & ~/(?s:{_not_a_string(others, style.after_value[0])})/"
            head = lark.followed(key, style.before_string or style.before_value)
            yield f"{head} {lark.until(pattern, style.after_value)}"
        if others:
            values = [lark.rule(json_of(self._view.standalone(schema, others if "string" in types else None)))]
            if not style.before_string:  # some templates print Python's words
                values += [string(word) for word, value in PYTHON_LITERALS.items() if self._admits(branches, value)]
            yield f"{lark.followed(key, style.before_value)} {lark.rule(*values)} {lark.literal(style.after_value)}"

    def _admits(self, branches: Sequence[Schema], value: bool | None) -> bool:
        return any(
            type_of(value) in self._view.types(each) and any(item is value for item in each.get("enum", [value]))
            for each in branches
        )

    def _quoted(self, style: QuotedArguments, schema: Any) -> str:
        if id(schema) not in self._quoted_rules:
            name = self._quoted_rules[id(schema)] = self._lark.name()
            branches = self._view.branches(schema)
            self._lark.define(name, " | ".join(rule for each in branches for rule in self._quoted_values(style, each)))
        return self._quoted_rules[id(schema)]

    def _quoted_values(self, style: QuotedArguments, node: Schema) -> Iterator[str]:
        lark, types = self._lark, self._view.types(node)
        if "string" in types:
            yield f"{lark.literal(style.quote)} {lark.until(self._string(node), style.quote)}"
        if scalars := sorted(types - {"string", "object", "array"}):
            yield lark.rule(json_of(self._view.standalone(node, scalars)))
        if self._admits([node], None):
            yield '"None"'
        if "enum" in node:
            yield from (
                lark.literal(quoted(item, style.quote)) for item in node["enum"] if isinstance(item, dict | list)
            )
            return
        if "object" in types:
            yield self._quoted_object(style, node)
        if "array" in types:
            yield self._quoted_array(style, node)

    def _quoted_object(self, style: QuotedArguments, node: Schema) -> str:
        def member(key: str, pattern: str, schema: Any) -> str:
            return f"{self._lark.followed(pattern, ':')} {self._quoted(style, schema)}"

        members, extra = self._members(node, member, sort=True)
        return f'"{{" {self._sequence(members, extra, string(","))} "}}"'

    def _quoted_array(self, style: QuotedArguments, node: Schema) -> str:
        self._view.note(node, ("additionalItems",))
        least, most = self._bounds(node, "minItems", "maxItems")
        fixed, items = node.get("prefixItems", []), node.get("items", True)
        if isinstance(items, list):
            fixed, items = items, True
        fixed = fixed[:most]
        listed = ' "," '.join(self._quoted(style, each) for each in fixed)
        if not self._view.branches(items) or most == len(fixed):
            return f'"[" {listed} "]"'
        item, done = self._quoted(style, items), len(fixed) or 1
        more = f'("," {item}){{{max(least - done, 0)},{"" if most is None else most - done}}}' if most != done else ""
        body = self._lark.rule(f"{listed or item} {more}")
        return f'"[" {body}{"" if least else "?"} "]"'

    def _members(self, node: Schema, member: Any, *, sort: bool) -> tuple[list[tuple[str, bool]], str | None]:
        """The rule of each declared key, with whether it is required, and the rule of any other key."""
        self._view.note(node, ("patternProperties", "propertyNames", "minProperties", "maxProperties", "enum"))
        others, required = node.get("additionalProperties", True), node.get("required", [])
        declared = node.get("properties", {})
        declared = declared | {key: others for key in required if key not in declared}
        members = []
        for key in sorted(declared, key=str.lower) if sort else declared:
            if _PLAIN_KEY.fullmatch(key) and self._view.branches(declared[key]):
                members.append((self._lark.rule(member(key, string(key), declared[key])), key in required))
            elif key in required:
                self.unenforced.add("required")
        others = others or "patternProperties" in node
        if not self._view.branches(others):
            return members, None
        pattern = f"{_FREE_KEY} & ~({' | '.join(map(string, declared))})" if declared else _FREE_KEY
        return members, self._lark.rule(member("", pattern, others))

    def _sequence(self, members: list[tuple[str, bool]], extra: str | None, separator: str) -> str:
        """The members in order, then any number of `extra`."""
        rest = self._lark.rule(f"({separator} {extra})*" if extra else "")  # after at least one member
        first = self._lark.rule(f"{extra} {rest}", "") if extra else rest
        for rule, is_required in reversed(members):
            first = self._lark.rule(f"{rule} {rest}", *([] if is_required else [first]))
            rest = self._lark.rule(f"{separator} {rule} {rest}", *([] if is_required else [rest]))
        return first

    def _string(self, node: Schema) -> str:
        """A terminal's expression for the strings that `node` admits."""
        rules = []
        if "enum" in node:
            rules.append(" | ".join(string(item) for item in node["enum"] if isinstance(item, str)))
        least, most = self._bounds(node, "minLength", "maxLength")
        if least or most is not None:
            rules.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
        rules += (f"/{regex_to_lark(pattern, 'dw')}/" for pattern in self._view.patterns(node))
        return " & ".join(f"({rule})" for rule in rules) or ANY_TEXT

    def _bounds(self, node: Schema, *keywords: str) -> tuple[int, int | None]:
        self.unenforced.update(key for key in keywords if node.get(key, 0) > _MAX_COUNT)
        least, most = (int(node[key]) if node.get(key, _MAX_COUNT + 1) <= _MAX_COUNT else None for key in keywords)
        return least or 0, most


def _not_a_string(types: Sequence[str], end: str) -> str:
    """A regex of the texts that are read as one of `types`, and of those that the lexer could not tell from them."""
    starts = {_READ_AS["number" if kind == "integer" else kind]: kind in ("object", "array") for kind in types}
    end = regex_to_lark(re.escape(end) if end.isprintable() else r"\s")
    return "|".join(f"({start}).*" if is_open else f"({start})({end}.*)?" for start, is_open in starts.items())
