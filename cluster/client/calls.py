"""The calls that `Client` and `LLM` share."""

from abc import ABC, abstractmethod
from typing import Any, Self, TypeVar, Unpack

from pydantic import BaseModel

from tandem.cluster.answer import Answer
from tandem.cluster.client.options import Options
from tandem.cluster.client.results import Completion, Stream, completion_of
from tandem.cluster.request_builder import Input, Messages, build_request, conversation
from tandem.workers.request import Request

Model = TypeVar("Model", bound=BaseModel)


class Calls(ABC):
    def generate(
        self, prompt: Input, *, schema: type[Model] | None = None, **options: Unpack[Options]
    ) -> Completion[Model]:
        """Continue a text or token ids as they are, or answer a list of messages.

        With a pydantic class as `schema`, the answer is JSON of that shape and `parsed` is an instance.
        """
        return completion_of(self._answer(build_request(prompt, options, schema)), schema)

    def chat(
        self, messages: str | Messages, *, schema: type[Model] | None = None, **options: Unpack[Options]
    ) -> Completion[Model]:
        """Answer a conversation through the model's chat template. A text is one message from the user."""
        return self.generate(conversation(messages), schema=schema, **options)

    def stream(self, prompt: Input, *, schema: type[Model] | None = None, **options: Unpack[Options]) -> Stream[Model]:
        """`generate`, piece by piece."""
        return self._open(build_request(prompt, options, schema), schema)

    def send(self, request: Request) -> Completion[None]:
        """Answer a request that is already built."""
        return completion_of(self._answer(request))

    @abstractmethod
    def _answer(self, request: Request) -> Answer: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _open(self, request: Request, schema: type[BaseModel] | None) -> Stream[Any]: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
