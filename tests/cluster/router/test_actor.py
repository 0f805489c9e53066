"""Failover with real processes, on two workers whose engine costs nothing."""

import os
import signal

import grpc
import pytest

from benchmarks.support import free_engine
from benchmarks.support.free_engine import ask, detokenize, expected
from benchmarks.support.server import Server, is_running, until, whole


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    """While this file exists, no worker finishes loading."""
    return tmp_path_factory.mktemp("gate") / "closed"


@pytest.fixture(scope="module")
def pair(tiny_model, gate):
    flags = ("--engine", free_engine.NAME, "--workers", 2, "--heartbeat-timeout", 5, "--step-timeout", 60)
    with Server("--model", tiny_model, *flags, env={"FREE_ENGINE_GATE": str(gate)}) as server:
        yield server


@pytest.fixture
def server(pair, gate):
    pair.ready_workers(2)
    yield pair
    gate.unlink(missing_ok=True)


class Watched:
    """A stream that has begun and that cannot have ended: its second token is due in 100 s, unless it is resumed."""

    def __init__(self, server, tokens=2):
        self.tokens = tokens
        self.call = server.stub.GenerateStream(ask(tokens, pace=100, n=2, logprobs=1))
        self.messages = [next(self.call)]
        [self.pid] = (w.pid for w in server.status().workers if w.worker_id == self.messages[0].worker_id)

    def finish(self):
        answer = whole([*self.messages, *self.call])
        for index, choice in enumerate(answer.choices):
            tokens = expected([5], self.tokens, index=index)
            assert (choice.token_ids, choice.text) == (tokens, detokenize(tokens))
            assert [entry.token_id for entry in choice.logprobs] == tokens
        return answer


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_stream_outlives_its_worker_and_the_worker_is_replaced(server, fault):
    lost, stream = server.metric("tandem_migrations_total", cause="worker_lost"), Watched(server)
    os.kill(stream.pid, fault)
    answer = stream.finish()
    assert answer.worker_id != stream.messages[0].worker_id
    assert (answer.usage.migrations, answer.usage.completion_tokens) == (1, 4)
    assert server.metric("tandem_migrations_total", cause="worker_lost") == lost + 1
    until(lambda: not is_running(stream.pid), "the lost worker's end")
    server.ready_workers(2)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_stream_outlives_the_router_and_no_model_is_loaded_again(server, fault):
    before, stream = server.status(), Watched(server)
    os.kill(before.router_pid, fault)
    stream.finish()
    assert {worker.pid for worker in server.ready_workers(2)} == {worker.pid for worker in before.workers}
    assert server.status().router_pid != before.router_pid
    until(server.is_idle, "the end of the work that the old router left")


def test_with_every_worker_dead_health_says_so_and_requests_wait_within_their_deadline(server, gate):
    stream = Watched(server)
    gate.touch()
    for worker in server.status().workers:
        os.kill(worker.pid, signal.SIGKILL)
    until(lambda: not server.is_healthy(), "NOT_SERVING")
    assert (server.get("/readyz")[0], server.get("/livez")[0]) == (503, 200)
    patient = server.stub.Generate.future(ask())
    assert server.stub.Generate.future(ask(), timeout=0.5).code() == grpc.StatusCode.DEADLINE_EXCEEDED
    gate.unlink()
    stream.finish()
    assert patient.result().usage.completion_tokens == 5
    until(server.is_healthy, "SERVING")
    assert server.get("/readyz")[0] == 200


@pytest.mark.parametrize(("fault", "cause"), [(free_engine.EXIT, "process ended"), (free_engine.RAISE, "ZeroDivision")])
def test_a_request_that_kills_workers_fails_and_takes_no_bystander_with_it(server, fault, cause):
    bystanders = [server.stub.GenerateStream(ask(20, pace=0.1, seed=seed)) for seed in range(3)]
    firsts = [next(call) for call in bystanders]
    with pytest.raises(grpc.RpcError, match=f"also when run alone: .*{cause}") as raised:
        server.stub.Generate(ask(9, top_k=fault))
    assert raised.value.code() == grpc.StatusCode.INTERNAL
    for seed, (first, call) in enumerate(zip(firsts, bystanders, strict=True)):
        assert whole([first, *call]).choices[0].token_ids == expected([5], 20, seed)


def test_each_conversation_returns_to_its_own_worker(server):
    prompts = [[start] * 100 for start in (1, 2)]
    homes = [server.stub.Generate(ask(prompt=prompt)).worker_id for prompt in prompts]
    assert homes[0] != homes[1]
    for which in (0, 0, 1, 1, 0):
        prompts[which] += [7] * 40
        assert server.stub.Generate(ask(prompt=prompts[which])).worker_id == homes[which]
