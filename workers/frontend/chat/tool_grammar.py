"""From the tools that an answer may call, and the chat format, to the Lark grammar of that answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tandem.workers import limits
from tandem.workers.chat_format import AnswerLayout, CallSyntax, QuotedArguments, TaggedArguments
from tandem.workers.frontend.chat.arguments import ArgumentRules
from tandem.workers.frontend.chat.lark import ANY_TEXT, LarkWriter, json_of, string
from tandem.workers.frontend.chat.schema_view import Schema
from tandem.workers.processors.thought import Markers

_INDENT = r"/[ \n]{0,2}/"


@dataclass(slots=True)
class ToolGrammar:
    text: str = ""
    argument_types: dict[str, dict[str, frozenset[str]]] = field(default_factory=dict)  # by tool, then by key
    unenforced: dict[str, set[str]] = field(default_factory=dict)  # by tool, the keywords that its rules lack


def tool_grammar(
    layout: AnswerLayout, schemas: Mapping[str, Schema], *, required: bool, parallel: bool, content: str | None = None
) -> ToolGrammar:
    """Calls whose arguments fit `schemas`. Unless they are `required`, also text, or JSON of the schema `content`.

    Raises `ValueError` for a schema that cannot be translated.
    """
    lark, grammar = LarkWriter(Markers(layout.markers)), ToolGrammar()
    takes_text = not required and content is None
    alternatives = []
    for syntax in layout.calls:
        arguments = {name: _arguments(lark, syntax, name, schema, grammar) for name, schema in schemas.items()}
        call = lark.rule(*(f"{lark.literal(name + syntax.after_name)} {rule}" for name, rule in arguments.items()))
        tail = lark.literal(syntax.close)
        if parallel and syntax.between is not None:
            tail = f"({lark.literal(syntax.between)} {call}){{0,{limits.MAX_TOOL_CALLS - 1}}} {tail}"
        if syntax.trigger:
            before = lark.until(ANY_TEXT, syntax.trigger) if takes_text else lark.followed(_INDENT, syntax.trigger)
            alternatives.append(f"{before} {lark.literal(syntax.open.removeprefix(syntax.trigger))} {call} {tail}")
        elif takes_text and not layout.answer_openings and "<[" not in lark.literal(syntax.open + syntax.after_name):
            # Text may start as a call does, so it is a call only once it has named a tool.
            for name, rule in arguments.items():
                head = lark.rule(rf"/\s*/ {string((syntax.open + name + syntax.after_name).lstrip())}", kind="lazy")
                alternatives.append(f"{head} {rule} {tail}")
        else:
            alternatives.append(f"{lark.literal(syntax.open)} {call} {tail}")
    if layout.preamble and takes_text:
        opening, closing = layout.preamble
        alternatives.append(f"{lark.literal(opening)} {lark.until(ANY_TEXT, closing)} {lark.rule(*alternatives)}")
    if not required:
        opening = lark.rule(*map(lark.literal, layout.answer_openings)) if layout.answer_openings else ""
        answer = lark.rule(ANY_TEXT, kind="terminal") if content is None else lark.rule(json_of(content))
        alternatives.append(f"{opening} {answer}")
    grammar.text = lark.text(" | ".join(alternatives))
    return grammar


def _arguments(lark: LarkWriter, syntax: CallSyntax, name: str, schema: Schema, grammar: ToolGrammar) -> str:
    grammar.argument_types[name] = {}
    if syntax.arguments is None:
        return lark.rule(json_of(schema))
    rules = ArgumentRules(lark, schema)
    if isinstance(syntax.arguments, QuotedArguments):
        rule = rules.quoted(syntax.arguments)
    else:
        rule, grammar.argument_types[name] = rules.tagged(syntax.arguments)
        rule = _or_blank_line(lark, syntax.arguments, rule, schema)
    grammar.unenforced[name] = rules.unenforced
    return rule


def _or_blank_line(lark: LarkWriter, style: TaggedArguments, rule: str, schema: Schema) -> str:
    """A template that joins arguments by line breaks writes one where there are none."""
    may_be_empty = not any(schema.get(key) for key in ("required", "$ref", "allOf", "anyOf", "oneOf"))
    return lark.rule(rule, string("\n")) if may_be_empty and style.before_string else rule
