"""Answers in OpenAI's shapes, whole or as chunks."""

import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import accumulate
from typing import Any, ClassVar

from tandem.cluster.answer import Answer, Choice, Usage, finite
from tandem.cluster.api.http.bodies import Json
from tandem.cluster.api.openai.bodies import Body, ChatBody, CompletionBody
from tandem.workers import limits
from tandem.workers.errors import InvalidRequest
from tandem.workers.protocol import Logprob
from tandem.workers.request import ToolCall

_ECHOED_BYTES_PER_TOKEN = 64  # that take about as long to write


@dataclass(frozen=True, slots=True)
class Prompt:
    token_ids: Sequence[int]
    echo: str = ""


class Reply(ABC):
    """The reply to one HTTP request. Its choices are numbered through all of its prompts."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, model: str, end_token_ids: Collection[int] | None) -> None:
        """Without `end_token_ids`, any token is taken for one that ends an answer without a stop string."""
        self._body = body
        self._head = {"id": body.reply_id, "created": int(time.time()), "model": model}
        self._ends = None if end_token_ids is None else {*end_token_ids, *body.stop_token_ids}
        self._begun: set[int] = set()
        self._completion_tokens = 0
        self._prompts: Sequence[Prompt] = ()
        self._prompt_size = 0  # the prompts' tokens and logprobs that the reply holds
        self._echo = ""  # of a conversation
        self._echoed_bytes = 0
        self._scores: dict[int, list[Logprob]] = defaultdict(list)  # by prompt

    def begin(self, prompts: Sequence[Prompt]) -> None:
        """Raises `InvalidRequest` if too much of them would be shown. A stream, too, shows each in one chunk."""
        self._prompts = prompts
        self._prompt_size = sum(len(prompt.token_ids) for prompt in prompts) * self._size_per_prompt_token()
        if self._prompt_size > limits.MAX_WHOLE_ANSWER:
            body = self._body
            raise InvalidRequest(
                f"a reply holds at most {limits.MAX_WHOLE_ANSWER} of its prompts' tokens and logprobs (got "
                f"{self._prompt_size}): send fewer prompts, lower n or the alternatives, or use a gRPC stream",
                "prompt_logprobs" if body.prompt_logprobs is not None else "echo" if body.echo else "return_token_ids",
            )
        self._echoed_bytes = self._body.n * sum(len((prompt.echo or self._echo).encode()) for prompt in prompts)
        if self._echoed_bytes > limits.MAX_MESSAGE_BYTES:
            raise InvalidRequest(
                f"a reply repeats at most {limits.MAX_MESSAGE_BYTES} bytes of its prompts, counted once for each "
                f"choice (got {self._echoed_bytes}): send fewer prompts, or lower n",
                "echo",
            )

    def size(self, part: Answer) -> int:
        """The work of writing it, in tokens and logprobs."""
        opening = self._prompt_size + self._echoed_bytes // _ECHOED_BYTES_PER_TOKEN
        begins = opening and any(choice.index not in self._begun for choice in part.choices)
        return part.size + (opening if begins else 0)

    def whole(self, answer: Answer) -> Json:
        self._keep_scores(answer)
        head = {**self._head, "object": self.whole_object, **_notes(answer), **self._opening()}
        choices = [self._finish(self._choice(choice), choice) for choice in answer.choices]
        return {**head, "choices": choices, "usage": _usage(answer.usage or Usage())}

    def chunks(self, part: Answer, prompt_tokens: int) -> Iterator[Json]:
        """One chunk for each choice that has new content, and after the last part the usage."""
        options, head = self._body.stream_options, {**self._head, "object": self.chunk_object, **_notes(part)}
        self._keep_scores(part)
        for piece in part.choices:
            self._completion_tokens += len(piece.token_ids)
            usage: Json = {"usage": None} if options.include_usage else {}
            if options.continuous_usage_stats:
                usage["usage"] = _totals(prompt_tokens, self._completion_tokens)
            wanted = piece.finish_reason or piece.logprobs or (self._body.return_token_ids and piece.token_ids)
            is_first = not self._begun
            if (choice := self._delta(piece, bool(wanted))) is not None:
                opening = self._opening() if is_first else {}
                yield {**head, **opening, "choices": [self._finish(choice, piece)], **usage}
        if part.usage and options.include_usage:
            yield {**head, "choices": [], "usage": _usage(part.usage)}

    @abstractmethod
    def _choice(self, choice: Choice) -> Json: ...

    @abstractmethod
    def _delta(self, piece: Choice, even_if_empty: bool) -> Json | None: ...

    def _opening(self) -> Json:
        """What only the whole reply, or its first chunk, has beside its choices."""
        return {}

    def _size_per_prompt_token(self) -> int:
        count = self._body.prompt_logprobs
        return self._body.return_token_ids + (0 if count is None else 1 + count)

    def _keep_scores(self, part: Answer) -> None:
        for choice in part.choices:
            if choice.prompt_logprobs and self._size_per_prompt_token():
                self._scores[choice.index // self._body.n] += choice.prompt_logprobs

    def _about_prompt(self, position: int) -> Json:
        """In vLLM's shapes."""
        about: Json = {"prompt_token_ids": self._prompts[position].token_ids} if self._body.return_token_ids else {}
        if (count := self._body.prompt_logprobs) is not None:
            about["prompt_logprobs"] = [None, *(_ranked(entry, count) for entry in self._scores[position][1:])]
        return about

    def _finish(self, fields: Json, choice: Choice) -> Json:
        fields = {"index": choice.index, "finish_reason": choice.finish_reason, **fields}
        if choice.matched_stop:
            fields["stop_reason"] = choice.matched_stop
        elif choice.finish_reason == "stop" and choice.token_ids and choice.token_ids[-1] in self._body.stop_token_ids:
            fields["stop_reason"] = choice.token_ids[-1]
        return {**fields, "token_ids": choice.token_ids} if self._body.return_token_ids else fields

    def _is_first(self, piece: Choice) -> bool:
        first = piece.index not in self._begun
        self._begun.add(piece.index)
        return first

    def _shown(self, choice: Choice) -> Sequence[Logprob]:
        """OpenAI lists no logprob for the end token."""
        if choice.finish_reason not in ("stop", "tool_calls") or not choice.logprobs:
            return choice.logprobs
        ended = not choice.matched_stop if self._ends is None else choice.token_ids[-1] in self._ends
        return choice.logprobs[:-1] if ended and not self._body.include_stop_str_in_output else choice.logprobs

    def _name(self, entry: Logprob) -> str:
        return f"token_id:{entry.token_id}" if self._body.return_tokens_as_token_ids else _token_text(entry)


