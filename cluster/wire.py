"""Requests, answers and errors to and from the messages of `inference.proto`, for server and client alike."""

from dataclasses import asdict, fields
from typing import Any

from google.protobuf.message import Message

from tandem.cluster.answer import Answer, Choice, Usage
from tandem.protos import inference_pb2 as pb
from tandem.workers import errors, limits
from tandem.workers.protocol import FinishReason, Logprob, Origin
from tandem.workers.request import Request

# An answer with many choices and logprobs can be far larger than any request.
CHANNEL_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1))
SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name

_ERRORS = {
    kind.code: kind
    for kind in (
        errors.InvalidRequest,
        errors.Unimplemented,
        errors.Overloaded,
        errors.Unavailable,
        errors.DeadlineExceeded,
        errors.Unauthenticated,
    )
}


def error_from_code(code: str, message: str) -> errors.RequestError:
    """The error that the name of a gRPC status code stands for."""
    return _ERRORS.get(code, errors.RequestError)(message)


def request_to_proto(request: Request) -> pb.GenerateRequest:
    return pb.GenerateRequest(**request.model_dump(exclude_defaults=True))


def request_from_proto(message: pb.GenerateRequest | pb.TokenizeRequest) -> Request:
    """The validated request, or `InvalidRequest`."""
    return Request.parse({field.name: _plain(field.name, value) for field, value in message.ListFields()})


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, str | int | float):
        return value
    # The length is checked first: copying a list of millions would stall other requests.
    if len(value) > (most := _most_items(name)):
        raise errors.InvalidRequest(f"{name}: must have at most {most} items (got {len(value)})")
    if name == "logit_bias":
        return dict(value)
    if isinstance(value[0], Message):
        return [{field.name: getattr(item, field.name) for field in item.DESCRIPTOR.fields} for item in value]
    return value[:]


def _most_items(name: str) -> int:
    rules = Request.model_fields[name].metadata
    return next((rule.max_length for rule in rules if hasattr(rule, "max_length")), limits.MAX_PROMPT_CHARS)


def answer_to_proto(answer: Answer) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        request_id=answer.request_id,
        choices=map(_choice_to_proto, answer.choices),
        usage=pb.Usage(**asdict(answer.usage)) if answer.usage else None,
        worker_id=answer.worker_id,
    )


def answer_from_proto(message: pb.GenerateResponse) -> Answer:
    usage = None
    if message.HasField("usage"):
        usage = Usage(**{field.name: getattr(message.usage, field.name) for field in fields(Usage)})
    return Answer(message.request_id, list(map(_choice_from_proto, message.choices)), usage, message.worker_id)


def _choice_to_proto(choice: Choice) -> pb.Choice:
    # Tandem's enums are numbered as on the wire.
    enums: dict[str, Any] = {"origins": choice.origins, "finish_reason": choice.finish_reason}
    return pb.Choice(
        index=choice.index,
        text=choice.text,
        token_ids=choice.token_ids,
        logprobs=map(_logprob_to_proto, choice.logprobs),
        matched_stop=choice.matched_stop,
        **enums,
    )


def _choice_from_proto(message: pb.Choice) -> Choice:
    return Choice(
        index=message.index,
        text=message.text,
        token_ids=list(message.token_ids),
        logprobs=list(map(_logprob_from_proto, message.logprobs)),
        origins=list(map(Origin, message.origins)),
        finish_reason=FinishReason(message.finish_reason) if message.finish_reason else None,
        matched_stop=message.matched_stop,
    )


def _logprob_to_proto(entry: Logprob) -> pb.TokenLogprob:
    top = map(_logprob_to_proto, entry.top)
    return pb.TokenLogprob(token_id=entry.token_id, logprob=entry.logprob, token=entry.token, top=top)


def _logprob_from_proto(message: pb.TokenLogprob) -> Logprob:
    return Logprob(message.token_id, message.logprob, message.token, tuple(map(_logprob_from_proto, message.top)))
