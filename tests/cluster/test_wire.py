import math
import subprocess
import sys

import pytest

from tandem.cluster import wire
from tandem.cluster.answer import Answer, Choice, Usage
from tandem.protos import inference_pb2 as pb
from tandem.workers.protocol import FinishReason, Logprob, Origin
from tandem.workers.request import Request


def test_the_request_has_exactly_the_fields_of_the_wire():
    assert set(Request.model_fields) == set(pb.GenerateRequest.DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "é", "temperature": 0, "seed": 0, "logprobs": 0, "draft_tokens": 0, "top_k": 0, "json_schema": ""},
        {"messages": [{"role": "user", "content": ""}], "processors": [{"name": "a"}], "n": 2, "seed": -1},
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
    choices = [Choice(0, "a"), Choice(1, "é", [7], [logprob], [Origin.RECOVERED], FinishReason.STOP, "x")]
    for answer in (Answer("id", choices, Usage(1, 2, 3, 4, 5, 6, 7), "w"), Answer("id", choices)):
        assert wire.answer_from_proto(wire.answer_to_proto(answer)) == answer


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
