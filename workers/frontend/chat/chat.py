"""A model's template and chat format together: from a conversation to its prompt, and to the layout of its answer."""

from collections.abc import Iterator
from dataclasses import astuple, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from tandem.workers.chat_format import AnswerLayout, ChatFormat
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.errors import InvalidRequest, StartupError, one_line, quote
from tandem.workers.frontend.chat import response_template
from tandem.workers.frontend.chat.formats import TANDEM, format_named, known_formats
from tandem.workers.frontend.chat.recognition import fit, recognise
from tandem.workers.frontend.chat.template import Template
from tandem.workers.frontend.chat.tools import shown_tools
from tandem.workers.frontend.chat.turns import TurnWriter
from tandem.workers.processors.strict_json import read_json
from tandem.workers.request import CONSTRAINTS, Request

# Templates that take a level know these three.
_LEVELS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}


class Chat:
    def __init__(self, model_info: ModelInfo, format_name: str | None = None, template_file: str | None = None) -> None:
        self._model_name, tokenizer = model_info.name, model_info.tokenizer
        self.template = Template(tokenizer, _read_template(template_file) if template_file else None)
        if template_file and (fault := self.template.fault()):
            raise StartupError(f"chat_template {quote(template_file)} cannot show a user's message: {fault}")
        found, is_native, is_declared = _choose(self.template, format_name, _response_template(tokenizer))
        added = {token.content: i for i, token in tokenizer.backend_tokenizer.get_added_tokens_decoder().items()}
        self.format = found
        self.thinks = is_declared or any(
            marker.strip() in self.template.source or (bool(format_name) and marker.strip() in added)
            for marker in found.thought
        )
        texts = list(_texts(astuple(found)[1:-1]))
        self._markers = {
            token: name
            for name, token in added.items()
            if name.strip() and token < model_info.vocab_size and any(name in text for text in texts)
        }
        self._writer = TurnWriter(self.template, found, is_native=is_native, thinks=self.thinks)

    def describe(self) -> str:
        if not self.template.source:
            return "none: the model has no chat template"
        return self.format.name + (", with reasoning" if self.thinks else "")

    def render(self, request: Request, now: datetime | None = None) -> tuple[str, AnswerLayout | None]:
        """The prompt, and a layout unless the answer can only be plain text. Its `tools` are still to be filled in."""
        if not self.template.source:
            raise InvalidRequest(
                f"model {quote(self._model_name)} has no chat template; send a prompt instead", "messages"
            )
        prompt, is_open, may_open = self._prompt(request, now)
        chat_format, continues = self.format, request.continue_final_message
        is_constrained = bool(request.constraint or any(each.name in CONSTRAINTS for each in request.processors))
        calls = chat_format.calls if request.callable_tools else ()
        if is_constrained and request.tool_choice in (None, "auto"):  # a JSON answer could start as such a call does
            calls = tuple(each for each in calls if not each.open.startswith("{")) or calls
        has_thought = is_open or may_open
        openings = () if continues and not is_open else chat_format.answer_openings
        if not (has_thought or calls or openings):
            return prompt, None
        return prompt, AnswerLayout(
            markers=self._markers,
            thought=chat_format.thought if has_thought else None,
            thought_is_open=is_open,
            thinking_budget=(0 if request.reasoning_effort == "none" else request.thinking_budget)
            if has_thought
            else None,
            answer_openings=openings,
            preamble=chat_format.preamble if openings else None,
            text_is_constrained=is_constrained,
            calls=calls,
        )

    def _prompt(self, request: Request, now: datetime | None) -> tuple[str, bool, bool]:
        """With whether it leaves a thought open, and whether the model may open one."""
        messages, (opening, closing) = request.messages, self.format.thought
        last, continues = messages[-1], request.continue_final_message
        # A last turn without text is continued from the template's own start of a turn.
        starts_over = continues and last.role == "assistant" and not last.content and len(messages) > 1
        if starts_over:
            messages, continues = messages[:-1], False
        tools = shown_tools(request, complete=not self.template.takes_bare_tools) if request.callable_tools else []
        prompt = self.template.render(
            self._writer.write(messages, tools, in_json=request.json_schema is not None),
            tools if self._writer.passes_tools else (),
            add_generation_prompt=(not continues and request.add_generation_prompt is not False) or starts_over,
            continue_final_message=continues,
            **self._variables(request) | self.template.clock(now),
        )
        try:
            prompt.encode()
        except UnicodeEncodeError:  # JSON text can spell one, as in an earlier call's arguments
            raise InvalidRequest("must not hold half of a surrogate pair", "messages") from None
        is_closed = prompt.rstrip().endswith(closing) and not self.format.answer_openings
        if starts_over and last.reasoning_content and (is_closed or not self.thinks):
            cause = "thinking is off; set reasoning_effort" if self.thinks else "this model does not think"
            raise InvalidRequest(
                f"the thought cannot be continued: {cause}", f"messages.{len(messages)}.reasoning_content"
            )
        if not self.thinks:
            return prompt, False, False
        if continues:
            tail = prompt[-len(last.content) - len(opening) - 2 :]
            return prompt, tail.rfind(opening.strip()) > tail.rfind(closing), False
        is_open = prompt.rstrip().endswith(opening.strip())
        if starts_over and last.reasoning_content:
            return prompt + ("" if is_open else opening) + last.reasoning_content, True, False
        if is_open and request.reasoning_effort == "none":  # a template without a switch
            return prompt + closing, False, False
        return prompt, is_open, not (is_open or is_closed)

    def _variables(self, request: Request) -> dict[str, Any]:
        try:
            if not isinstance(given := read_json(request.chat_template_kwargs or "{}"), dict):
                raise ValueError(f"must be a JSON object (got {quote(given)})")
        except ValueError as error:
            raise InvalidRequest(str(error), "chat_template_kwargs") from None
        self.template.check_variables(given)
        if (effort := request.reasoning_effort) is None:
            return given
        thinks = effort != "none"
        level = self.template.effort(effort, _LEVELS.get(effort, "high"))
        return {
            "enable_thinking": thinks,
            "thinking": thinks,
            **({"reasoning_effort": level} if level else {}),
            **given,
        }


