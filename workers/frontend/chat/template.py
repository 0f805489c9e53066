"""A model's Jinja chat template, and what it can show. That is found out by rendering small conversations."""

import inspect
import re
import string
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from tandem.workers.checkpoint.hf_types import PreTrainedTokenizerBase
from tandem.workers.errors import InvalidRequest, one_line, quote

Turn = dict[str, Any]

NAMES, KEY, VALUE = ("probe_one", "probe_two"), "probe_key", "probe_value"
_TEXT = "probe text"
_SHORT_IDS, _LONG_IDS = ("probeid01", "probeid02"), ("call_probe_long_01", "call_probe_long_02")
_BARE_TOOL = {"type": "function", "function": {"name": NAMES[0]}}
_SCHEMA = {"type": "object", "properties": {KEY: {"type": "string", "description": "?"}}, "required": [KEY]}
_TOOLS = [{"type": "function", "function": {"name": n, "description": _TEXT, "parameters": _SCHEMA}} for n in NAMES]

# transformers passes a template only plain data, so a fixed time is a table of directives, which this macro applies.
_TIME = "tandem_time"
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set fixed = namespace(text=part) %}"
    "{% for directive, value in tandem_time %}{% set fixed.text = fixed.text.replace(directive, value) %}{% endfor %}"
    "{{ '' if loop.first else '%' }}{{ fixed.text }}{% endfor %}{% endmacro %}\n"
)


def turn(role: str, content: Any, **more: Any) -> Turn:
    return {"role": role, "content": content, **more}


