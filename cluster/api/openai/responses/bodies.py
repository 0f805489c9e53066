"""The body of a request for a response, and the `Request` that it stands for."""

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
from tandem.workers.request import CallId, ToolName, check_size

LOGPROBS, ENCRYPTED = "message.output_text.logprobs", "reasoning.encrypted_content"
_STATELESS = "Tandem stores nothing, so send the whole conversation in input, with the output of earlier responses"
_HOSTED = "Tandem runs no tool itself, so declare a tool of type 'function' and run it in the client"
_SHARED = shared_fields()
_SharedFields: Any = with_fields(Body, _SHARED)


class TextPart(Echoed):
    type: Literal["input_text", "output_text"]
    text: str


class RefusalPart(Echoed):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ThoughtPart(Echoed):
    text: str


_Parts = Many[Annotated[TextPart | RefusalPart, by_type(TextPart, RefusalPart, hint="Tandem reads only text")]]
Content = Annotated[
    _Parts,
    BeforeValidator(
        lambda value: [{"type": "input_text", "text": value}] if isinstance(value, str) else value,
        json_schema_input_type=str | list[TextPart],
    ),
]


def _joined(parts: Any) -> str:
    return "\n".join(part.text for part in parts)


class MessageItem(Echoed):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def add_to(self, conversation: Conversation, path: str) -> None:
        conversation.add_text(path, self.role, _joined(self.content))


class ReasoningItem(Echoed):
    type: Literal["reasoning"]
    content: Many[ThoughtPart] = []
    summary: Many[ThoughtPart] = []
    encrypted_content: str = ""

    def add_to(self, conversation: Conversation, path: str) -> None:
        thought = _joined(self.content) or _joined(self.summary)
        if self.encrypted_content and not thought:
            thought = unpack_thought(self.encrypted_content, f"{path}.encrypted_content")
        conversation.add_thought(path, thought)


class CallItem(Echoed):
    type: Literal["function_call"]
    call_id: CallId
    name: ToolName
    arguments: str

    def add_to(self, conversation: Conversation, path: str) -> None:
        conversation.add_call(path, self.call_id, self.name, self.arguments)


class ResultItem(Echoed):
    type: Literal["function_call_output"]
    call_id: CallId
    output: Content

    def add_to(self, conversation: Conversation, path: str) -> None:
        conversation.add_result(path, self.call_id, _joined(self.output))


InputItem = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    by_type(MessageItem, ReasoningItem, CallItem, ResultItem, hint=_HOSTED, hints={"item_reference": _STATELESS}),
]


class FunctionTool(Part):
    type: Literal["function"]
    name: ToolName
    description: str = ""
    parameters: Json = {}
    strict: bool = Field(default=False, description="Refuse the request if a part of the schema cannot be enforced.")
    output_schema: Json = Field(default={}, exclude=True, description="Not shown to the model.")
    defer_loading: Literal[False] = Field(default=False, exclude=True)
    allowed_callers: Many[Literal["direct"]] = Field(default=[], exclude=True)


class NamedTool(Echoed):
    type: Literal["function"]
    name: ToolName


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Many[NamedTool] = Field(min_length=1, max_length=limits.MAX_TOOLS)


class Mode(Part):
    """Stands for a `tool_choice` that is a bare word."""

    type: Literal["auto", "required", "none"]


def _as_mode(choice: Any) -> Any:
    if isinstance(choice, str) and choice not in ("auto", "required", "none"):
        raise ValueError("must be 'auto', 'required', 'none' or {'type': 'function', 'name': ...}")
    return {"type": choice} if isinstance(choice, str) else choice


class PlainFormat(Part):
    type: Literal["text", "json_object"]


class SchemaFormat(Part):
    type: Literal["json_schema"]
    name: str = ""
    description: str = ""
    definition: Json = Field(alias="schema")
    strict: bool = Field(default=True, description="The answer fits the schema either way.")


