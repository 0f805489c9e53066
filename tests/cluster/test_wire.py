import math
import subprocess
import sys

import pytest

from tandem.cluster import wire
from tandem.cluster.answer import Answer, Choice, Usage
from tandem.protos import inference_pb2 as pb
from tandem.workers import request as request_module
from tandem.workers.fields import plain_type
from tandem.workers.protocol import Logprob, Origin
from tandem.workers.request import Message, Processor, Request, Tool, ToolCall


def proto_type(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        return dict[tuple(map(proto_type, field.message_type.fields))]
    scalars = {field.TYPE_STRING: str, field.TYPE_BOOL: bool, field.TYPE_DOUBLE: float}
    scalars |= dict.fromkeys((field.TYPE_UINT32, field.TYPE_INT64), int)
    kind = getattr(request_module, field.message_type.name) if field.message_type else scalars[field.type]
    return list[kind] if field.is_repeated else kind


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Request, pb.GenerateRequest),
        (Message, pb.Message),
        (Processor, pb.Processor),
        (Tool, pb.Tool),
        (ToolCall, pb.ToolCall),
    ],
)
def test_a_request_has_exactly_the_fields_and_types_of_the_proto(model, message):
    declared = {name: plain_type(field.annotation) for name, field in model.model_fields.items()}
    assert declared == {field.name: proto_type(field) for field in message.DESCRIPTOR.fields}


def test_a_field_is_optional_in_the_proto_unless_its_default_is_zero():
    """Otherwise a zero that a client sent would be read as unset."""
    needs_presence = {name for name, field in Request.model_fields.items() if field.default is None or field.default}
    assert needs_presence == {field.name for field in pb.GenerateRequest.DESCRIPTOR.fields if field.has_presence}


def test_an_answer_has_exactly_the_fields_of_the_proto():
    for kind, message in (Answer, pb.GenerateResponse), (Choice, pb.Choice), (Usage, pb.Usage):
        assert kind.__dataclass_fields__.keys() - {"parsed"} == set(message.DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "é", "temperature": 0, "seed": 0, "logprobs": 0, "draft_tokens": 0, "top_k": 0, "json_schema": ""},
        {"messages": [{"role": "user", "content": ""}], "processors": [{"name": "a"}], "n": 2, "seed": -1},
        {
            "messages": [{"role": "assistant", "reasoning_content": "r", "tool_calls": [{"id": "1", "name": "f"}]}],
            "tools": [{"name": "f", "strict": True}],
            "parallel_tool_calls": False,
            "add_generation_prompt": False,
            "thinking_budget": 0,
        },
        {"prompt_token_ids": [0, 5], "logit_bias": {0: -1.5}, "stop": ["a", "b"], "ignore_eos": True},
    ],
)
def test_a_request_crosses_the_wire_unchanged_and_zero_stays_a_value(fields):
    request = Request(**fields)
    assert (
        wire.request_from_proto(pb.GenerateRequest.FromString(wire.request_to_proto(request).SerializeToString()))
        == request
    )


def test_an_answer_crosses_the_wire_unchanged():
    logprob = Logprob(7, -0.5, b"\xff", (Logprob(0, -math.inf, b""),))
    choices = [Choice(0, "a"), Choice(1, "é", [7], [logprob], [Origin.RECOVERED], "stop", "x")]
    calls = [ToolCall(id="1", name="f", arguments="{"), ToolCall(index=1, arguments="}")]
    choices.append(Choice(2, finish_reason="tool_calls", reasoning_content="r", tool_calls=calls))
    for answer in (Answer("id", choices, Usage(1, 2, 3, 4, 5, 6, 7, 8), "w", ["f: not"]), Answer("id", choices)):
        assert wire.answer_from_proto(wire.answer_to_proto(answer)) == answer


def test_every_field_of_an_answer_is_sent():
    logprobs, calls = [Logprob(7, -0.5, b"a")], [ToolCall(name="f")]
    choice = Choice(1, "a", [7], logprobs, [Origin.BONUS], "stop", "x", None, "r", calls, logprobs)
    answer = Answer("id", [choice], Usage(), "w", ["f: not"], system_fingerprint="fp", resume_token=b"token")
    message = wire.answer_to_proto(answer)
    for part in (message, *message.choices):
        assert {field.name for field, _ in part.ListFields()} == set(part.DESCRIPTOR.fields_by_name)
    assert wire.answer_from_proto(message) == answer and message.resume_token == b"token"


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("wire", "torch transformers ray"),
        ("router.actor", "torch transformers grpc"),
        ("server.lifecycle", "torch ray grpc"),
    ],
)
def test_a_module_that_must_stay_light_does(modules, heavy):
    """The server's must not import Ray either: Ray reads the settings that keep it private as it is imported."""
    code = f"import sys, tandem.cluster.{modules}; print(*(name for name in {heavy.split()} if name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
