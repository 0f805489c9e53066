"""The bodies of OpenAI's requests, with Tandem's own fields beside OpenAI's. `Request` checks the ranges."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_origin

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    model_validator,
)
from pydantic.fields import FieldInfo

from tandem.cluster.api.openai.errors import Unsupported
from tandem.cluster.request_builder import joined_text
from tandem.workers import limits
from tandem.workers.errors import InvalidRequest, explain, invalid, quote
from tandem.workers.fields import plain_type
from tandem.workers.request import FEW_BIASES, INPUTS, TEMPLATE_FIELDS, TOOL_FIELDS, Request, ToolName, check_size

# They concern billing, storage or the provider's caches, so they cannot change an answer.
HARMLESS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
)
# Not supported, except with the value that asks for nothing.
NEUTRAL = {"best_of": 1, "reasoning_effort": "none", "suffix": "", "modalities": ["text"], "verbosity": "medium"}

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, fields: Any) -> Any:
        check_size(fields, limits.MAX_FIELDS, "fields")
        return {key: value for key, value in fields.items() if value is not None} if type(fields) is dict else fields


class _Echoed(_Part):
    """Clients send an earlier answer back with whatever their SDK added to it."""

    model_config = ConfigDict(extra="ignore")


class TextPart(_Echoed):
    type: Literal["text"]
    text: str


def _join_parts(content: Any) -> Any:
    try:
        return joined_text(content, "") if isinstance(content, list) else content
    except InvalidRequest as error:
        raise ValueError(error.detail) from None


Text = Annotated[str, BeforeValidator(_join_parts, json_schema_input_type=str | list[TextPart])]


class CalledFunction(_Echoed):
    name: ToolName
    arguments: str


class ToolCall(_Echoed):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(_Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: str = ""
    reasoning_content: str = Field(default="", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Many[ToolCall] = Field(default=[], max_length=limits.MAX_TOOLS)
    tool_call_id: str = ""
    audio: None = None
    function_call: None = None


class Function(_Part):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = Field(default=False, description="Refuse the request if a part of the schema cannot be enforced.")


class Tool(_Part):
    type: Literal["function"]
    function: Function


class AllowedTools(_Part):
    mode: Literal["auto", "required"]
    tools: Many[Tool] = Field(min_length=1, max_length=limits.MAX_TOOLS)


def _as_allowed_tools(choice: Any) -> Any:
    """Each of OpenAI's forms as one: a mode, and perhaps the tools that it is narrowed to."""
    if choice in ("auto", "required", "none"):
        return {"mode": choice}
    if isinstance(choice, dict) and choice.get("type") == "function":
        return {"mode": "one", "tools": [choice]}
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        return dict(_AllowedToolsChoice.model_validate(choice).allowed_tools)
    raise ValueError("must be 'auto', 'required', 'none' or {'type': 'function', 'function': {'name': ...}}")


class ToolChoice(_Part):
    mode: Literal["auto", "required", "none", "one"] = "auto"
    tools: Many[Tool] = Field(default=[], max_length=limits.MAX_TOOLS)


class _AllowedToolsChoice(_Part):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class NamedSchema(_Part):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = Field(default=True, description="The answer fits the schema either way.")


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type 'json_schema', and only with it")
        return self


class StreamOptions(_Part):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(default=False, description="The counts so far, in every chunk.")
    include_obfuscation: Literal[False] = False


class Prediction(_Part):
    type: Literal["content"] = "content"
    content: Text


def _or_bare(field: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {field: value} if isinstance(value, str) else value)


class NamedProcessor(_Part):
    name: str
    params: dict[str, Any] = {}


def _list_of_processors(value: Any) -> Any:
    check_size(value, limits.MAX_PROCESSORS, "items")
    return [{"name": name, "params": params} for name, params in value.items()] if isinstance(value, dict) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _body_field(field: FieldInfo) -> tuple[Any, Any]:
    """Without its limits: `Request` checks them, after the body's other names for a field are resolved."""
    kind = plain_type(field.annotation)
    if get_origin(kind) is list:
        return kind, Field(default=[], fail_fast=True)
    return kind | None if field.default is None else kind, field.default


_CHAT_FIELDS = (*TEMPLATE_FIELDS, "thinking_budget")
_NOT_SHARED = (*INPUTS, *TOOL_FIELDS, *_CHAT_FIELDS)
_shared: dict[str, Any] = {
    name: _body_field(each) for name, each in Request.model_fields.items() if name not in _NOT_SHARED
}
_of_chat: dict[str, Any] = {name: _body_field(Request.model_fields[name]) for name in _CHAT_FIELDS}
_ChatFields: Any = create_model("_ChatFields", __base__=_Part, **_of_chat)
_RequestFields: Any = create_model("_RequestFields", __base__=_Part, **_shared)