class ChatReply(Reply):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str, end_token_ids: Collection[int] | None) -> None:
        super().__init__(body, model, end_token_ids)
        self._logprobs, self._shows_thought = body.logprobs, body.include_reasoning
        self._echo = body.messages[-1].content if body.echo and body.messages[-1].role == "assistant" else ""

    def _opening(self) -> Json:
        return self._about_prompt(0)

    def _choice(self, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": self._echo + choice.text, "refusal": None}
        if choice.reasoning_content and self._shows_thought:
            message["reasoning_content"] = choice.reasoning_content
        if choice.tool_calls:
            message |= {"content": message["content"] or None, "tool_calls": list(map(_call, choice.tool_calls))}
        return {"message": message, "logprobs": self._entries(choice)}

    def _delta(self, piece: Choice, even_if_empty: bool) -> Json | None:
        calls = [{"index": call.index, **_call(call)} for call in piece.tool_calls]
        thought = piece.reasoning_content if self._shows_thought else ""
        parts = {"reasoning_content": thought, "content": piece.text, "tool_calls": calls}
        if not (any(parts.values()) or even_if_empty):
            return None
        delta: Json = {}
        if self._is_first(piece):
            delta, parts["content"] = {"role": "assistant", "content": None if calls else ""}, self._echo + piece.text
        return {
            "delta": delta | {key: value for key, value in parts.items() if value},
            "logprobs": self._entries(piece),
        }

    def _entries(self, choice: Choice) -> Json | None:
        if not self._logprobs:
            return None
        entries = [{**self._token(own), "top_logprobs": list(map(self._token, own.top))} for own in self._shown(choice)]
        return {"content": entries, "refusal": None}

    def _token(self, entry: Logprob) -> Json:
        return {"token": self._name(entry), "logprob": finite(entry.logprob), "bytes": list(entry.token)}


class CompletionReply(Reply):
    whole_object, chunk_object = "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, model: str, end_token_ids: Collection[int] | None) -> None:
        super().__init__(body, model, end_token_ids)
        self._logprobs: int | None = body.logprobs
        self._offsets: Counter[int] = Counter()

    def _size_per_prompt_token(self) -> int:
        echoed = 1 + self._logprobs if self._body.echo and self._logprobs is not None else 0
        return self._body.n * (super()._size_per_prompt_token() + echoed)

    def _choice(self, choice: Choice) -> Json:
        position, is_first = choice.index // self._body.n, self._is_first(choice)
        echo = self._prompts[position].echo if is_first and self._body.echo else None
        fields = {"text": (echo or "") + choice.text, "logprobs": None}
        if self._logprobs is not None:
            fields["logprobs"] = self._columns(choice, echo)
        return fields | self._about_prompt(position) if is_first else fields

    def _delta(self, piece: Choice, even_if_empty: bool) -> Json | None:
        return self._choice(piece) if piece.text or even_if_empty else None

    def _columns(self, choice: Choice, echo: str | None) -> Any:
        # After an echo even an end token is listed: lm-eval takes all entries but the last for the prompt's.
        entries = choice.logprobs if self._body.echo else self._shown(choice)
        start = self._offsets[choice.index] if echo is None else len(echo)
        *offsets, self._offsets[choice.index] = _offsets(entries, start)
        if echo is not None:
            scores = self._scores[choice.index // self._body.n]
            *starts, length = _offsets(scores, 0)
            added = max(0, length - len(echo))  # a start token, or a space before the first word
            entries, offsets = [*scores, *entries], [min(max(0, at - added), start) for at in starts] + offsets
        own: list[Any] = [finite(entry.logprob) for entry in entries]
        top: list[Any] = [
            {self._name(each): finite(each.logprob) for each in (*entry.top[: self._logprobs], entry)}
            for entry in entries
        ]
        if echo is not None:
            own[0] = top[0] = None  # nothing predicts the first token
        tokens = list(map(self._name, entries))
        return {"tokens": tokens, "token_logprobs": own, "top_logprobs": top, "text_offset": offsets}


def reply_to(body: Body, model: str, end_token_ids: Collection[int] | None) -> Reply:
    if isinstance(body, ChatBody):
        return ChatReply(body, model, end_token_ids)
    assert isinstance(body, CompletionBody)
    return CompletionReply(body, model, end_token_ids)


def renumbered(part: Answer, first: int, usages: Sequence[Usage]) -> Answer:
    """One prompt's part in a reply to several: its choices count from `first`, and `usages`, if any, are summed."""
    total = Usage(*map(sum, zip(*map(astuple, usages), strict=True))) if usages else None
    return replace(part, choices=[replace(each, index=first + each.index) for each in part.choices], usage=total)


def _offsets(entries: Sequence[Logprob], start: int) -> Iterator[int]:
    """The characters begun before each token, and then in all."""
    return accumulate((sum(byte & 0xC0 != 0x80 for byte in entry.token) for entry in entries), initial=start)


def _ranked(entry: Logprob, count: int) -> Json:
    ranks = {entry.token_id: (entry.rank, entry)}
    for rank, other in enumerate(entry.top[:count], 1):
        ranks.setdefault(other.token_id, (rank, other))
    return {
        str(token_id): {"logprob": finite(each.logprob), "rank": rank, "decoded_token": _token_text(each)}
        for token_id, (rank, each) in ranks.items()
    }


def _call(call: ToolCall) -> Json:
    if not call.name:  # more of a call that has begun
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _notes(answer: Answer) -> Json:
    notes: Json = {"system_fingerprint": answer.system_fingerprint}
    return notes | {"unenforced": answer.unenforced} if answer.unenforced else notes


def _token_text(entry: Logprob) -> str:
    return entry.token.decode(errors="backslashreplace")  # so that two parts of characters stay two keys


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
