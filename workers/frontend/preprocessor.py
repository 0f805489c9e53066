"""From a request to a job. Every error that can be found before the model runs is raised here."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property

from tandem.workers.chat_format import AnswerLayout
from tandem.workers.checkpoint.base import open_checkpoint, open_head
from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.config import EngineConfig
from tandem.workers.errors import ContextLengthExceeded, InvalidRequest, StartupError
from tandem.workers.frontend.chat.chat import Chat
from tandem.workers.frontend.chat.parser import AnswerParser
from tandem.workers.frontend.chat.tools import constrain
from tandem.workers.frontend.long_text import encode_in_parts, encode_start
from tandem.workers.processors.builder import ChainBuilder
from tandem.workers.processors.registry import Registry
from tandem.workers.protocol import Job
from tandem.workers.request import INPUTS, Request


def context_limit(model_info: ModelInfo, config: EngineConfig) -> int:
    """The most tokens of one sequence. An unset `max_context` may later shrink to what the workers' memory holds."""
    for name, limit in (("the model's context", model_info.max_context), ("kv_cache_tokens", config.kv_cache_tokens)):
        if config.max_context and limit and config.max_context > limit:
            raise StartupError(f"max_context is {config.max_context}, more than {name} ({limit}): lower it")
    return config.max_context or min(model_info.max_context, config.kv_cache_tokens or model_info.max_context)


class Preprocessor:
    """Safe to call from several threads. A call can take a while: keep it off an event loop."""

    def __init__(
        self, model_info: ModelInfo, registry: Registry, max_context: int, config: EngineConfig | None = None
    ) -> None:
        self._config = config or EngineConfig()
        self.model_info = model_info
        self.registry = registry
        self.max_context = max_context
        self.chains = ChainBuilder(model_info, registry)
        self._longest_token = max(map(len, model_info.tokenizer.get_vocab()))

    @classmethod
    def load(cls, config: EngineConfig) -> "Preprocessor":
        """Check all of `config` that needs no weights, or raise `StartupError`."""
        registry = Registry.load(config.plugins)
        model_info = ModelInfo.load(config.model, config.revision)
        if head := open_head(config.draft_model):
            head.check_target(config.model, open_checkpoint(config.model, config.revision, weights=False).config)
        elif config.draft_model:
            model_info.check_draft(ModelInfo.load(config.draft_model))
        return cls(model_info, registry, context_limit(model_info, config), config)

    @cached_property
    def chat(self) -> Chat:
        """Raises `StartupError`. A worker never asks for it, so it needs neither the template's file nor a plugin."""
        return Chat(self.model_info, self._config.chat_format, self._config.chat_template)

    def prepare(self, request: Request, *, constrains_after_thought: bool = True, now: datetime | None = None) -> Job:
        """Unless the engine `constrains_after_thought`, a constrained answer is taken to have no thought.

        `now` is the time that the chat template sees, so that a resumed request gets the prompt that it began with.
        """
        [source] = request.given(*INPUTS)
        text, layout = self._text(request, now)
        max_chars = None if request.truncate_prompt_tokens else self.max_context * self._longest_token
        prompt = self._truncated(request, request.prompt_token_ids or self._encode(request, text, max_chars))
        room = self.room(request, len(prompt))
        self.check_ids(source, prompt)
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            self.check_ids(name, list(getattr(request, name)))
        job_id = uuid.uuid4().hex
        defaults = {name: value for name, value in self.model_info.defaults.items() if getattr(request, name) is None}
        request = request.model_copy(update={**defaults, "request_id": request.request_id or job_id})
        unenforced: tuple[str, ...] = ()
        if layout and layout.has_grammar and not constrains_after_thought:
            openings = layout.answer_openings if layout.calls else ()
            layout = replace(layout, thought=None, thought_is_open=False, answer_openings=openings)
        if layout and layout.calls:
            grammar, unenforced = constrain(request, layout, self.chains)
            layout = replace(layout, tools=grammar.argument_types)
            request = request.model_copy(update={"grammar": grammar.text, "json_schema": None})
        translation = self.chains.check(request)
        # No answer is longer than the context, so neither is the useful part of a prediction.
        prediction = encode_start(request.prediction, self._ids, 2 * self.max_context)
        # A tokenizer may have more tokens than the model.
        prediction = tuple(token for token in prediction if token < self.model_info.vocab_size)
        max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
        return Job(job_id, request, prompt, max_tokens, prediction, (), layout, unenforced, translation)

    def parsers(self, job: Job) -> list[AnswerParser]:
        """One for each choice, or none if the engine's text is the whole answer."""
        return [AnswerParser(job, index, self.model_info) for index in range(job.request.n)] if job.layout else []

    def room(self, request: Request, prompt_tokens: int) -> int:
        """The tokens that the context leaves for the answer. Raises `InvalidRequest` if they are too few."""
        most, why = self.max_context - 1, "leave room for an answer in"
        if request.max_tokens == 0:
            most, why = self.max_context, "fit"
        if not 0 < prompt_tokens <= most:
            raise (ContextLengthExceeded if prompt_tokens else InvalidRequest)(
                f"must be 1 to {most} tokens, to {why} the context of {self.max_context} (got {prompt_tokens})",
                request.given(*INPUTS)[0],
            )
        room = self.max_context - prompt_tokens
        if request.min_tokens > room:
            raise InvalidRequest(
                f"must be at most the {room} tokens that the context leaves (got {request.min_tokens})", "min_tokens"
            )
        return room

    def tokenize(self, request: Request) -> tuple[int, ...]:
        """The ids of the request's prompt, whether or not they fit the context."""
        return request.prompt_token_ids or self._encode(request, self._text(request)[0], None)

    def _truncated(self, request: Request, prompt: tuple[int, ...]) -> tuple[int, ...]:
        if (kept := request.truncate_prompt_tokens) == -1:
            answer = max(1, request.min_tokens) if request.max_tokens is None else request.max_tokens
            if (kept := self.max_context - answer) < 1:
                text = f"must leave room for a prompt in the context of {self.max_context} (got {answer})"
                raise InvalidRequest(text, "min_tokens" if request.max_tokens is None else "max_tokens")
        return prompt[-kept:] if kept else prompt

    def _text(self, request: Request, now: datetime | None = None) -> tuple[str, AnswerLayout | None]:
        return self.chat.render(request, now) if request.messages else (request.prompt or "", None)

    def _encode(self, request: Request, text: str, max_chars: int | None) -> tuple[int, ...]:
        if max_chars is not None and len(text) > max_chars:
            raise ContextLengthExceeded(
                f"must be under {self.max_context} tokens, the context (got {len(text)} characters, which cannot be)",
                request.given(*INPUTS)[0],
            )
        ids = encode_in_parts(text, self._ids, request.given(*INPUTS)[0])
        # A template writes whatever start token the model needs.
        if not (request.prompt is not None if request.add_special_tokens is None else request.add_special_tokens):
            return ids
        start = self.model_info.tokenizer.bos_token_id
        adds_bos = start is not None and self._ids("a", special=True)[:1] == (start,)
        return (start, *ids) if adds_bos and ids[:1] != (start,) else ids

    def _ids(self, text: str, special: bool = False) -> tuple[int, ...]:
        return tuple(self.model_info.encode(text, add_special_tokens=special)) if text else ()

    def check_ids(self, name: str, ids: Sequence[int]) -> None:
        if ids and max(ids) >= self.model_info.vocab_size:
            raise InvalidRequest(
                f"a token id must be below the vocabulary's size, {self.model_info.vocab_size} (got {max(ids)})", name
            )