def _choose(template: Template, name: str | None, spec: dict[str, Any] | None) -> tuple[ChatFormat, bool, bool]:
    """The format; whether the template's own way of showing tools suits it; whether its thought is declared."""
    if name:
        named = format_named(name)
        fitted = fit(named, template) if template.shows_calls else None
        is_native = fitted is not None or (not template.shows_calls and named is not TANDEM)
        return fitted or named, is_native, named.thought != TANDEM.thought
    found = recognise(template, known_formats())
    own = spec and response_template.format_of(spec)
    if own and not (found and template.shows_calls):  # a known format that fits the template parses the same calls
        found = fit(own, template) if template.shows_calls else own
    chosen = found or TANDEM
    if spec and (thought := response_template.thought_markers(spec)):
        is_known = all(theirs.strip() in ours for theirs, ours in zip(thought, chosen.thought, strict=True))
        return chosen if is_known else replace(chosen, thought=thought), found is not None, True
    return chosen, found is not None, False


def _response_template(tokenizer: Any) -> dict[str, Any] | None:
    if not (spec := getattr(tokenizer, "response_template", None)):
        return None
    try:
        tokenizer.get_response_parser(prefix="")
    except (ValueError, TypeError) as error:
        raise StartupError(f"the tokenizer's response_template is not valid: {one_line(error)}") from None
    return dict(spec)


def _read_template(name: str) -> str:
    try:
        source = Path(name).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise StartupError(f"chat_template {quote(name)} cannot be read: {cause}") from None
    return source or " "  # an empty file must not mean the model's own template


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _texts(item)
