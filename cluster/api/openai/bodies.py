"""The bodies of OpenAI's requests, with Tandem's own fields beside OpenAI's. `Request` checks the ranges."""

import uuid
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_origin

from pydantic import AliasChoices, BeforeValidator, Field, PrivateAttr, create_model, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from tandem.cluster.api.http import bodies as http
from tandem.cluster.api.http.bodies import Echoed, Json, Names, Part
from tandem.cluster.api.openai import dialects
from tandem.cluster.api.openai.dialects import Alias, ChatDialects, Dialects
from tandem.cluster.request_builder import build_request, joined_text, parse_request
from tandem.workers import limits
from tandem.workers.errors import InvalidRequest
from tandem.workers.fields import plain_type
from tandem.workers.request import (
    CONSTRAINTS,
    FEW_BIASES,
    INPUTS,
    TEMPLATE_FIELDS,
    TOOL_FIELDS,
    Request,
    ToolName,
    check_size,
)

# They concern billing, storage or the provider's caches, so they cannot change an answer.
HARMLESS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
)
# Not supported, except with the value that asks for nothing.
NEUTRAL = {
    "best_of": (1,),
    "reasoning_effort": ("none",),
    "suffix": ("",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}

_OFF = {"frequency_penalty": 0, "presence_penalty": 0, "skip_special_tokens": True, "grammar": ""}

Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]


class TextPart(Echoed):
    type: Literal["text"]
    text: str


def _join_parts(content: Any) -> Any:
    try:
        return joined_text(content, "") if isinstance(content, list) else content
    except InvalidRequest as error:
        raise ValueError(error.detail) from None


Text = Annotated[str, BeforeValidator(_join_parts, json_schema_input_type=str | list[TextPart])]


class CalledFunction(Echoed):
    name: ToolName
    arguments: str


class ToolCall(Echoed):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: str = ""
    reasoning_content: str = Field(default="", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Many[ToolCall] = Field(default=[], max_length=limits.MAX_TOOLS)
    tool_call_id: str = ""
    refusal: str = ""
    audio: None = None
    function_call: None = None


class Function(Part):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = Field(default=False, description="Refuse the request if a part of the schema cannot be enforced.")


class Tool(Part):
    type: Literal["function"]
    function: Function


class AllowedTools(Part):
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


class ToolChoice(Part):
    mode: Literal["auto", "required", "none", "one"] = "auto"
    tools: Many[Tool] = Field(default=[], max_length=limits.MAX_TOOLS)


class _AllowedToolsChoice(Part):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class NamedSchema(Part):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = Field(default=True, description="The answer fits the schema either way.")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    bare: Json | None = Field(default=None, alias="schema", description="llama.cpp's form; `json_schema` comes first.")

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "text" and self.bare is not None:
            raise ValueError("schema goes with the type 'json_object' or 'json_schema'")
        if (self.json_schema is None and self.bare is None) if self.type == "json_schema" else self.json_schema:
            raise ValueError("json_schema goes with the type 'json_schema', and only with it")
        return self

    @property
    def definition(self) -> Json:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.bare is None else self.bare


class StreamOptions(Part):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(default=False, description="The counts so far, in every chunk.")
    include_obfuscation: Literal[False] = False


class Prediction(Part):
    type: Literal["content"] = "content"
    content: Text


def _or_bare(field: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {field: value} if isinstance(value, str) else value)


class NamedProcessor(Part):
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
_ChatFields: Any = create_model("_ChatFields", __base__=Part, **_of_chat)
_RequestFields: Any = create_model("_RequestFields", __base__=http.Body, **_shared)


class Body(_RequestFields, Dialects, http.Body):
    """What chat and plain completions share: every field of `Request`, and here those that differ or are added."""

    harmless = HARMLESS | dialects.HARMLESS
    neutral = NEUTRAL | dialects.NEUTRAL
    hints = dict.fromkeys(("functions", "function_call"), "use tools and tool_choice") | dialects.HINTS
    renamed: ClassVar[frozenset[str]] = frozenset({"prompt", "messages", "logprobs", "prediction", *TOOL_FIELDS})
    id_prefix: ClassVar[str]

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    return_token_ids: bool = Field(default=False, description="Add `token_ids` and `prompt_token_ids` to the reply.")
    echo: bool = False

    stop: Annotated[Many[str], BeforeValidator(_listed, json_schema_input_type=str | list[str])] = []
    n: int = Field(default=1, ge=1, le=limits.MAX_CHOICES)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=limits.MAX_LOGPROBS)
    logit_bias: Annotated[dict[int, float], BeforeValidator(dialects.bias_pairs), FEW_BIASES] = {}
    prediction: Annotated[Prediction, _or_bare("content")] | None = None
    json_schema: dict[str, Any] | str | None = None
    processors: Annotated[Many[Annotated[NamedProcessor, _or_bare("name")]], BeforeValidator(_list_of_processors)] = []

    _names: Names = PrivateAttr({})  # of the fields that the client gave under another server's name

    @cached_property
    def reply_id(self) -> str:
        return self.request_id or f"{self.id_prefix}-{uuid.uuid4().hex}"

    @model_validator(mode="after")
    def _resolve_aliases(self) -> Self:
        for theirs, ours, value in self.aliases():
            if value is None or (ours in self.model_fields_set and (theirs, value) == ("n_predict", -1)):
                continue
            if ours in self.model_fields_set and getattr(self, ours) not in (value, ""):
                raise InvalidRequest(f"differs from {self._names.get(ours, ours)}, which means the same", theirs)
            setattr(self, ours, value)
            self._names[ours] = theirs
        return self

    def requests(self, names: Names, defaults: Mapping[str, Any] = {}) -> list[Request]:
        """One for each prompt. `defaults` are fields of `Request`, for those that the body leaves out."""
        found: Names = {}
        fields = self.request_fields(found) | {"request_id": self.reply_id}
        fields |= {name: value for name, value in defaults.items() if name not in (*self.model_fields_set, *found)}
        names |= found | {"prompt_token_ids": "prompt"}
        return self._build(fields, names)

    def known_echo(self, request: Request) -> str | None:
        """The text that goes before the answer to one of its requests, or None if that is its tokens, decoded."""
        return ""

    def request_fields(self, names: Names | None = None) -> Json:
        """The fields of `Request`, but for a prompt, as `parse_request` takes them."""
        names = {} if names is None else names
        names |= self._names
        fields = self.model_dump(include=set(self.model_fields_set & Request.model_fields.keys() - self.renamed))
        fields["prediction"] = self.prediction and self.prediction.content
        # Many clients send these by default, and an engine that does not honour the field can still obey them.
        for name, off in _OFF.items():
            fields[name] = None if fields.get(name) == off else fields.get(name)
        if self.top_k == -1:
            fields["top_k"] = 0
        if self.response_format.type != "text":
            if clash := next((name for name in CONSTRAINTS if fields.get(name) not in (None, [])), None):
                raise InvalidRequest("cannot be combined with response_format", names.get(clash, clash))
            fields["json_schema"], names["json_schema"] = self.response_format.definition, "response_format"
        self.add_processors(fields, names)
        return fields

    @abstractmethod
    def _build(self, fields: Json, names: Names) -> list[Request]: ...


