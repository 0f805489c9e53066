"""An answer as a message, or as the events that build one."""

import hashlib
import json
from collections.abc import Iterator

import pydantic_core

from tandem.cluster.answer import Choice
from tandem.cluster.api.anthropic.bodies import MessageBody
from tandem.cluster.api.anthropic.errors import as_body
from tandem.cluster.api.http.blocks import Block, BlockReply
from tandem.cluster.api.http.bodies import Json
from tandem.cluster.api.http.conversation import pack_thought
from tandem.cluster.api.http.transport import large_json
from tandem.cluster.gateway.served_model import ServedModel
from tandem.cluster.gateway.stream import Stream
from tandem.workers.errors import RequestError

# A delta's type, and the key of its text.
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    def __init__(self, body: MessageBody, stream: Stream, model: ServedModel) -> None:
        super().__init__(body.return_token_ids)
        self._head = {"id": stream.request_id, "type": "message", "role": "assistant", "model": model.name}
        self._usage = stream.progress.usage
        self._omits_thought = body.thinking is not None and body.thinking.display == "omitted"
        self._at_length = "max_tokens" if stream.job.max_tokens == body.max_tokens else "model_context_window_exceeded"
        self._outcome: Json = {"stop_reason": None, "stop_sequence": None}

    def failure(self, error: RequestError) -> Iterator[Json]:
        yield as_body(error)

    def _begin(self) -> Iterator[Json]:
        usage = self._input_usage() | {"output_tokens": 0}
        yield {"type": "message_start", "message": {**self._head, **self._outcome, "content": [], "usage": usage}}

    def _open(self, block: Block) -> Iterator[Json]:
        empty = self._content(block)
        if block.kind == "call":
            empty["input"] = {}
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def _grow(self, block: Block, text: str) -> Iterator[Json]:
        if text and not (block.kind == "thought" and self._omits_thought):
            kind, key = _DELTAS[block.kind]
            yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def _close(self, block: Block) -> Iterator[Json]:
        if block.kind == "thought":
            delta = {"type": "signature_delta", "signature": self._signature(block)}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, last: Choice) -> Iterator[Json]:
        at_stop = "stop_sequence" if last.matched_stop else "end_turn"
        reason = {"tool_calls": "tool_use", "length": self._at_length}.get(last.finish_reason or "", at_stop)
        self._outcome = {"stop_reason": reason, "stop_sequence": last.matched_stop or None}
        yield {"type": "message_delta", "delta": self._outcome, "usage": self._whole_usage(), **self._notes()}
        yield {"type": "message_stop"}

    def _encode(self) -> bytes:
        blocks = [
            _with_json(self._content(block), "input", _input(block.text))
            if block.kind == "call"
            else large_json(self._content(block))
            for block in self.blocks
        ]
        message = {**self._head, **self._outcome, "usage": self._whole_usage(), **self._notes()}
        return _with_json(message, "content", b"[%s]" % b",".join(blocks))

    def _content(self, block: Block) -> Json:
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call.id, "name": block.call.name}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        thinking = "" if self._omits_thought else block.text
        return {"type": "thinking", "thinking": thinking, "signature": self._signature(block) if block.pieces else ""}

    def _signature(self, block: Block) -> str:
        """Clients drop a thought that has none. It is never checked, and holds the thought if that is not shown."""
        return pack_thought(block.text) if self._omits_thought else hashlib.sha256(block.text.encode()).hexdigest()

    def _input_usage(self) -> Json:
        """Anthropic's `input_tokens` leave out those that came from the cache."""
        cached = self._usage.cached_tokens
        fresh = self._usage.prompt_tokens - cached
        return {"input_tokens": fresh, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}

    def _whole_usage(self) -> Json:
        details = {"thinking_tokens": self._usage.reasoning_tokens}
        return self._input_usage() | {"output_tokens": self._usage.completion_tokens, "output_tokens_details": details}


def _with_json(fields: Json, key: str, value: bytes) -> bytes:
    """`fields` as JSON, with one more whose value is JSON already."""
    return b'%s,"%s":%s}' % (large_json(fields)[:-1], key.encode(), value)


def _input(arguments: str) -> bytes:
    """The model's own text, since a float cannot hold every number. Of a call that was cut short, its whole values."""
    try:
        json.loads(arguments, parse_int=str, parse_float=str)
        return arguments.encode()
    except (ValueError, RecursionError):
        try:
            return pydantic_core.to_json(pydantic_core.from_json(arguments, allow_partial=True), inf_nan_mode="null")
        except ValueError:
            return b"{}"
