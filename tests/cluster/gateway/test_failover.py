"""Tandem's own engine on two workers, under faults. `benchmarks/chaos.py` is the long form."""

import asyncio
import json
import os
import signal

import jsonschema
import pytest

from benchmarks import chaos
from benchmarks.support.server import until, whole
from tandem.protos import inference_pb2 as pb


@pytest.fixture(scope="module")
def server(tiny_model, tiny_draft):
    with chaos.start_server(tiny_model, tiny_draft, heartbeat_timeout=6) as running:
        yield running


def faulty(seconds):
    return [pb.Processor(name="faulty", params_json=json.dumps({"seconds": seconds}))]


def test_every_stream_equals_its_undisturbed_answer_through_kills_and_a_freeze(server):
    requests = chaos.mixed_requests(3 * len(chaos.MIXES), max_tokens=100)
    kinds = ["kill-router", "kill-worker", "freeze-worker"]
    outcome = asyncio.run(chaos.run(chaos.Gateways([server]), requests, kinds, heartbeat_timeout=60))
    assert outcome.wrong == outcome.lost == []
    assert outcome.moved > 0
    assert outcome.faults[-1].pause > 3, "the frozen worker held no stream"
    until(server.is_idle)


def test_a_json_answer_goes_on_from_where_its_worker_was_killed(server):
    server.ready_workers(2)
    fields = {"prompt": "a", "seed": 3, "json_schema": json.dumps(chaos.SCHEMA), "draft_tokens": 0}
    call = server.stub.GenerateStream(pb.GenerateRequest(**fields, processors=faulty(0.05)))
    pids = {worker.worker_id: worker.pid for worker in server.status().workers}
    messages = [next(call) for _ in range(3)]
    os.kill(pids[messages[0].worker_id], signal.SIGKILL)
    answer = whole([*messages, *call])
    assert answer.usage.migrations == 1
    jsonschema.validate(json.loads(answer.choices[0].text), chaos.SCHEMA)
    assert answer.choices[0].text == server.stub.Generate(pb.GenerateRequest(**fields)).choices[0].text


def test_a_plugin_that_never_returns_costs_its_worker_and_no_other_request(server):
    calm = pb.GenerateRequest(prompt="a", seed=1, max_tokens=20, ignore_eos=True)
    truth = server.stub.Generate(calm).choices[0].token_ids
    stuck = server.stub.Generate.future(pb.GenerateRequest(prompt="a", processors=faulty(10**6)))
    until(lambda: any(worker.running_requests for worker in server.status().workers))
    bystanders = [server.stub.Generate.future(calm) for _ in range(6)]
    until(lambda: "processor Faulty has not returned for 6 s" in server.log())
    stuck.cancel()
    assert [bystander.result().choices[0].token_ids for bystander in bystanders] == [truth] * 6