class TextOptions(Part):
    format: Annotated[PlainFormat | SchemaFormat, by_type(PlainFormat, SchemaFormat)] = PlainFormat(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(Part):
    effort: str | None = None
    summary: Literal["auto", "concise", "detailed"] | None = Field(default=None, description="The whole thought comes.")
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class CountBody(_SharedFields, Body):
    """All that decides the prompt."""

    # They concern billing, storage, the provider's caches or its own tools.
    harmless = (
        *("user", "store", "service_tier", "safety_identifier", "stream_options", "max_tool_calls"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )
    neutral = {"background": (False,), "truncation": ("disabled",), "context_management": ([],)}
    hints = {
        "previous_response_id": _STATELESS,
        "conversation": _STATELESS,
        "prompt": "Tandem stores no prompts, so send the text in instructions and input",
        "background": "ask for a stream, or use `tandem batch`",
        "truncation": "leave the oldest items out in the client",
        "context_management": "leave the oldest items out in the client",
        "messages": "this API calls them input",
        "max_tokens": "this API calls it max_output_tokens",
        "response_format": "this API calls it text.format",
        "reasoning_effort": "this API calls it reasoning.effort",
    }

    input: Annotated[
        Many[InputItem],
        Field(min_length=1),
        BeforeValidator(
            lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value,
            json_schema_input_type=str | list[InputItem],
        ),
    ]
    instructions: str | None = None
    tools: Many[Annotated[FunctionTool, by_type(FunctionTool, hint=_HOSTED)]] = Field(
        default=[], max_length=limits.MAX_TOOLS
    )
    tool_choice: Annotated[
        Mode | NamedTool | AllowedTools,
        by_type(Mode, NamedTool, AllowedTools, hint=_HOSTED),
        BeforeValidator(
            _as_mode, json_schema_input_type=Literal["auto", "required", "none"] | NamedTool | AllowedTools
        ),
    ] = Mode(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = ReasoningOptions()

    def request_fields(self, names: Names) -> Json:
        names |= {"reasoning_effort": "reasoning.effort", "allowed_tools": "tool_choice"}
        conversation = Conversation("input", names)
        if self.instructions:
            conversation.add_text("instructions", "system", self.instructions)
        for index, item in enumerate(self.input):
            item.add_to(conversation, f"input.{index}")
        fields = {name: getattr(self, name) for name in _SHARED}
        if (form := self.text.format).type != "text":
            schema = form.definition if isinstance(form, SchemaFormat) else {"type": "object"}
            constrain(fields, names, schema, "text.format")
        own = {"messages": conversation.messages(), "reasoning_effort": self.reasoning.effort}
        return fields | own | self._tool_fields(names)

    def _tool_fields(self, names: Names) -> Json:
        names |= {f"tools.{index}.parameters_json": f"tools.{index}.parameters" for index in range(len(self.tools))}
        if self.tools and self.grammar is None:
            names["grammar"] = "tools"
        fields = {
            "tools": [tool.model_dump(exclude_unset=True) for tool in self.tools],
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        match self.tool_choice:
            case NamedTool(name=name):
                return fields | {"tool_choice": "required", "allowed_tools": [name], "parallel_tool_calls": False}
            case AllowedTools(mode=mode, tools=tools):
                return fields | {"tool_choice": mode, "allowed_tools": [tool.name for tool in tools]}
        return fields | {"tool_choice": self.tool_choice.type}


class ResponseBody(CountBody):
    max_output_tokens: int | None = Field(default=None, ge=1)
    stream: bool = False
    include: Many[str] = Field(default=[], description=f"{LOGPROBS} and {ENCRYPTED} add to the reply.")
    top_logprobs: int = Field(default=0, ge=0, le=limits.MAX_LOGPROBS)
    metadata: Annotated[
        dict[str, str], BeforeValidator(lambda value: check_size(value, limits.MAX_FIELDS, "items"))
    ] = {}
    return_token_ids: bool = Field(default=False, description="Add `token_ids` to the response.")

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or LOGPROBS in self.include

    def request_fields(self, names: Names) -> Json:
        names |= {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs" if self.top_logprobs else "include"}
        return super().request_fields(names) | {
            "request_id": self.request_id or f"resp_{uuid.uuid4().hex}",
            "max_tokens": self.max_output_tokens,
            "logprobs": self.top_logprobs if self.wants_logprobs else None,
        }
