"""The body of a request for a message, and the `Request` that it stands for."""

import uuid
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tandem.cluster.api.http.bodies import (
    Body,
    Echoed,
    Json,
    Many,
    Names,
    Part,
    by_type,
    constrain,
    shared_fields,
    with_fields,
)
from tandem.cluster.api.http.conversation import Conversation, unpack_thought
from tandem.workers import limits
from tandem.workers.errors import InvalidRequest
from tandem.workers.request import CallId, ToolName

_ONLY_TEXT = "Tandem reads only text"
_HOSTED = "Tandem has no tools of its own, so declare a tool with an input_schema and run it in the client"
_SHARED = shared_fields("stop", "thinking_budget", "continue_final_message", "add_generation_prompt")
_SharedFields: Any = with_fields(Body, _SHARED)


def _or_text(blocks: Any) -> BeforeValidator:
    return BeforeValidator(
        lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value,
        json_schema_input_type=str | blocks,
    )


class TextBlock(Echoed):
    type: Literal["text"]
    text: str


Text = Annotated[Many[Annotated[TextBlock, by_type(TextBlock, hint=_ONLY_TEXT)]], _or_text(list[TextBlock])]


def _joined(blocks: Any) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, TextBlock))


class ThinkingBlock(Echoed):
    type: Literal["thinking"]
    thinking: str
    signature: str = Field(default="", description="Read only if `thinking` is empty.")


class ToolUseBlock(Echoed):
    type: Literal["tool_use"]
    id: CallId
    name: ToolName
    input: Json


class ToolResultBlock(Echoed):
    type: Literal["tool_result"]
    tool_use_id: CallId
    content: Text = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    @property
    def text(self) -> str:
        """No chat template has a mark for a failure, so the text says it."""
        return ("Error: " if self.is_error or self.status == "failed" else "") + _joined(self.content)


Block = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    by_type(
        *(TextBlock, ThinkingBlock, ToolUseBlock, ToolResultBlock),
        hint=_ONLY_TEXT,
        hints={"redacted_thinking": "Tandem cannot read another provider's thought, so leave it out"},
    ),
]
_ROLES = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class InputMessage(Echoed):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], _or_text(list[Block])]

    def add_to(self, conversation: Conversation, path: str) -> None:
        """In the order that templates take: results, thought, text, calls."""
        calls = []
        for index, block in enumerate(self.content):
            where = f"{path}.content.{index}"
            if (role := _ROLES.get(block.type, self.role)) != self.role:
                raise InvalidRequest(f"a {block.type} block needs the role {role!r} (got {self.role!r})", where)
            if isinstance(block, ToolResultBlock):
                conversation.add_result(where, block.tool_use_id, block.text)
            elif isinstance(block, ThinkingBlock):
                is_packed = block.signature and not block.thinking
                thought = unpack_thought(block.signature, f"{where}.signature") if is_packed else block.thinking
                conversation.add_thought(path, thought)
            elif isinstance(block, ToolUseBlock):
                calls.append((where, block.id, block.name, block.input))
        if not self.content or any(isinstance(block, TextBlock) for block in self.content):
            conversation.add_text(path, self.role, _joined(self.content))
        for call in calls:
            conversation.add_call(*call)


class Tool(Part):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: Json
    strict: bool = Field(default=False, description="Refuse the request if a part of the schema cannot be enforced.")
    cache_control: Any = None
    eager_input_streaming: bool = True
    defer_loading: Literal[False] = False
    allowed_callers: Many[Literal["direct"]] = []


class Mode(Part):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class NamedTool(Part):
    type: Literal["tool"]
    name: ToolName
    disable_parallel_tool_use: bool = Field(default=True, description="There is one call either way.")


class Thinking(Part):
    type: Literal["adaptive", "disabled"]
    display: Literal["summarized", "omitted"] = "summarized"