class Body(_RequestFields, _Part):
    """What chat and plain completions share: every field of `Request`, and here those that differ or are added."""

    renamed: ClassVar[frozenset[str]] = frozenset({"prompt", "messages", "logprobs", "prediction", *TOOL_FIELDS})

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    return_token_ids: bool = Field(default=False, description="Add `token_ids` to each choice.")

    stop: Annotated[Many[str], BeforeValidator(_listed, json_schema_input_type=str | list[str])] = []
    n: int = Field(default=1, ge=1, le=limits.MAX_CHOICES)
    logit_bias: Annotated[dict[int, float], FEW_BIASES] = {}
    prediction: Annotated[Prediction, _or_bare("content")] | None = None
    json_schema: dict[str, Any] | str | None = None
    processors: Annotated[Many[Annotated[NamedProcessor, _or_bare("name")]], BeforeValidator(_list_of_processors)] = []

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            fault = error.errors()[0]
            if fault["loc"] or fault["type"] == "value_error":
                raise invalid(error) from None
            raise InvalidRequest(f"the body must be a JSON object: {explain(error)}") from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_the_unsupported(cls, fields: Any) -> Any:
        if type(fields) is not dict:
            return fields
        for name, value in fields.items():
            if not (name in cls.model_fields or name in HARMLESS or value is None or value == NEUTRAL.get(name)):
                hint = "; use tools and tool_choice" if name in ("functions", "function_call") else ""
                shown = name if name.isidentifier() and len(name) < 80 else quote(name)
                raise Unsupported(f"this parameter is not supported{hint} (got {quote(value)})", shown)
        return {name: value for name, value in fields.items() if name in cls.model_fields}

    def request_fields(self) -> dict[str, Any]:
        """The fields of `Request`, but for its input, as `parse_request` takes them."""
        fields = self.model_dump(include=set(self.model_fields_set & Request.model_fields.keys() - self.renamed))
        fields["prediction"] = self.prediction and self.prediction.content
        if self.response_format.type != "text":
            if clash := next((name for name in ("json_schema", "regex", "grammar") if name in fields), None):
                raise InvalidRequest("cannot be combined with response_format", clash)
            named = self.response_format.json_schema
            fields["json_schema"] = named.definition if named else {"type": "object"}
        # Many clients send these by default, and an engine that does not honour the field can still obey them.
        for name in ("frequency_penalty", "presence_penalty"):
            fields[name] = fields.get(name) or None
        return fields


class ChatBody(Body, _ChatFields):
    chat_template_kwargs: dict[str, Any] | None = None
    messages: Many[ChatMessage] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=limits.MAX_LOGPROBS)
    tools: Many[Tool] = Field(default=[], max_length=limits.MAX_TOOLS)
    tool_choice: Annotated[
        ToolChoice,
        BeforeValidator(
            _as_allowed_tools, json_schema_input_type=Literal["auto", "required", "none"] | Tool | _AllowedToolsChoice
        ),
    ] = Field(default_factory=ToolChoice)
    parallel_tool_calls: bool = True

    def request_fields(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("needs logprobs to be true", "top_logprobs")
        sizes = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(sizes) > 1:
            raise InvalidRequest("differs from max_tokens, which is its older name; set one", "max_completion_tokens")
        own = {"max_tokens": next(iter(sizes), None), "logprobs": self.top_logprobs if self.logprobs else None}
        return super().request_fields() | own | {"messages": list(map(_message, self.messages))} | self._tool_fields()

    def _tool_fields(self) -> dict[str, Any]:
        mode = self.tool_choice.mode
        return {
            "tools": [tool.function.model_dump(exclude_unset=True) for tool in self.tools],
            "tool_choice": "required" if mode == "one" else mode,
            "allowed_tools": [tool.function.name for tool in self.tool_choice.tools],
            "parallel_tool_calls": self.parallel_tool_calls and mode != "one",
        }


def _message(message: ChatMessage) -> dict[str, Any]:
    calls = [{"id": call.id, **dict(call.function)} for call in message.tool_calls]
    return message.model_dump(exclude_unset=True, exclude={"tool_calls"}) | {"tool_calls": calls}


def _list_of_prompts(prompt: Any) -> Any:
    is_one = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
    return [prompt] if is_one else prompt


class CompletionBody(Body):
    prompt: Annotated[
        Many[str | Many[int]],
        Field(min_length=1, max_length=limits.MAX_CHOICES),
        BeforeValidator(_list_of_prompts, json_schema_input_type=str | list[int] | list[str] | list[list[int]]),
    ]
    max_tokens: int = 16
    echo: bool = False

    def request_fields(self) -> dict[str, Any]:
        if self.echo and self.logprobs is not None:
            raise InvalidRequest("cannot be combined with logprobs, which Tandem does not give for a prompt", "echo")
        if len(self.prompt) > 1 and len(self.prompt) * self.n > limits.MAX_CHOICES:
            raise InvalidRequest(
                f"times the number of prompts must be at most {limits.MAX_CHOICES} (got {len(self.prompt) * self.n})",
                "n",
            )
        return super().request_fields() | {"max_tokens": self.max_tokens, "logprobs": self.logprobs}
