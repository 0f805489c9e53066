"""Generated from `Request` by `make protos`. Do not edit."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from pydantic import BaseModel

from tandem.workers.request import Tool


class Options(TypedDict, total=False):
    """The fields of a request, as `inference.proto` defines them. `None` leaves a field unset."""

    request_id: str | None
    model: str | None
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    cache_salt: str | None
    tools: Sequence[Tool | Mapping[str, Any]] | None
    tool_choice: str | None
    allowed_tools: Sequence[str] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    thinking_budget: int | None
    chat_template_kwargs: str | Mapping[str, Any] | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    n: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    bad_words: Sequence[str] | None
    allowed_token_ids: Sequence[int] | None
    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    grammar: str | None
    allowed_texts: Sequence[str] | None
    processors: Mapping[str, Mapping[str, Any] | BaseModel] | Sequence[str | Mapping[str, Any]] | None
    draft_tokens: int | None
    prediction: str | None
