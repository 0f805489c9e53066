"""Requests, answers and errors to and from the messages of `inference.proto`, for server and client alike."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, get_args

from google.protobuf.message import Message
from pydantic import BaseModel

from tandem.cluster.answer import REASONS, Answer, Choice, Received, Usage
from tandem.protos import inference_pb2 as pb
from tandem.workers import errors, limits
from tandem.workers.fields import plain_type
from tandem.workers.protocol import Logprob, Origin
from tandem.workers.request import Request, ToolCall

# An answer with many choices and logprobs can be far larger than any request.
CHANNEL_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1))
SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name

Target = TypeVar("Target")
_ANSWER, _CHOICE, _USAGE = (tuple(m.DESCRIPTOR.fields_by_name) for m in (pb.GenerateResponse, pb.Choice, pb.Usage))
_CALL = tuple(pb.ToolCall.DESCRIPTOR.fields_by_name)
_REASON_NUMBERS = {reason: number for number, reason in REASONS.items()}
_ERRORS = {kind.code: kind for kind in errors.RequestError.__subclasses__() if kind.code != errors.RequestError.code}
_FINER_ERRORS = {
    kind.__name__: kind for kind in (errors.ContextLengthExceeded, errors.ProcessorError, errors.UnknownModel)
}


def error_metadata(error: errors.RequestError) -> tuple[tuple[str, str], ...]:
    """What a status code does not say of an error, as trailing metadata."""
    kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
    return ("tandem-error", kind.__name__), ("tandem-field", ascii(error.field)[1:-1][:256])


def error_from_code(code: str, message: str, metadata: Mapping[str, Any] = {}) -> errors.RequestError:
    """The error that the name of a gRPC status code, and `error_metadata`, stand for."""
    kind = _FINER_ERRORS.get(metadata.get("tandem-error", "")) or _ERRORS.get(code, errors.RequestError)
    error = kind(message)
    error.field = metadata.get("tandem-field", "")
    return error


def request_to_proto(request: Request) -> pb.GenerateRequest:
    return pb.GenerateRequest(**request.model_dump(exclude_defaults=True))


def request_from_proto(message: pb.GenerateRequest | pb.TokenizeRequest) -> Request:
    """The validated request, or `InvalidRequest`."""
    return Request.parse(_fields(message, Request))


def resume_to_proto(request: pb.GenerateRequest, received: Received) -> pb.ResumeRequest:
    choices = [pb.ReceivedChoice(index=index, token_ids=ids) for index, ids in received.token_ids.items()]
    return pb.ResumeRequest(request=request, resume_token=received.resume_token, choices=choices)


def received_from_proto(message: pb.ResumeRequest) -> Received:
    if (count := len(message.choices)) > limits.MAX_CHOICES:
        raise errors.InvalidRequest(f"must have at most {limits.MAX_CHOICES} items (got {count})", "choices")
    token_ids = {choice.index: choice.token_ids[:] for choice in message.choices}
    if len(token_ids) < count:
        raise errors.InvalidRequest("each must have an index of its own, with all of its token ids", "choices")
    return Received(message.resume_token, token_ids)


def _fields(message: Message, model: type[BaseModel]) -> dict[str, Any]:
    fields = {field.name: _plain(field.name, value, model) for field, value in message.ListFields()}
    return {"content": "", **fields} if isinstance(message, pb.Message) else fields


def _plain(name: str, value: Any, model: type[BaseModel]) -> Any:
    if isinstance(value, str | int | float):
        return value
    # The length is checked first: copying a list of millions would stall other requests.
    field = model.model_fields[name]
    most = next((rule.max_length for rule in field.metadata if hasattr(rule, "max_length")), limits.MAX_PROMPT_CHARS)
    if len(value) > most:
        raise errors.InvalidRequest(f"must have at most {most} items (got {len(value)})", name)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value[0], Message):
        [kind] = get_args(plain_type(field.annotation))
        return [_fields(item, kind) for item in value]
    return value[:]


def _copy(source: Any, kind: Callable[..., Target], names: Iterable[str], **converted: Any) -> Target:
    """A message as its dataclass, or the reverse. Both have the fields `names`, and most need no conversion."""
    return kind(**{name: getattr(source, name) for name in names if name not in converted}, **converted)


def answer_to_proto(answer: Answer) -> pb.GenerateResponse:
    """This runs for every part of every stream, so it sets only what is not empty, and fills choices in place."""
    message = pb.GenerateResponse()
    message.request_id, message.worker_id = answer.request_id, answer.worker_id
    message.system_fingerprint, message.resume_token = answer.system_fingerprint, answer.resume_token
    for choice in answer.choices:
        _fill_choice(message.choices.add(), choice)
    if answer.usage:
        message.usage.CopyFrom(_copy(answer.usage, pb.Usage, _USAGE))
    if answer.unenforced:
        message.unenforced.extend(answer.unenforced)
    return message


def answer_from_proto(message: pb.GenerateResponse) -> Answer:
    usage = _copy(message.usage, Usage, _USAGE) if message.HasField("usage") else None
    choices = list(map(_choice_from_proto, message.choices))
    return _copy(message, Answer, _ANSWER, choices=choices, usage=usage, unenforced=list(message.unenforced))


def _fill_choice(message: pb.Choice, choice: Choice) -> None:
    message.index, message.text = choice.index, choice.text
    message.token_ids.extend(choice.token_ids)
    if choice.origins:
        message.origins.extend(choice.origins)  # type: ignore[arg-type]  # numbered as on the wire
    if choice.logprobs:
        message.logprobs.extend(map(_logprob_to_proto, choice.logprobs))
    if choice.prompt_logprobs:
        message.prompt_logprobs.extend(map(_logprob_to_proto, choice.prompt_logprobs))
    if choice.reasoning_content:
        message.reasoning_content = choice.reasoning_content
    if choice.tool_calls:
        message.tool_calls.extend(_copy(call, pb.ToolCall, _CALL) for call in choice.tool_calls)
    if choice.finish_reason:
        message.finish_reason = _REASON_NUMBERS[choice.finish_reason]  # type: ignore[assignment]
    if choice.matched_stop:
        message.matched_stop = choice.matched_stop


def _choice_from_proto(message: pb.Choice) -> Choice:
    return _copy(
        message,
        Choice,
        _CHOICE,
        token_ids=list(message.token_ids),
        logprobs=list(map(_logprob_from_proto, message.logprobs)),
        prompt_logprobs=list(map(_logprob_from_proto, message.prompt_logprobs)),
        origins=list(map(Origin, message.origins)),
        finish_reason=REASONS.get(message.finish_reason),
        tool_calls=[_copy(call, ToolCall.model_construct, _CALL) for call in message.tool_calls],
    )


def _logprob_to_proto(entry: Logprob) -> pb.TokenLogprob:
    top = map(_logprob_to_proto, entry.top)
    return pb.TokenLogprob(token_id=entry.token_id, logprob=entry.logprob, token=entry.token, top=top, rank=entry.rank)


def _logprob_from_proto(message: pb.TokenLogprob) -> Logprob:
    top = tuple(map(_logprob_from_proto, message.top))
    return Logprob(message.token_id, message.logprob, message.token, top, message.rank)
