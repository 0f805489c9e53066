"""From a request's messages to turns that its template shows in full. What a template would drop is moved or merged."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from tandem.workers.chat_format import ChatFormat
from tandem.workers.errors import InvalidRequest, quote
from tandem.workers.frontend.chat.call_writer import arguments_of, write_calls
from tandem.workers.frontend.chat.template import Template, Turn, turn
from tandem.workers.request import Message, ToolCall

ROLES = ("system", "developer", "user", "assistant", "tool")
TOOL_PROMPT = """You can call these functions:
<tools>{tools}</tools>

To call functions, answer in exactly this format:
{example}

If no function is needed, or you have its result already, answer in plain text."""
# The wording matters: given a bare result, or invited to "call another function", SmolLM2 makes the same call again.
AFTER_RESULTS = (
    "Do not repeat that call. Tell me the result in a plain sentence, unless you need a different function first."
)
# Asked for a sentence where the grammar admits only JSON or a call, it makes the call.
AFTER_RESULTS_IN_JSON = (
    "Unless you need a different function first, convert the result to JSON. Begin your answer with {"
)
_EXAMPLE = ToolCall(id="abc123XYZ", name="function_name", arguments='{"argument_name": "value"}')


class TurnWriter:
    def __init__(self, template: Template, chat_format: ChatFormat, *, is_native: bool, thinks: bool) -> None:
        """Unless the format `is_native` to the template, tools, calls and results are all written as ordinary text."""
        self._template, self._format, self._thinks = template, chat_format, thinks
        self.passes_tools = is_native and template.tools_variable is not None
        self._passes_calls = is_native and template.shows_calls
        self._passes_results = is_native and template.shows_results

    def write(self, messages: Sequence[Message], tools: Sequence[Turn], *, in_json: bool = False) -> list[Turn]:
        for index, message in enumerate(messages):
            if message.role not in ROLES and not self._template.shows_role(message.role):
                text = f"the model's chat template does not show this role (got {quote(message.role)})"
                raise InvalidRequest(text, f"messages.{index}.role")
        turns = self._turns(messages, bool(tools), AFTER_RESULTS_IN_JSON if in_json else AFTER_RESULTS)
        if tools and not self.passes_tools:
            example = write_calls(self._format.calls[0], [_EXAMPLE])
            prompt = TOOL_PROMPT.format(tools=json.dumps(list(tools), ensure_ascii=False), example=example)
            has_system = turns[0]["role"] == "system"
            turns[:has_system] = [_joined([*turns[:has_system], turn("system", prompt)])]
        turns = self._place_system(turns)
        return turns if self._template.shows_repeated_roles else _merge_repeated_roles(turns)

    def _turns(self, messages: Sequence[Message], has_tools: bool, after: str) -> list[Turn]:
        last_ask = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
        turns: list[Turn] = []
        for index, message, results in _with_results(messages):
            if message.tool_calls:
                turns += self._exchange(index, message, results, after, is_current=index > last_ask)
            elif message.role != "tool":
                turns.append(self._text_turn(message))
            elif has_tools or not self._template.shows_role("tool"):
                turns += self._results(results, (), after)
            else:  # a client that writes calls into the text itself
                turns += (turn("tool", result.content) for result in results)
        return turns

    def _text_turn(self, message: Message) -> Turn:
        speaker = f"{message.name}: " if message.name and message.role == "user" else ""
        written = turn("system" if message.role == "developer" else message.role, speaker + message.content)
        if not (thought := message.reasoning_content):
            return written
        if self._template.takes_thought_as_part:
            parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message.content}]
            return turn(message.role, parts)
        return written | {"reasoning_content": thought, "thinking": thought}

    def _exchange(
        self, index: int, message: Message, results: list[Message], after: str, *, is_current: bool
    ) -> list[Turn]:
        """A turn with calls, and their results."""
        calls = message.tool_calls
        places = {call.id: place for place, call in enumerate(calls)}
        has_ids = len(places) == len(calls) and all(result.tool_call_id in places for result in results)
        if has_ids:
            results = sorted(results, key=lambda result: places[result.tool_call_id])  # most templates print no ids
        if not self._passes_calls:
            return [turn("assistant", self._as_text(message, is_current)), *self._results(results, calls, after)]
        written = self._text_turn(message)
        if message.content and message.reasoning_content and not self._template.takes_text_and_thought_with_calls:
            thought = f"{message.reasoning_content}\n\n{message.content}"
            written = turn("assistant", "", reasoning_content=thought, thinking=thought)
        shown = [self._call(call, f"messages.{index}.tool_calls.{place}") for place, call in enumerate(calls)]
        if self._template.shows_parallel_calls:
            return [written | {"tool_calls": shown}, *self._results(results, calls, after)]
        turns = []
        for place, call in enumerate(calls):
            if has_ids:
                own = [result for result in results if result.tool_call_id == call.id]
            else:
                own = results[place : place + 1] if place < len(calls) - 1 else results[place:]
            turns += [written | {"tool_calls": [shown[place]]}, *self._results(own, [call], after)]
            written = turn("assistant", "")
        return turns

    def _as_text(self, message: Message, is_current: bool) -> str:
        calls = [call.model_copy(update={"id": _short(call.id)}) for call in message.tool_calls]
        text = f"{message.content}\n{write_calls(self._format.calls[0], calls)}".lstrip("\n")
        if is_current and self._thinks and message.reasoning_content:  # as templates that write calls keep it
            opening, closing = self._format.thought
            return f"{opening.strip()}\n{message.reasoning_content}\n{closing}\n{text}"
        return text

    def _call(self, call: ToolCall, field: str) -> Turn:
        arguments = arguments_of(call)
        if arguments is None and self._format.calls[0].arguments:
            text = f"must be a JSON object, for this model's template to show them (got {quote(call.arguments)})"
            raise InvalidRequest(text, f"{field}.arguments")
        as_text = arguments is None or self._template.takes_argument_text
        function = {"name": call.name, "arguments": (call.arguments or "{}") if as_text else arguments}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _results(self, results: Sequence[Message], calls: Sequence[ToolCall], after: str) -> list[Turn]:
        if results and not self._passes_results:
            lines = "".join(f"The function returned: {result.content}\n" for result in results)
            return [turn("user", lines + after)]
        names = {call.id: call.name for call in calls}
        return [
            turn(
                "tool",
                each.content,
                tool_call_id=self._id(each.tool_call_id),
                name=names.get(each.tool_call_id, each.name),
            )
            for each in results
        ]

    def _id(self, call_id: str) -> str:
        return _short(call_id) if self._template.needs_short_ids else call_id

    def _place_system(self, turns: list[Turn]) -> list[Turn]:
        systems = [each for each in turns if each["role"] == "system"]
        if not systems or self._template.shows_every_system:
            return turns
        rest = [each for each in turns if each["role"] != "system"]
        asks = [index for index, each in enumerate(rest) if each["role"] == "user"]
        if not self._template.shows_system:
            place = asks[0] if asks else None
        elif self._template.shows_system_after_a_reply or (rest and rest[-1]["role"] == "user"):
            return [_joined(systems), *rest]
        else:
            place = asks[-1] if asks else None
        if place is None:
            return [_joined(systems) | {"role": "user"}, *rest]
        rest[place] = _joined([*systems, rest[place]])
        return rest


def _with_results(messages: Sequence[Message]) -> Iterator[tuple[int, Message, list[Message]]]:
    """Each message with its index. One with calls comes with their results; so does the first of results without."""
    index = 0
    while index < len(messages):
        message = messages[index]
        start = end = index + (message.role != "tool")
        while end < len(messages) and messages[end].role == "tool" and (message.tool_calls or message.role == "tool"):
            end += 1
        yield index, message, list(messages[start:end])
        index = end


def _merge_repeated_roles(turns: list[Turn]) -> list[Turn]:
    merged: list[Turn] = []
    for role, run in groupby(turns, key=lambda each: each["role"] if each.keys() == {"role", "content"} else None):
        same = list(run)
        is_text = all(isinstance(each["content"], str) for each in same)
        merged += [_joined(same)] if role in ("user", "assistant") and is_text else same
    return merged


def _joined(turns: Sequence[Turn]) -> Turn:
    return turns[-1] | {"content": "\n\n".join(each["content"] for each in turns)}


def _short(call_id: str) -> str:
    """Nine letters and digits, which is all that Mistral's templates take."""
    return call_id if re.fullmatch("[A-Za-z0-9]{9}", call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]
