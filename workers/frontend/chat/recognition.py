"""Which chat format a template has: the one whose calls it writes, with the white space that it gives them."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tandem.workers.chat_format import CALL_ID, CallSyntax, ChatFormat, QuotedArguments, TaggedArguments
from tandem.workers.frontend.chat.call_writer import quoted
from tandem.workers.frontend.chat.template import KEY, NAMES, VALUE, Template

_ATOM = re.compile(r"\{id\}|<[^<>\s]*>|\[[A-Z_/]+\]|\w+|\S")


def recognise(template: Template, formats: Sequence[ChatFormat]) -> ChatFormat | None:
    if template.shows_calls:
        return next(filter(None, (fit(each, template) for each in formats)), None)
    signed = [each for each in formats if each.signs and all(sign in template.source for sign in each.signs)]
    return max(signed, key=lambda each: len(each.signs), default=None)


def fit(chat_format: ChatFormat, template: Template) -> ChatFormat | None:
    """The format with the template's own white space, or None if the template writes calls in another way."""
    syntax, *others = chat_format.calls
    parallel = template.shows_parallel_calls and syntax.between is not None
    pattern = _group("open", syntax.open.lstrip()) + NAMES[0] + _call(syntax, named=True)
    if parallel:
        pattern += _group("between", syntax.between or "") + NAMES[1] + _call(syntax, named=False)
    pattern += _group("close", syntax.close, trailing=False)
    if not (match := re.search(pattern, template.sample(2 if parallel else 1))):
        return None
    texts = {name: re.sub(r"probeid0\d", CALL_ID, text) for name, text in match.groupdict().items()}
    texts["open"] = syntax.open.removesuffix(syntax.open.lstrip()) + texts["open"].lstrip()
    if isinstance(style := syntax.arguments, TaggedArguments):
        after = texts.pop("after_value")
        before = {"before_string" if style.before_string else "before_value": texts.pop("before_value")}
        syntax = replace(
            syntax, arguments=replace(style, before_key=texts.pop("before_key"), after_value=after, **before)
        )
    syntax = replace(syntax, **texts)  # type: ignore[arg-type]
    return replace(chat_format, calls=(syntax, *others)) if syntax.open.startswith(syntax.trigger or "") else None


def _call(syntax: CallSyntax, *, named: bool) -> str:
    """From the end of a name to the end of its arguments."""

    def part(name: str, text: str) -> str:
        return _group(name if named else None, text)

    head, style = part("after_name", syntax.after_name), syntax.arguments
    if isinstance(style, QuotedArguments):
        return head + re.escape(quoted({KEY: VALUE}, style.quote))
    if isinstance(style, TaggedArguments):
        before = part("before_value", style.before_string or style.before_value)
        return (
            head + part("before_key", style.before_key) + KEY + before + VALUE + part("after_value", style.after_value)
        )
    return head + rf'\{{\s*"{KEY}":\s*"{VALUE}"\s*\}}'


def _group(name: str | None, text: str, *, trailing: bool = True) -> str:
    """`text`, with any white space between its words and tags."""
    atoms = [r"probeid0\d" if atom == CALL_ID else re.escape(atom) for atom in _ATOM.findall(text)]
    body = "".join(rf"\s*{atom}" for atom in atoms) + r"\s*" * trailing
    return f"(?P<{name}>{body})" if name else body
