"""An answer as a response object, or as the events that build one."""

import itertools
import time
import uuid
from collections.abc import Iterator

from tandem.cluster.answer import Choice, finite
from tandem.cluster.api.http.blocks import Block, BlockReply
from tandem.cluster.api.http.bodies import Json
from tandem.cluster.api.http.conversation import pack_thought
from tandem.cluster.api.http.errors import Unsupported
from tandem.cluster.api.http.transport import large_json
from tandem.cluster.api.openai.errors import as_body
from tandem.cluster.api.openai.responses.bodies import ENCRYPTED, Mode, ResponseBody
from tandem.cluster.gateway.served_model import ServedModel
from tandem.cluster.gateway.stream import Stream
from tandem.workers import limits
from tandem.workers.errors import InvalidRequest, Overloaded, RequestError
from tandem.workers.protocol import Logprob

_TOOL_KEYS = ("type", "name", "description", "parameters", "strict")
_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseReply(BlockReply):
    def __init__(self, body: ResponseBody, stream: Stream, model: ServedModel) -> None:
        super().__init__(body.return_token_ids)
        if body.wants_logprobs and stream.job.layout:
            stream.close(Unsupported.code)
            raise Unsupported(
                "this API has logprobs only for text, and this answer may have a thought or calls; "
                "ask /v1/chat/completions, which has them for every token",
                "logprobs",
            )
        self._body, self._request, self._usage = body, stream.job.request, stream.progress.usage
        self._model, self._created, self._key = model.name, int(time.time()), uuid.uuid4().hex
        self._ends = {*model.preprocessor.model_info.end_token_ids, *self._request.stop_token_ids}
        self._numbers = itertools.count()
        self._logprobs: list[Json] = []
        self._sent_logprobs = 0
        self._outcome: Json = {"status": "in_progress"}

    def failure(self, error: RequestError) -> Iterator[Json]:
        about = as_body(error)["error"]
        # The event is declared flat, but OpenAI's SDK raises only for one that has an `error`.
        yield self._event("error", code=about["code"], message=about["message"], param=about["param"], error=about)
        code = "rate_limit_exceeded" if isinstance(error, Overloaded) else "server_error"
        self._outcome = {"status": "failed", "error": {"code": code, "message": about["message"]}}
        if self.blocks:
            self.blocks[-1].status = "incomplete"
        yield self._event("response.failed", response=self._response())

    def _read(self, choice: Choice) -> Iterator[Json]:
        if self.size > limits.MAX_WHOLE_ANSWER:
            raise InvalidRequest(
                f"a response holds at most {limits.MAX_WHOLE_ANSWER} tokens and logprobs, even in a stream, whose "
                "last event repeats them: lower max_output_tokens or top_logprobs"
            )
        has_ended = choice.finish_reason == "stop" and choice.logprobs and choice.token_ids[-1] in self._ends
        for entry in choice.logprobs[:-1] if has_ended else choice.logprobs:  # OpenAI lists none for the end token
            self._logprobs.append({**_token(entry), "top_logprobs": list(map(_token, entry.top))})
        yield from super()._read(choice)
        # Clients take an answer with neither a message nor a call as a fault, so an empty one gets an empty message.
        is_empty = choice.finish_reason == "stop" and all(block.kind == "thought" for block in self.blocks)
        if is_empty or (choice.finish_reason and self._sent_logprobs < len(self._logprobs)):
            yield from self._add("text", "")

    def _begin(self) -> Iterator[Json]:
        response = self._response()
        yield self._event("response.created", response=response)
        yield self._event("response.in_progress", response=response)

    def _open(self, block: Block) -> Iterator[Json]:
        yield self._event("response.output_item.added", output_index=block.index, item=self._item(block))
        if block.kind != "call":
            yield self._event("response.content_part.added", **self._place(block), part=self._part(block))

    def _grow(self, block: Block, text: str) -> Iterator[Json]:
        fresh, self._sent_logprobs = self._logprobs[self._sent_logprobs :], len(self._logprobs)
        if text or fresh:
            own = {"logprobs": fresh} if block.kind == "text" else {}
            yield self._event(f"response.{_EVENTS[block.kind]}.delta", **self._place(block), delta=text, **own)

    def _close(self, block: Block) -> Iterator[Json]:
        done, place = f"response.{_EVENTS[block.kind]}.done", self._place(block)
        if block.kind == "call":
            yield self._event(done, **place, name=block.call.name, arguments=block.text)
        else:
            own = {"logprobs": self._logprobs} if block.kind == "text" else {}
            yield self._event(done, **place, text=block.text, **own)
            yield self._event("response.content_part.done", **place, part=self._part(block))
        yield self._event("response.output_item.done", output_index=block.index, item=self._item(block))

    def _end(self, last: Choice) -> Iterator[Json]:
        if last.finish_reason == "length":
            self._outcome = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self._outcome = {"status": "completed", "completed_at": int(time.time())}
        usage = self._usage
        self._outcome |= self._notes()
        self._outcome["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        yield self._event(f"response.{self._outcome['status']}", response=self._response())

    def _encode(self) -> bytes:
        return large_json(self._response())

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}{block.index:02x}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _part(self, block: Block) -> Json:
        if block.kind == "thought":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs if block.pieces else []
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._id(block), "status": block.status}
        if block.kind == "call":
            call = block.call
            return item | {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": block.text}
        item["content"] = [self._part(block)] if block.pieces else []
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        if block.pieces and ENCRYPTED in self._body.include:
            item["encrypted_content"] = pack_thought(block.text)
        return item | {"type": "reasoning", "summary": []}

    def _response(self) -> Json:
        body, request, choice = self._body, self._request, self._body.tool_choice
        return {
            "id": request.request_id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "output": list(map(self._item, self.blocks)),
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **self._outcome,
            "instructions": body.instructions,
            "tools": [{name: getattr(tool, name) for name in _TOOL_KEYS} for tool in body.tools],
            "tool_choice": choice.type if isinstance(choice, Mode) else choice.model_dump(),
            "parallel_tool_calls": body.parallel_tool_calls,
            "text": {"format": body.text.format.model_dump(by_alias=True)},
            "reasoning": {"effort": request.reasoning_effort, "summary": None},
            "temperature": 1.0 if request.temperature is None else request.temperature,
            "top_p": request.top_p or 1.0,
            "top_logprobs": body.top_logprobs,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "store": False,
            "background": False,
            "truncation": "disabled",
        }


def _token(entry: Logprob) -> Json:
    text = entry.token.decode(errors="backslashreplace")
    return {"token": text, "logprob": finite(entry.logprob), "bytes": list(entry.token)}
