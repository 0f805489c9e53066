"""The one validated request that every API builds. Fields mean what `inference.proto` says.

The HTTP body, the clients' options, the flags and the lines of a batch all follow from `Request`.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Field, ValidationError, model_validator

from tandem.workers import limits
from tandem.workers.chat_format import NAME_CHARS
from tandem.workers.errors import FieldError, invalid, quote
from tandem.workers.fields import FlagGroup

INPUTS = ("prompt", "messages", "prompt_token_ids")
TOKENIZER_FIELDS = ("add_special_tokens", "truncate_prompt_tokens")
TEMPLATE_FIELDS = ("chat_template_kwargs", "reasoning_effort", "continue_final_message", "add_generation_prompt")
TOOL_FIELDS = ("tools", "tool_choice", "allowed_tools", "parallel_tool_calls")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
CONSTRAINTS = ("json_schema", "regex", "grammar", "allowed_texts")

Item = TypeVar("Item")
Several = Annotated[tuple[Item, ...], FailFast()]  # else each of a million bad items gets an error of its own
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**32)]
Penalty = Annotated[float, Field(ge=-limits.MAX_PENALTY, le=limits.MAX_PENALTY)]
Bias = Annotated[float, Field(ge=-limits.MAX_LOGIT_BIAS, le=limits.MAX_LOGIT_BIAS)]
PromptText = Annotated[str, Field(max_length=limits.MAX_PROMPT_CHARS)]
ConstraintText = Annotated[str, Field(max_length=limits.MAX_CONSTRAINT_CHARS)]
StopText = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_CHARS)]
ToolName = Annotated[str, Field(pattern=f"^[{NAME_CHARS}]{{1,128}}$")]
CallId = Annotated[str, Field(max_length=limits.MAX_REQUEST_ID_CHARS)]
BadWord = Annotated[str, Field(min_length=1, max_length=limits.MAX_BAD_WORD_CHARS)]


def check_size(value: Any, most: int, what: str) -> Any:
    """For mappings, whose every entry pydantic would validate, and report, before it looks at their size."""
    if isinstance(value, Mapping) and len(value) > most:
        raise ValueError(f"must have at most {most} {what}, not {len(value)}")
    return value


FEW_BIASES = BeforeValidator(lambda value: check_size(value, limits.MAX_LOGIT_BIASES, "items"))
_stops, _sampling, _rules, _speculation = map(FlagGroup, ("Where to stop", "Sampling", "Rules", "Speculation"))
_prompt, _chat = FlagGroup("Prompt"), FlagGroup("Conversation")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_size(cls, fields: Any) -> Any:
        return check_size(fields, limits.MAX_FIELDS, "fields")


class Tool(_Strict):
    """A function that the model may call."""

    name: ToolName
    description: PromptText = ""
    parameters_json: PromptText = ""
    strict: bool = False


class ToolCall(_Strict):
    """A call in an answer or in an earlier turn. In a stream, more of the call at `index`."""

    id: CallId = ""
    name: ToolName = ""
    arguments: PromptText = ""
    index: Count = 0


class Message(_Strict):
    role: str = Field(min_length=1, max_length=64)
    content: PromptText = ""
    reasoning_content: PromptText = ""
    tool_calls: Several[ToolCall] = Field(default=(), max_length=limits.MAX_TOOLS)
    tool_call_id: CallId = ""
    name: str = Field(default="", max_length=limits.MAX_REQUEST_ID_CHARS)

    @property
    def size(self) -> int:
        return len(self.content) + len(self.reasoning_content) + sum(len(call.arguments) for call in self.tool_calls)

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        for name in ("tool_calls", "reasoning_content"):
            if getattr(self, name) and self.role != "assistant":
                raise FieldError(f"only an assistant's message can have this (got the role {quote(self.role)})", name)
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise FieldError("only an assistant's message can be without it", "content")
        if not all(call.name for call in self.tool_calls):
            raise FieldError("each needs a name", "tool_calls")
        return self


class Processor(_Strict):
    """A processor as data: each worker rebuilds it from its own registry."""

    name: str = Field(min_length=1, max_length=128)
    params_json: str = Field(default="", max_length=limits.MAX_PARAMS_CHARS)


class Request(_Strict):
    """What a client asks for. All that can be checked without a model is checked here."""

    request_id: str = Field(default="", max_length=limits.MAX_REQUEST_ID_CHARS)
    model: str | None = _prompt(
        None, "The model to ask. Unset: the server's default.", metavar="NAME", max_length=limits.MAX_MODEL_CHARS
    )

    prompt: PromptText | None = None
    messages: Several[Message] = Field(default=(), max_length=limits.MAX_MESSAGES)
    prompt_token_ids: Several[TokenId] = ()

    add_special_tokens: bool | None = _prompt(
        None, "Add the start token. Unset: only to a raw prompt.", "--add-special-tokens/--no-add-special-tokens"
    )
    truncate_prompt_tokens: int | None = _prompt(
        None, "Keep only so many of its last tokens; -1 is as many as fit.", "--truncate-prompt-tokens", ge=-1, lt=2**32
    )
    cache_salt: str = _prompt(
        "", "Share cached prefixes only under the same salt.", max_length=limits.MAX_CACHE_SALT_CHARS
    )

    tools: Several[Tool] = _chat(
        (), "A tool, or a list of them.", "--tool", metavar="JSON|@FILE", max_length=limits.MAX_TOOLS
    )
    tool_choice: ToolName | None = _chat(None, "auto, none, required, or the tool to call.", metavar="CHOICE")
    allowed_tools: Several[ToolName] = _chat((), "Call only these of the tools.", max_length=limits.MAX_TOOLS)
    parallel_tool_calls: bool | None = _chat(
        None, "Allow several calls in a turn.", "--parallel-tool-calls/--no-parallel-tool-calls"
    )
    reasoning_effort: str | None = _chat(None, f"{', '.join(EFFORTS)}. Unset: the template's.", metavar="LEVEL")
    thinking_budget: Count | None = _chat(None, "Close the thought after this many tokens.")
    chat_template_kwargs: str | None = _chat(
        None, "Variables for the chat template.", metavar="JSON|@FILE", max_length=limits.MAX_PARAMS_CHARS
    )
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    max_tokens: int | None = _stops(
        None, "Most tokens. Unset: until the end token or the context's end.", ge=0, lt=2**32
    )
    min_tokens: Count = _stops(0, "Fewest tokens.")
    stop: Several[StopText] = _stops((), "End before this text.", max_length=limits.MAX_STOPS)
    stop_token_ids: Several[TokenId] = _stops((), "A further end token.", max_length=limits.MAX_STOP_TOKEN_IDS)
    ignore_eos: bool = _stops(False, "Go on past the end token.")
    include_stop_str_in_output: bool = _stops(False, "Keep the stop string in the text.")
    skip_special_tokens: bool | None = _stops(
        None, "Leave special tokens out of the text. Unset: yes.", "--skip-special-tokens/--no-skip-special-tokens"
    )

    temperature: float | None = _sampling(
        None, "0 is greedy. Unset: the model's.", "--temperature", "-t", ge=0, le=limits.MAX_TEMPERATURE
    )
    top_k: Count | None = _sampling(None, "Keep this many of the likeliest tokens.")
    top_p: float | None = _sampling(None, "Keep the likeliest tokens up to this mass.", gt=0, le=1)
    min_p: float | None = _sampling(None, "Drop tokens below this share of the likeliest.", ge=0, le=1)
    seed: int | None = _sampling(None, "Fix the answer's tokens.", ge=-(2**63), lt=2**63)
    n: int = Field(default=1, ge=1, le=limits.MAX_CHOICES)
    logprobs: int | None = Field(default=None, ge=0, le=limits.MAX_LOGPROBS)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=limits.MAX_LOGPROBS)

    repetition_penalty: float | None = _sampling(
        None, "Over prompt and answer; 1 is off.", ge=1 / limits.MAX_PENALTY, le=limits.MAX_PENALTY
    )
    frequency_penalty: Penalty | None = _sampling(None, "For each time a token was in the answer.")
    presence_penalty: Penalty | None = _sampling(None, "For a token that was in the answer.")
    logit_bias: Annotated[dict[TokenId, Bias], FEW_BIASES] = _rules(
        {}, "Add to a token's logit.", metavar="ID=BIAS", max_length=limits.MAX_LOGIT_BIASES
    )
    bad_words: Several[BadWord] = _rules((), "Ban a word or a phrase.", max_length=limits.MAX_BAD_WORDS)
    allowed_token_ids: Several[TokenId] = _rules(
        (), "Allow only these tokens.", max_length=limits.MAX_ALLOWED_TOKEN_IDS
    )

    json_schema: ConstraintText | None = _rules(None, "Answer in JSON of this schema.", metavar="JSON|@FILE")
    regex: ConstraintText | None = _rules(None, "Answer with a match of this expression.")
    grammar: ConstraintText | None = _rules(None, "Answer in this Lark or GBNF grammar.", metavar="TEXT|@FILE")
    allowed_texts: Several[ConstraintText] = _rules(
        (), "Answer with one of these texts.", max_length=limits.MAX_ALLOWED_TEXTS
    )

    processors: Several[Processor] = _rules(
        (), "One of `tandem processors`.", "--processor", "-p", metavar="NAME[=JSON]", max_length=limits.MAX_PROCESSORS
    )

    draft_tokens: int | None = _speculation(
        None, "Most proposals a step; 0 is off. Unset: adaptive.", ge=0, le=limits.MAX_DRAFT_TOKENS
    )
    prediction: str = _speculation(
        "", "What the answer should resemble.", metavar="TEXT|@FILE", max_length=limits.MAX_PREDICTION_CHARS
    )

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Validate `fields`, or raise `InvalidRequest` with the field, the value and the limit."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise invalid(error) from None

    @property
    def constraint(self) -> str | None:
        """The name of the field that constrains the answer's form, if one does."""
        return next(iter(self.given(*CONSTRAINTS)), None)

    @property
    def callable_tools(self) -> list[str]:
        """The names of those that the answer may call."""
        if self.tool_choice not in (None, "auto", "required"):
            return [] if self.tool_choice == "none" else [self.tool_choice]
        return [tool.name for tool in self.tools if not self.allowed_tools or tool.name in self.allowed_tools]

    def given(self, *names: str) -> list[str]:
        """Those of `names` (by default, of all fields) that differ from their defaults."""
        fields = type(self).model_fields
        return [name for name in names or fields if getattr(self, name) != fields[name].default]

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        inputs, constraints = self.given(*INPUTS), self.given(*CONSTRAINTS)
        if len(inputs) != 1:
            raise ValueError(f"set exactly one of {', '.join(INPUTS)} (got {' and '.join(inputs) or 'none'})")
        if self.prompt == "":
            raise FieldError("must hold at least 1 character (got '')", "prompt")
        if self.truncate_prompt_tokens == 0:
            raise FieldError("must be -1 or at least 1 (got 0)", "truncate_prompt_tokens")
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise FieldError("must be at least 1, unless the prompt is scored or echoed (got 0)", "max_tokens")
        if len(constraints) > 1:
            raise ValueError(f"set at most one of {', '.join(CONSTRAINTS)} (got {' and '.join(constraints)})")
        if constraints and self.ignore_eos:
            raise FieldError(f"cannot be combined with {constraints[0]}, which decides the end", "ignore_eos")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise FieldError(f"must be at most max_tokens, {self.max_tokens} (got {self.min_tokens})", "min_tokens")
        for name, size, limit in (
            ("messages", sum(message.size for message in self.messages), limits.MAX_PROMPT_CHARS),
            (
                "tools",
                sum(len(tool.description + tool.parameters_json) for tool in self.tools),
                limits.MAX_PROMPT_CHARS,
            ),
            ("allowed_texts", sum(map(len, self.allowed_texts)), limits.MAX_CONSTRAINT_CHARS),
        ):
            if size > limit:
                raise FieldError(f"must hold at most {limit} characters in all (got {size})", name)
        return self

    @model_validator(mode="after")
    def _check_conversation(self) -> Self:
        if not self.messages and (given := self.given(*TEMPLATE_FIELDS, *TOOL_FIELDS, "thinking_budget")):
            raise FieldError("needs messages, as a prompt is continued without the chat template", given[0])
        if self.reasoning_effort not in (None, *EFFORTS):
            text = f"must be one of {', '.join(EFFORTS)} (got {quote(self.reasoning_effort)})"
            raise FieldError(text, "reasoning_effort")
        if self.continue_final_message and self.add_generation_prompt:
            raise FieldError("cannot be combined with continue_final_message", "add_generation_prompt")
        if self.continue_final_message and self.messages[-1].tool_calls:
            raise FieldError("cannot continue a message that has tool_calls", "continue_final_message")
        names = [tool.name for tool in self.tools]
        if twice := [name for place, name in enumerate(names) if name in names[:place]]:
            raise FieldError(f"each needs a name of its own (got {quote(twice[0])} twice)", "tools")
        named = [] if self.tool_choice in (None, "auto", "none", "required") else [self.tool_choice]
        for field, chosen in (("tool_choice", named), ("allowed_tools", self.allowed_tools)):
            if unknown := [name for name in chosen if name not in names]:
                raise FieldError(f"{quote(unknown[0])} is not among the tools, {quote(names)}", field)
        if self.tool_choice == "required" and not names:
            raise FieldError("'required' needs at least one tool (got none)", "tool_choice")
        if self.callable_tools and (clashes := self.given("regex", "grammar", "allowed_texts", "ignore_eos")):
            raise FieldError("cannot be combined with tools, whose grammar decides the answer's form", clashes[0])
        return self
