"""Costly constraints beside other clients, on a real server."""

import json

import grpc
import psutil

from benchmarks.support.server import until
from tandem.protos import inference_pb2 as pb
from tandem.workers.processors.grammar import guard


def guard_process(server):
    def find():
        children = psutil.Process(server.process.pid).children()
        return next((child for child in children if "guard_process" in " ".join(child.cmdline())), None)

    return until(find, "the guard's process")


def test_costly_constraints_delay_no_other_client_and_stop_when_their_own_leave(server):
    process, long_prompt = guard_process(server), "the red fox " * 2000
    schemas = [json.dumps({"type": "integer", "multipleOf": 99999989 + 2 * index}) for index in range(40)]
    calls = [server.stub.Generate.future(pb.GenerateRequest(prompt="a", json_schema=schema)) for schema in schemas]
    until(lambda: len(process.children()) == guard.MAX_CHILDREN)
    busy = process.children()
    assert server.stub.Tokenize(pb.TokenizeRequest(prompt=long_prompt)).token_ids
    assert server.stub.Generate(pb.GenerateRequest(prompt="a", max_tokens=1, bad_words=["fox"])).choices
    assert not any(call.done() for call in calls)
    for call in calls:
        call.cancel()
    until(lambda: not process.children() and not any(child.is_running() for child in busy), "the work to stop", 10)
    answer = server.stub.Generate(pb.GenerateRequest(prompt="a", grammar=r'root ::= "d\u00e9cembre"'))
    assert answer.choices[0].text == "décembre"
    assert {call.code() for call in calls} == {grpc.StatusCode.CANCELLED}
