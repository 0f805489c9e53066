"""Holds replies and events to the SDKs' own types. The SDKs themselves build their objects without validating."""

import json

from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

RESPONSE_EVENT, MESSAGE_EVENT = TypeAdapter(ResponseStreamEvent), TypeAdapter(RawMessageStreamEvent | ErrorResponse)


def events_in(text):
    """Each has its type as its name, and is one line."""
    *events, rest = text.split("\n\n")
    assert rest == ""
    payloads = [json.loads(event.partition("\ndata: ")[2]) for event in events]
    assert [event.partition("\n")[0] for event in events] == [f"event: {each['type']}" for each in payloads]
    return payloads


def response(payload):
    return Response.model_validate(payload, strict=True)


def response_events(payloads):
    events = [RESPONSE_EVENT.validate_python(each, strict=True) for each in payloads]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def message(payload):
    return Message.model_validate(payload, strict=True)


def message_events(payloads):
    return [MESSAGE_EVENT.validate_python(each, strict=True) for each in payloads]