_ASK, _REPLY = turn("user", "?"), turn("assistant", "!")


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, source: str | None = None) -> None:
        """`source` replaces the tokenizer's own."""
        self._tokenizer, self._override = tokenizer, source
        own = source or tokenizer.chat_template or ""
        self.source: str = "\n".join(own.values()) if isinstance(own, dict) else own
        self._defaults: dict[str, Any] = {"add_generation_prompt": True}
        if not self._try([_ASK]) and self._try([_ASK], tools=[]):  # it loops over its tools, even if there are none
            self._defaults["tools"] = []
        self.shows_role = lru_cache(maxsize=16)(self._shows_role)

    def render(self, turns: Sequence[Turn], tools: Sequence[Turn] = (), **variables: Any) -> str:
        if tools:
            variables[self.tools_variable or "tools"] = list(tools)
        try:
            return self._apply(turns, variables)
        except Exception as error:  # a template refuses a conversation by raising any exception
            raise InvalidRequest(f"the model's chat template refuses them: {quote(str(error))}", "messages") from None

    def clock(self, now: datetime | None) -> dict[str, Any]:
        """The variable with which `strftime_now` gives that time, and not the present one."""
        if now is None or "strftime_now" not in self.source:
            return {}
        directives = {*(f"%{letter}" for letter in string.ascii_letters), *re.findall("%[-_0^#][A-Za-z]", self.source)}
        return {_TIME: [[directive, now.strftime(directive)] for directive in directives]}

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        """A client sets the template's variables, and never an argument of the renderer, such as the template."""
        arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        for name in variables:
            if name in arguments or name in ("messages", "conversations", "self", _TIME) or not name.isidentifier():
                raise InvalidRequest(f"{quote(name)} is not a variable that a request may set", "chat_template_kwargs")

    @cached_property
    def tools_variable(self) -> str | None:
        """The variable through which it shows tools, if any."""
        return next((name for name in ("tools", "xml_tools") if _TEXT in self._try([_ASK], **{name: _TOOLS})), None)

    @cached_property
    def takes_bare_tools(self) -> bool:
        return NAMES[0] in self._try([_ASK], **{self.tools_variable or "tools": [_BARE_TOOL]})

    @cached_property
    def takes_argument_text(self) -> bool:
        """Whether it wants a call's arguments as JSON text, and not as an object."""
        return VALUE not in self._try_calls(1, _SHORT_IDS, as_text=False) and VALUE in self._try_calls(
            1, _SHORT_IDS, True
        )

    @cached_property
    def needs_short_ids(self) -> bool:
        return self.shows_calls and not self._try_calls(1, _LONG_IDS, self.takes_argument_text)

    @cached_property
    def shows_calls(self) -> bool:
        return VALUE in self.sample(1)

    @cached_property
    def shows_parallel_calls(self) -> bool:
        return self.sample(2).count(VALUE) == 2

    @cached_property
    def shows_results(self) -> bool:
        return "probe result" in self.sample(1)

    @cached_property
    def takes_text_and_thought_with_calls(self) -> bool:
        both = {"content": _TEXT, "reasoning_content": _TEXT, "thinking": _TEXT}
        return bool(self._try_calls(1, _SHORT_IDS, self.takes_argument_text, **both))

    @cached_property
    def takes_thought_as_part(self) -> bool:
        parts = [{"type": "thinking", "thinking": _TEXT}, {"type": "text", "text": "!"}]
        text = self._try([_ASK, turn("assistant", parts), _ASK])
        return _TEXT in text and "'thinking'" not in text and '"thinking"' not in text

    @cached_property
    def shows_system(self) -> bool:
        return _TEXT in self._try([turn("system", _TEXT), _ASK])

    @cached_property
    def shows_system_after_a_reply(self) -> bool:
        """Some put it in the last message, and only if that is a user's."""
        return _TEXT in self._try([turn("system", _TEXT), _ASK, _REPLY], add_generation_prompt=False)

    @cached_property
    def shows_every_system(self) -> bool:
        system = turn("system", _TEXT)
        return self._try([system, system, _ASK, _REPLY, system, _ASK]).count(_TEXT) == 3

    @cached_property
    def shows_repeated_roles(self) -> bool:
        ask, reply = turn("user", _TEXT), turn("assistant", _TEXT)
        return self._try([ask, ask, reply, reply, ask]).count(_TEXT) == 5

    def effort(self, asked: str, nearest: str) -> str | None:
        """The level to pass: the one asked for, unless the template raises on it, or just prints whatever it gets."""
        if asked != nearest and (f'"{asked}"' in self.source or f"'{asked}'" in self.source):
            return asked if self._try([_ASK], reasoning_effort=asked) else None
        return next((level for level in (nearest, "high") if self._try([_ASK], reasoning_effort=level)), None)

    def fault(self) -> str | None:
        """Why it cannot show even one message."""
        try:
            return None if _TEXT in self._apply([turn("user", _TEXT)], {}) else "its output lacks the message"
        except Exception as error:  # as in `render`
            return one_line(error)

    def sample(self, calls: int) -> str:
        """A conversation with that many calls and their results, or "" if the template refuses it."""
        return self._try_calls(calls, _SHORT_IDS, self.takes_argument_text)

    def _shows_role(self, role: str) -> bool:
        return any(_TEXT in self._try([*before, turn(role, _TEXT)]) for before in ([_ASK], [_ASK, _REPLY], []))

    def _try_calls(self, count: int, ids: Sequence[str], as_text: bool, **fields: Any) -> str:
        arguments = f'{{"{KEY}": "{VALUE}"}}' if as_text else {KEY: VALUE}
        pairs = list(zip(ids, NAMES, strict=True))[:count]
        calls = [{"id": i, "type": "function", "function": {"name": name, "arguments": arguments}} for i, name in pairs]
        results = [turn("tool", "probe result", tool_call_id=i, name=name) for i, name in pairs]
        return self._try([_ASK, turn("assistant", "", tool_calls=calls) | fields, *results], tools=_TOOLS)

    def _try(self, turns: Sequence[Turn], **variables: Any) -> str:
        try:
            return self._apply(turns, variables)
        except Exception:  # as in `render`
            return ""

    def _apply(self, turns: Sequence[Turn], variables: Mapping[str, Any]) -> str:
        options = {**self._defaults, **variables, "chat_template": self._override, "tokenize": False}
        if _TIME in variables:
            source = self._tokenizer.get_chat_template(self._override, options.get("tools"))
            options["chat_template"] = _FIXED_CLOCK + source
        return str(self._tokenizer.apply_chat_template(list(turns), **options))
