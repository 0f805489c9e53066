"""The one validated request that every door builds. Fields mean what `inference.proto` says."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Field, ValidationError, model_validator

from tandem.workers import limits
from tandem.workers.errors import InvalidRequest, explain

INPUTS = ("prompt", "messages", "prompt_token_ids")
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
BadWord = Annotated[str, Field(min_length=1, max_length=limits.MAX_BAD_WORD_CHARS)]


def check_size(value: Any, most: int, what: str) -> Any:
    """For mappings, whose every entry pydantic would validate, and report, before it looks at their size."""
    if isinstance(value, Mapping) and len(value) > most:
        raise ValueError(f"must have at most {most} {what}, not {len(value)}")
    return value


FEW_BIASES = BeforeValidator(lambda value: check_size(value, limits.MAX_LOGIT_BIASES, "items"))


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_size(cls, fields: Any) -> Any:
        return check_size(fields, limits.MAX_FIELDS, "fields")


class Message(_Strict):
    role: str = Field(min_length=1, max_length=64)
    content: PromptText


class Processor(_Strict):
    """A processor as data: each worker rebuilds it from its own registry."""

    name: str = Field(min_length=1, max_length=128)
    params_json: str = Field(default="", max_length=limits.MAX_PARAMS_CHARS)


class Request(_Strict):
    """What a client asks for. All that can be checked without a model is checked here."""

    request_id: str = Field(default="", max_length=limits.MAX_REQUEST_ID_CHARS)

    prompt: PromptText | None = None
    messages: Several[Message] = Field(default=(), max_length=limits.MAX_MESSAGES)
    prompt_token_ids: Several[TokenId] = ()

    max_tokens: int | None = Field(default=None, ge=1, lt=2**32)
    min_tokens: Count = 0
    stop: Several[StopText] = Field(default=(), max_length=limits.MAX_STOPS)
    stop_token_ids: Several[TokenId] = Field(default=(), max_length=limits.MAX_STOP_TOKEN_IDS)
    ignore_eos: bool = False

    temperature: float | None = Field(default=None, ge=0, le=limits.MAX_TEMPERATURE)
    top_k: Count | None = None
    top_p: float | None = Field(default=None, gt=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    n: int = Field(default=1, ge=1, le=limits.MAX_CHOICES)
    logprobs: int | None = Field(default=None, ge=0, le=limits.MAX_LOGPROBS)

    repetition_penalty: float | None = Field(default=None, ge=1 / limits.MAX_PENALTY, le=limits.MAX_PENALTY)
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: Annotated[dict[TokenId, Bias], FEW_BIASES] = Field(default={}, max_length=limits.MAX_LOGIT_BIASES)
    bad_words: Several[BadWord] = Field(default=(), max_length=limits.MAX_BAD_WORDS)
    allowed_token_ids: Several[TokenId] = Field(default=(), max_length=limits.MAX_ALLOWED_TOKEN_IDS)

    json_schema: ConstraintText | None = None
    regex: ConstraintText | None = None
    grammar: ConstraintText | None = None
    allowed_texts: Several[ConstraintText] = Field(default=(), max_length=limits.MAX_ALLOWED_TEXTS)

    processors: Several[Processor] = Field(default=(), max_length=limits.MAX_PROCESSORS)

    draft_tokens: int | None = Field(default=None, ge=0, le=limits.MAX_DRAFT_TOKENS)
    prediction: str = Field(default="", max_length=limits.MAX_PREDICTION_CHARS)

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Validate `fields`, or raise `InvalidRequest` with the field, the value and the limit."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InvalidRequest(explain(error)) from None

    @property
    def constraint(self) -> str | None:
        """The name of the field that constrains the answer's form, if one does."""
        return next(iter(self.given(*CONSTRAINTS)), None)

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
            raise ValueError("prompt: must hold at least 1 character (got '')")
        if len(constraints) > 1:
            raise ValueError(f"set at most one of {', '.join(CONSTRAINTS)} (got {' and '.join(constraints)})")
        if constraints and (clashes := self.given("stop", "ignore_eos")):
            raise ValueError(f"{clashes[0]}: cannot be combined with {constraints[0]}, which decides the end")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens: must be at most max_tokens, {self.max_tokens} (got {self.min_tokens})")
        for name, size, limit in (
            ("messages", sum(len(message.content) for message in self.messages), limits.MAX_PROMPT_CHARS),
            ("allowed_texts", sum(map(len, self.allowed_texts)), limits.MAX_CONSTRAINT_CHARS),
        ):
            if size > limit:
                raise ValueError(f"{name}: must hold at most {limit} characters in all (got {size})")
        return self