class BudgetedThinking(Part):
    type: Literal["enabled"]
    budget_tokens: int
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Part):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Part):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountBody(_SharedFields, Body):
    """All that decides the prompt."""

    # They concern billing, or the provider's caches and machines.
    harmless = ("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics")
    neutral = {
        "mcp_servers": ([],),
        "context_management": ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    }
    hints = {
        "thread": "Tandem stores nothing, so send the whole conversation in messages",
        "mcp_servers": _HOSTED,
        "container": _HOSTED,
        "context_management": "leave the oldest messages out in the client",
        "output_format": "its name is now output_config.format",
        "stop": "this API calls it stop_sequences",
    }

    messages: Many[InputMessage] = Field(min_length=1)
    system: Text = []
    tools: Many[Annotated[Tool, by_type(Tool, hint=_HOSTED)]] = Field(default=[], max_length=limits.MAX_TOOLS)
    tool_choice: Annotated[Mode | NamedTool, by_type(Mode, NamedTool)] = Mode(type="auto")
    thinking: Annotated[Thinking | BudgetedThinking, by_type(Thinking, BudgetedThinking)] | None = None
    output_config: OutputConfig = OutputConfig()

    def request_fields(self, names: Names) -> Json:
        names["thinking_budget"] = "thinking.budget_tokens"
        conversation = Conversation("messages", names)
        if system := _joined(self.system):
            conversation.add_text("system", "system", system)
        for index, message in enumerate(self.messages):
            message.add_to(conversation, f"messages.{index}")
        messages = conversation.messages()
        is_prefilled = messages[-1]["role"] == "assistant"
        if is_prefilled and messages[-1]["tool_calls"]:
            last = f"messages.{len(self.messages) - 1}"
            raise InvalidRequest("has tool_use blocks, so a message with their tool_result must follow it", last)
        fields = {name: getattr(self, name) for name in _SHARED}
        if form := self.output_config.format:
            if is_prefilled and messages[-1]["content"]:
                raise InvalidRequest("cannot be combined with a prefilled last turn", "output_config.format")
            constrain(fields, names, form.definition, "output_config.format")
        own = {"messages": messages, "continue_final_message": is_prefilled}
        return fields | own | self._thinking_fields() | self._tool_fields(names)

    def _thinking_fields(self) -> Json:
        thinking, effort = self.thinking, self.output_config.effort
        if thinking is None:
            return {"reasoning_effort": effort}
        return {
            "reasoning_effort": "none" if thinking.type == "disabled" else effort or "medium",
            "thinking_budget": thinking.budget_tokens if isinstance(thinking, BudgetedThinking) else None,
        }

    def _tool_fields(self, names: Names) -> Json:
        names |= {f"tools.{index}.parameters_json": f"tools.{index}.input_schema" for index in range(len(self.tools))}
        names["allowed_tools"] = "tool_choice.name"
        if self.tools and self.grammar is None:
            names["grammar"] = "tools"
        tools = [
            {"name": tool.name, "description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}
            for tool in self.tools
        ]
        if isinstance(choice := self.tool_choice, NamedTool):
            chosen: Json = {"tool_choice": "required", "allowed_tools": [choice.name], "parallel_tool_calls": False}
        else:
            mode = "required" if choice.type == "any" else choice.type
            chosen = {"tool_choice": mode, "parallel_tool_calls": not choice.disable_parallel_tool_use}
        return {"tools": tools, **chosen}


class MessageBody(CountBody):
    max_tokens: int
    stop_sequences: Many[str] = []
    stream: bool = False
    return_token_ids: bool = Field(default=False, description="Add `token_ids` to the message.")

    def request_fields(self, names: Names) -> Json:
        names |= {"stop": "stop_sequences", "prompt_logprobs": "max_tokens"}
        return super().request_fields(names) | {
            "request_id": self.request_id or f"msg_{uuid.uuid4().hex}",
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            # 0 asks to fill the cache and to answer nothing, which an engine does only for a prompt that it scores.
            "prompt_logprobs": 0 if self.max_tokens == 0 else None,
        }
