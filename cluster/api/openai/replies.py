"""Answers in OpenAI's shapes, whole or as chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar

from tandem.cluster.answer import Answer, Choice, Usage, finite
from tandem.cluster.api.openai.bodies import Body, ChatBody, CompletionBody
from tandem.workers.protocol import Logprob
from tandem.workers.request import ToolCall

Json = dict[str, Any]


class Reply(ABC):
    """The reply to one HTTP request. Its choices are numbered through all of its prompts."""

    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, model: str, end_token_ids: Collection[int]) -> None:
        self.id = body.request_id or f"{self.prefix}-{uuid.uuid4().hex}"
        self._body = body
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._ends = {*end_token_ids, *body.stop_token_ids}
        self._begun: set[int] = set()
        self._completion_tokens = 0

    def whole(self, answer: Answer) -> Json:
        choices = [self._finish(self._choice(choice), choice) for choice in answer.choices]
        usage = _usage(answer.usage or Usage())
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": usage, **_notes(answer)}

    def chunks(self, part: Answer, prompt_tokens: int) -> Iterator[Json]:
        """One chunk for each choice that has new content, and after the last part the usage."""
        options, head = self._body.stream_options, {**self._head, "object": self.chunk_object, **_notes(part)}
        for piece in part.choices:
            self._completion_tokens += len(piece.token_ids)
            usage: Json = {"usage": None} if options.include_usage else {}
            if options.continuous_usage_stats:
                usage["usage"] = _totals(prompt_tokens, self._completion_tokens)
            wanted = piece.finish_reason or piece.logprobs or self._body.return_token_ids
            if (choice := self._delta(piece, bool(wanted))) is not None:
                yield {**head, "choices": [self._finish(choice, piece)], **usage}
        if part.usage and options.include_usage:
            yield {**head, "choices": [], "usage": _usage(part.usage)}

    @abstractmethod
    def _choice(self, choice: Choice) -> Json: ...

    @abstractmethod
    def _delta(self, piece: Choice, even_if_empty: bool) -> Json | None: ...

    def _finish(self, fields: Json, choice: Choice) -> Json:
        fields = {"index": choice.index, "finish_reason": choice.finish_reason, **fields}
        return {**fields, "token_ids": choice.token_ids} if self._body.return_token_ids else fields

    def _is_first(self, piece: Choice) -> bool:
        first = piece.index not in self._begun
        self._begun.add(piece.index)
        return first

    def _shown(self, choice: Choice) -> Sequence[Logprob]:
        """OpenAI lists no logprob for the end token."""
        ended = (
            choice.finish_reason in ("stop", "tool_calls") and choice.logprobs and choice.token_ids[-1] in self._ends
        )
        return choice.logprobs[:-1] if ended else choice.logprobs


class ChatReply(Reply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str, end_token_ids: Collection[int]) -> None:
        super().__init__(body, model, end_token_ids)
        self._logprobs = body.logprobs

    def _choice(self, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
        if choice.reasoning_content:
            message["reasoning_content"] = choice.reasoning_content
        if choice.tool_calls:
            message |= {"content": choice.text or None, "tool_calls": list(map(_call, choice.tool_calls))}
        return {"message": message, "logprobs": self._entries(choice)}

    def _delta(self, piece: Choice, even_if_empty: bool) -> Json | None:
        calls = [{"index": call.index, **_call(call)} for call in piece.tool_calls]
        parts = {"reasoning_content": piece.reasoning_content, "content": piece.text, "tool_calls": calls}
        if not (any(parts.values()) or even_if_empty):
            return None
        delta: Json = {"role": "assistant", "content": None if calls else ""} if self._is_first(piece) else {}
        return {
            "delta": delta | {key: value for key, value in parts.items() if value},
            "logprobs": self._entries(piece),
        }

    def _entries(self, choice: Choice) -> Json | None:
        if not self._logprobs:
            return None
        entries = [{**_token(own), "top_logprobs": list(map(_token, own.top))} for own in self._shown(choice)]
        return {"content": entries, "refusal": None}


class CompletionReply(Reply):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, model: str, end_token_ids: Collection[int], echoes: Sequence[str]) -> None:
        super().__init__(body, model, end_token_ids)
        self._logprobs = body.logprobs is not None
        self._echoes = echoes  # one for each prompt, or none
        self._offsets: Counter[int] = Counter()

    def _choice(self, choice: Choice) -> Json:
        echo = self._echoes[choice.index // self._body.n] if self._is_first(choice) and self._echoes else ""
        return {"text": echo + choice.text, "logprobs": self._columns(choice) if self._logprobs else None}

    def _delta(self, piece: Choice, even_if_empty: bool) -> Json | None:
        return self._choice(piece) if piece.text or even_if_empty else None

    def _columns(self, choice: Choice) -> Json:
        entries, offsets = self._shown(choice), []
        for entry in entries:
            offsets.append(self._offsets[choice.index])
            self._offsets[choice.index] += sum(byte & 0xC0 != 0x80 for byte in entry.token)  # characters begun
        return {
            "tokens": [_token_text(entry) for entry in entries],
            "token_logprobs": [finite(entry.logprob) for entry in entries],
            "top_logprobs": [
                {_token_text(each): finite(each.logprob) for each in (*entry.top, entry)} for entry in entries
            ],
            "text_offset": offsets,
        }


def _call(call: ToolCall) -> Json:
    if not call.name:  # more of a call that has begun
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _notes(answer: Answer) -> Json:
    return {"unenforced": answer.unenforced} if answer.unenforced else {}


def _token_text(entry: Logprob) -> str:
    return entry.token.decode(errors="backslashreplace")  # so that two parts of characters stay two keys


def _token(entry: Logprob) -> Json:
    return {"token": _token_text(entry), "logprob": finite(entry.logprob), "bytes": list(entry.token)}


def _totals(prompt_tokens: int, completion_tokens: int) -> Json:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}


def _usage(usage: Usage) -> Json:
    return {
        **_totals(usage.prompt_tokens, usage.completion_tokens),
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_tokens,
            "rejected_prediction_tokens": max(usage.drafted_tokens - usage.accepted_tokens, 0),
        },
    }