class ChatBody(Body, _ChatFields, ChatDialects):
    id_prefix = "chatcmpl"
    model_config = {
        "json_schema_extra": {"examples": [{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}]}
    }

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

    def aliases(self) -> Iterator[Alias]:
        yield from (*super().aliases(), *self.chat_aliases())
        yield "n_probs", "logprobs", bool(self.n_probs) or None
        yield "n_probs", "top_logprobs", self.n_probs or None

    def request_fields(self, names: Names | None = None) -> Json:
        names = {} if names is None else names
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("needs logprobs to be true", "top_logprobs")
        sizes = {self.max_tokens, self.max_completion_tokens} - {None, -1}
        if len(sizes) > 1:
            raise InvalidRequest("differs from max_tokens, which is its older name; set one", "max_completion_tokens")
        fields = super().request_fields(names) | {"messages": list(map(_message, self.messages))} | self._tool_fields()
        fields |= {"max_tokens": next(iter(sizes), None), "logprobs": self.top_logprobs if self.logprobs else None}
        if self.documents:
            fields["chat_template_kwargs"] = {"documents": self.documents, **(self.chat_template_kwargs or {})}
        if self.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        if "tool_choice" in self.model_fields_set:
            names["allowed_tools"] = "tool_choice"
        return fields

    def _build(self, fields: Json, names: Names) -> list[Request]:
        if self.tools and not fields["grammar"]:
            names["grammar"] = "tools"
        return [parse_request(fields)]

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
    fields = message.model_dump(exclude_unset=True, exclude={"tool_calls", "refusal"}) | {"tool_calls": calls}
    if message.refusal:
        fields["content"] = "\n".join(filter(None, (message.content, message.refusal)))
    return fields


def _list_of_prompts(prompt: Any) -> Any:
    is_one = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and isinstance(prompt[0], int))
    return [prompt] if is_one else prompt


class CompletionBody(Body):
    id_prefix = "cmpl"

    prompt: Annotated[
        Many[str | Many[int]],
        Field(min_length=1, max_length=limits.MAX_CHOICES),
        BeforeValidator(_list_of_prompts, json_schema_input_type=str | list[int] | list[str] | list[list[int]]),
    ]
    max_tokens: int = 16

    def aliases(self) -> Iterator[Alias]:
        yield from super().aliases()
        yield "n_probs", "logprobs", self.n_probs or None

    def known_echo(self, request: Request) -> str | None:
        return "" if not self.echo else None if request.truncate_prompt_tokens else request.prompt

    def request_fields(self, names: Names | None = None) -> Json:
        names = {} if names is None else names
        if len(self.prompt) > 1 and len(self.prompt) * self.n > limits.MAX_CHOICES:
            raise InvalidRequest(
                f"times the number of prompts must be at most {limits.MAX_CHOICES} (got {len(self.prompt) * self.n})",
                "n",
            )
        fields = super().request_fields(names)
        fields |= {"max_tokens": None if self.max_tokens == -1 else self.max_tokens, "logprobs": self.logprobs}
        if self.echo and (self.logprobs is not None or self.max_tokens == 0):
            fields["prompt_logprobs"] = max(self.logprobs or 0, self.prompt_logprobs or 0)
            names |= {"prompt_logprobs": "echo"} if self.prompt_logprobs is None else {}
        return fields

    def _build(self, fields: Json, names: Names) -> list[Request]:
        """The requests share their other fields here, but each is checked and sent to a worker with a copy."""
        first, others = build_request(self.prompt[0], fields), self.prompt[1:]
        if others and (size := len(self.prompt) * len(to_json(fields))) > limits.MAX_MESSAGE_BYTES:
            raise InvalidRequest(
                f"the other fields count once for each prompt, and must be at most {limits.MAX_MESSAGE_BYTES} bytes "
                f"in all (got {size}): send fewer prompts",
                "prompt",
            )
        alone = (build_request(prompt, {}) for prompt in others)
        return [first, *(first.model_copy(update={name: getattr(each, name) for name in INPUTS}) for each in alone)]
