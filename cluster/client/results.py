"""What `Client`, `AsyncClient` and `LLM` return."""

import json
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

from pydantic import BaseModel, ValidationError

from tandem.cluster.answer import Answer, Choice, Parsed, Reason, Usage, finite, join
from tandem.workers.errors import TandemError, explain
from tandem.workers.protocol import Logprob
from tandem.workers.request import Message, ToolCall


@dataclass(slots=True)
class Completion(Answer, Generic[Parsed]):
    """A whole answer or a piece of a stream. The properties are those of its first choice."""

    choices: list[Choice[Parsed]] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)  # in a stream, all zeros until the last piece

    @property
    def text(self) -> str:
        return self._first.text

    @property
    def reasoning_content(self) -> str:
        return self._first.reasoning_content

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._first.tool_calls

    @property
    def message(self) -> Message:
        return self._first.message

    @property
    def token_ids(self) -> list[int]:
        return self._first.token_ids

    @property
    def finish_reason(self) -> Reason | None:
        return self._first.finish_reason

    @property
    def parsed(self) -> Parsed:
        return self._first.parsed

    @property
    def prompt_logprobs(self) -> list[Logprob]:
        return self._first.prompt_logprobs

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON, as `tandem generate --json` prints it and `tandem batch` stores it."""
        choices = [
            {
                "index": choice.index,
                "text": choice.text,
                "reasoning_content": choice.reasoning_content,
                "tool_calls": [call.model_dump() for call in choice.tool_calls],
                "token_ids": choice.token_ids,
                "finish_reason": choice.finish_reason,
                "matched_stop": choice.matched_stop,
                "origins": [origin.name.lower() for origin in choice.origins],
                "logprobs": [_plain_logprob(entry) for entry in choice.logprobs],
                "prompt_logprobs": [_plain_logprob(entry) for entry in choice.prompt_logprobs],
            }
            for choice in self.choices
        ]
        whole = {"request_id": self.request_id, "choices": choices, "usage": asdict(self.usage)}
        return whole | {name: getattr(self, name) for name in ("worker_id", "unenforced", "system_fingerprint")}

    @property
    def _first(self) -> Choice[Parsed]:
        return self.choices[0] if self.choices else Choice()


def _plain_logprob(entry: Logprob) -> dict[str, Any]:
    plain = {
        "token_id": entry.token_id,
        "token": entry.token.decode(errors="replace"),
        "logprob": finite(entry.logprob),
        **({"rank": entry.rank} if entry.rank else {}),
    }
    return {**plain, "top": [_plain_logprob(other) for other in entry.top]} if entry.top else plain


class ParseError(TandemError):
    """The answer is no instance of the `schema` class. `completion` holds it as it came."""

    def __init__(self, message: str, completion: Completion[Any] | None = None) -> None:
        super().__init__(message)
        self.completion = completion


@dataclass(frozen=True, slots=True)
class ProcessorInfo:
    name: str
    description: str
    params_schema: dict[str, Any]


def processor_infos(known: Iterable[Any]) -> list[ProcessorInfo]:
    return [ProcessorInfo(each.name, each.description, json.loads(each.params_schema_json or "{}")) for each in known]


def completion_of(source: Answer, schema: type[BaseModel] | None = None) -> Completion[Any]:
    """The answer as users get it. With a `schema`, each choice is parsed, or `ParseError` is raised."""
    choices = [replace(choice) for choice in source.choices]
    completion = Completion(source.request_id, choices, source.usage or Usage(), source.worker_id, source.unenforced)
    completion.system_fingerprint = source.system_fingerprint
    if schema is None:
        return completion
    for choice in completion.choices:
        if choice.tool_calls:
            continue
        try:
            choice.parsed = schema.model_validate_json(choice.text)
        except ValidationError as error:
            cause = explain(error)
            if choice.finish_reason != "stop":
                cause = f"it was cut off after {len(choice.token_ids)} tokens; raise max_tokens"
            raise ParseError(f"the answer is not a valid {schema.__name__}: {cause}", completion) from None
    return completion


Pieces = TypeVar("Pieces", Iterator[Answer], AsyncIterator[Answer])


class _Stream(Generic[Pieces]):
    """What the two kinds of stream share."""

    def __init__(self, pieces: Pieces, cancel: Callable[[], object], schema: type[BaseModel] | None) -> None:
        self._pieces: Pieces = pieces
        self._cancel, self._schema = cancel, schema
        self._seen: list[Answer] = []
        self._error: TandemError | None = None
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._cancel()

    def __del__(self) -> None:
        self.close()

    def _check_open(self, end: type[Exception]) -> None:
        if self._error or self._closed:
            raise self._error or end


class Stream(_Stream[Iterator[Answer]], Generic[Parsed]):
    """An answer's pieces as they come. Closing it, or leaving its `with` block, cancels the rest."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Completion[None]:
        self._check_open(StopIteration)
        try:
            self._seen.append(next(self._pieces))
        except TandemError as error:
            self._error = error
            raise
        return completion_of(self._seen[-1])

    def result(self) -> Completion[Parsed]:
        """Read to the end, and return the whole answer. After `close`, as much of it as was read."""
        for _ in self:
            pass
        return completion_of(join(self._seen), self._schema)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_Stream[AsyncIterator[Answer]], Generic[Parsed]):
    """`Stream`, for `async for` and `async with`."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Completion[None]:
        self._check_open(StopAsyncIteration)
        try:
            self._seen.append(await anext(self._pieces))
        except TandemError as error:
            self._error = error
            raise
        return completion_of(self._seen[-1])

    async def result(self) -> Completion[Parsed]:
        """Read to the end, and return the whole answer. After `close`, as much of it as was read."""
        async for _ in self:
            pass
        return completion_of(join(self._seen), self._schema)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
