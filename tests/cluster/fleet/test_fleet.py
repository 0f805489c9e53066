"""One server's life with several models, in order."""

import contextlib
import json
import os
import signal
import urllib.error
import urllib.request
import uuid

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tandem
from benchmarks.support.free_engine import ask, expected
from benchmarks.support.server import Server, is_running, until, whole
from tandem.protos import inference_pb2 as pb
from tests.cluster.fleet.marked import BROKEN, Workshop

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def shop(tiny_model, tmp_path_factory):
    return Workshop(tmp_path_factory.mktemp("fleet"), tiny_model, name=f"test-{uuid.uuid4().hex}")


@pytest.fixture(scope="module")
def server(shop):
    file = shop.write(chat=shop.model(1), small=shop.model(2, max_sequences=1, max_queue=0, max_context=99))
    with Server("--config", file, "--heartbeat-timeout", 120) as running:
        yield running


def mark_of(server, model):
    """Which weights answer."""
    tokens = list(server.stub.Generate(ask(model=model)).choices[0].token_ids)
    [mark] = [mark for mark in range(9) if tokens == expected([5], 5, mark)]
    return mark


def pids(server, model=None):
    return [worker.pid for worker in server.stub.GetStatus(pb.GetStatusRequest(model=model)).workers]


def count(server, command):
    found = 0
    for process in server.processes():
        with contextlib.suppress(psutil.Error):
            found += command in " ".join(process.cmdline())
    return found


def health(server, model):
    answer = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest(service=model))
    return answer.status == answer.SERVING, server.get(f"/readyz?model={model}")[0]


def post(server, path, **body):
    request = urllib.request.Request(
        server.http + path, json.dumps(body).encode(), {"content-type": "application/json"}
    )
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def test_a_request_picks_its_model_by_name_and_gets_the_first_without_one(server):
    assert [mark_of(server, name) for name in ("chat", "small", None)] == [1, 2, 1]
    listed = json.loads(server.get("/v1/models")[1])["data"]
    assert [(model["id"], model["max_model_len"]) for model in listed] == [("chat", 1024), ("small", 99)]
    assert [(model.name, model.state) for model in server.status().models] == [("chat", "ready"), ("small", "ready")]
    assert post(server, "/tokenize", model="small", prompt="a")[1]["max_model_len"] == 99


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 2}),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 2}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 2}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 16}),
    ],
)
def test_every_http_api_picks_by_name_and_lists_the_names_for_a_wrong_one(server, path, body):
    assert post(server, path, model="small", **body)[1]["model"] == "small"
    status, reply = post(server, path, model="large", **body)
    assert (status, reply["error"]["message"]) == (404, "model: this server has only 'chat', 'small' (got 'large')")
    assert post(server, path, model=["small"], **body)[0] == 400


def test_every_call_of_the_client_lists_the_names_for_a_wrong_one(server):
    with tandem.Client(server.grpc) as client:
        for call in (client.status, client.processors, lambda model: client.tokenize("a", model=model)):
            with pytest.raises(tandem.UnknownModel, match="only 'chat', 'small'"):
                call("large")


def test_a_request_that_names_the_folder_of_a_model_does_not_load_it(server, shop):
    folder, before = shop.model(4)["model"], pids(server)
    assert server.stub.Generate.future(ask(model=folder)).code() == grpc.StatusCode.INVALID_ARGUMENT
    assert post(server, "/v1/completions", model=folder, prompt="a")[0] == 404
    assert server.get(f"/v1/models/{folder}")[0] == 404
    assert pids(server) == before


def test_one_models_overload_or_lost_worker_leaves_the_other_alone(server):
    held = server.stub.GenerateStream(ask(2, pace=100, model="small"))
    first = next(held)
    assert server.stub.Generate.future(ask(model="small")).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert mark_of(server, "chat") == 1
    os.kill(pids(server, "small")[0], signal.SIGKILL)
    until(lambda: health(server, "small") == (False, 503))
    assert (health(server, "chat"), server.is_healthy(), mark_of(server, "chat")) == ((True, 200), True, 1)
    assert server.get("/readyz?model=absent")[0] == 404
    assert whole([first, *held]).choices[0].token_ids == expected([5], 2, 2)


def test_a_model_that_fails_to_load_changes_nothing_and_says_why(server, shop):
    before = pids(server)
    shop.write(chat=shop.model(BROKEN))
    done = shop.apply()
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == "Error: nothing was changed: chat: these weights are broken"
    until(lambda: pids(server) == before)
    assert (mark_of(server, "chat"), mark_of(server, "small")) == (1, 2)


def test_a_bad_file_at_sighup_changes_nothing_and_says_why(server, shop):
    shop.write(chat=shop.model(1, wrokers=2))
    server.process.send_signal(signal.SIGHUP)
    until(lambda: "'wrokers' is not a setting: did you mean 'workers'?" in server.log())
    assert (mark_of(server, "chat"), mark_of(server, "small")) == (1, 2)


def test_a_stream_ends_on_the_weights_that_it_began_with_even_if_it_fails_over_after_the_change(server, shop):
    [old], [removed] = pids(server, "chat"), pids(server, "small")
    held = server.stub.GenerateStream(ask(2, pace=100, model="chat"))
    first = next(held)
    shop.write(chat=shop.model(3))
    server.process.send_signal(signal.SIGHUP)
    until(lambda: f"SIGHUP: {shop.file} is applied" in server.log())
    assert mark_of(server, "chat") == 3
    assert server.stub.Generate.future(ask(model="small")).code() == grpc.StatusCode.INVALID_ARGUMENT
    until(lambda: not is_running(removed), "the removed model's worker to end")
    assert [(model.name, model.state) for model in server.status().models] == [("chat", "ready"), ("chat", "draining")]
    os.kill(old, signal.SIGKILL)
    assert whole([first, *held]).choices[0].token_ids == expected([5], 2, 1)
    until(lambda: len(server.status().models) == 1)
    until(lambda: (count(server, "ray::Worker"), count(server, "guard_process")) == (1, 1), "old processes to end")


def test_a_resize_keeps_the_workers_that_there_are(server, shop):
    [kept] = pids(server)
    shop.write(chat=shop.model(3, workers=2))
    shop.file.write_text(shop.file.read_text() + "api_key_file: key\ncors_origins: [http://localhost:3000]\n")
    # The server's --heartbeat-timeout still counts, so that is no difference.
    done = shop.apply(env=os.environ | {"TANDEM_API_KEY": "that of a client"})
    assert "not applied, since a gateway reads them only when it starts: api_key_file, cors_origins" in done.stderr
    assert (done.returncode, done.stdout) == (0, "chat: resized (workers from unset to 2)\n"), done.stderr
    assert kept in [worker.pid for worker in server.ready_workers(2)]
    assert "Traceback" not in server.log()
