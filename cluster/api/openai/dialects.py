"""What clients of vLLM, llama.cpp and Ollama add to a completion's body. `docs/migrating.md` lists it for users."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from tandem.cluster.api.http.bodies import Json, Names, Part
from tandem.workers import limits

Alias = tuple[str, str, Any]  # the client's name, ours, and the value

# They steer caches, slots, scheduling or diagnostics, or tune something that is refused below unless it is off.
HARMLESS = frozenset(
    {"cache_prompt", "id_slot", "n_cache_reuse", "n_keep", "n_discard", "backend_sampling", "reasoning_control"}
    | {"timings_per_token", "return_progress", "sse_ping_interval", "verbose", "keep_alive", "priority"}
    | {"speculative.n_max", "speculative.n_min", "speculative.p_min", "guided_decoding_backend"}
    | {"spaces_between_special_tokens", "mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold"}
    | {"adaptive_decay"}
)
_SAMPLERS = ["top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("use_beam_search", "post_sampling_probs", "grammar_lazy"), (False,)),
    **dict.fromkeys(("length_penalty", "typical_p", "tfs_z"), (1,)),
    **dict.fromkeys(("mirostat", "dynatemp_range", "xtc_probability", "n_indent"), (0,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (-1, 0)),
    **dict.fromkeys(("lora", "response_fields", "grammar_triggers", "preserved_tokens", "logits_processors"), ([],)),
    **dict.fromkeys(("vllm_xargs", "mm_processor_kwargs"), ({},)),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
    "samplers": (["dry", *_SAMPLERS], ["penalties", "dry", "top_n_sigma", *_SAMPLERS]),
}
HINTS = {
    **dict.fromkeys(("logits_processors", "vllm_xargs"), "name an installed plugin in processors"),
    **dict.fromkeys(("use_beam_search", "best_of"), "ask for n choices with logprobs, and pick one"),
    "chat_template": "start the server with --chat-template",
    "lora": "merge the adapter into the model",
    "samplers": "the order is fixed: processors, temperature, top_k, top_p, min_p",
    "options": "put temperature, seed and the like in the body itself",
}
_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


class StructuredOutputs(Part):
    schema_: Json | str | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = None
    json_object: bool = False
    disable_fallback: bool = False
    disable_any_whitespace: Literal[False] = False
    disable_additional_properties: Literal[False] = False

    def aliases(self) -> Iterator[Alias]:
        yield "structured_outputs.json", "json_schema", self.schema_
        yield "structured_outputs.json_object", "json_schema", {"type": "object"} if self.json_object else None
        yield "structured_outputs.regex", "regex", self.regex
        yield "structured_outputs.choice", "allowed_texts", self.choice
        yield "structured_outputs.grammar", "grammar", self.grammar


class Dialects(Part):
    """For both kinds of completion."""

    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    guided_grammar: str | None = None
    return_tokens_as_token_ids: bool = Field(default=False, description="In logprobs, write a token as token_id:ID.")

    n_predict: int | None = None
    n_cmpl: int | None = Field(default=None, ge=1, le=limits.MAX_CHOICES)
    n_probs: int = Field(default=0, ge=0, le=limits.MAX_LOGPROBS)
    return_tokens: bool = False
    repeat_penalty: float | None = Field(default=None, ge=1 / limits.MAX_PENALTY, le=limits.MAX_PENALTY)
    repeat_last_n: int = Field(default=-1, ge=-1, lt=2**32, description="The penalties' window. -1: all. 0: none.")
    dry_multiplier: float = Field(default=0, ge=0, le=limits.MAX_PENALTY)
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int = Field(default=-1, ge=-1, lt=2**32)
    dry_sequence_breakers: list[str] | None = Field(default=None, fail_fast=True)

    def aliases(self) -> Iterator[Alias]:
        """Other names for fields of the body. A value of None is unset."""
        yield from self.structured_outputs.aliases()
        yield "guided_json", "json_schema", self.guided_json
        yield "guided_regex", "regex", self.guided_regex
        yield "guided_choice", "allowed_texts", self.guided_choice
        yield "guided_grammar", "grammar", self.guided_grammar
        yield "n_predict", "max_tokens", self.n_predict
        yield "n_cmpl", "n", self.n_cmpl
        yield "return_tokens", "return_token_ids", self.return_tokens or None
        yield "repeat_penalty", "repetition_penalty", self.repeat_penalty

    def add_processors(self, fields: Json, names: Names) -> None:
        """Turn llama.cpp's windowed penalties and DRY into processors, among the `fields` of a request."""
        added: list[tuple[str, str, Json]] = []
        for name, off in zip(_PENALTIES, (1, 0, 0), strict=True):
            if self.repeat_last_n >= 0 and (penalty := fields.get(name) or off) != off:
                fields[name] = off or None  # an unset repetition_penalty would be the model's
                if self.repeat_last_n:
                    added.append((names.get(name, name), name, {"penalty": penalty, "window": self.repeat_last_n}))
        if self.dry_multiplier and self.dry_penalty_last_n:
            own = ("multiplier", "base", "allowed_length", "sequence_breakers")
            params = {name: value for name in own if (value := getattr(self, f"dry_{name}")) is not None}
            window = {"window": self.dry_penalty_last_n} if self.dry_penalty_last_n > 0 else {}
            added.append(("dry_multiplier", "dry", params | window))
        for source, name, params in added:
            processors = fields.setdefault("processors", [])
            names[f"processors.{len(processors)}"] = source
            processors.append({"name": name, "params": params})


class Reasoning(Part):
    effort: str | None = None


class ChatDialects(Part):
    """For chat completions alone."""

    thinking_token_budget: int | None = None
    thinking_budget_tokens: int | None = None
    reasoning_budget_tokens: int | None = None
    reasoning: Reasoning = Reasoning()
    include_reasoning: bool = Field(default=True, description="False leaves `reasoning_content` out of the reply.")
    documents: list[Json] | None = Field(default=None, fail_fast=True, description="A variable of the chat template.")

    def chat_aliases(self) -> Iterator[Alias]:
        for name in ("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens"):
            yield name, "thinking_budget", None if getattr(self, name) == -1 else getattr(self, name)
        yield "reasoning.effort", "reasoning_effort", self.reasoning.effort


def bias_pairs(value: Any) -> Any:
    """llama.cpp's forms of `logit_bias`: a list of pairs, and `false` for a token that is never to be drawn."""
    if isinstance(value, list):
        if len(value) > limits.MAX_LOGIT_BIASES:
            raise ValueError(f"must have at most {limits.MAX_LOGIT_BIASES} items, not {len(value)}")
        if not all(isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], int | str) for pair in value):
            raise ValueError("must be like {'42': -5} or [[42, -5]]")
        value = dict(value)
    if not isinstance(value, dict):
        return value
    if any(isinstance(key, str) and not key.strip().lstrip("+-").isdecimal() for key in value):
        raise ValueError("takes token ids and no text: get them from /tokenize, or use bad_words")
    return {key: -limits.MAX_LOGIT_BIAS if bias is False else bias for key, bias in value.items()}
