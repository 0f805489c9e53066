"""One deployment's life on a Ray cluster whose nodes declare GPUs, in order. `test_deployment.py` runs it."""

import os
import signal
import subprocess

import grpc
import pytest
from ray.cluster_utils import Cluster

from benchmarks.support import free_engine
from benchmarks.support.free_engine import ask, expected
from benchmarks.support.server import TANDEM, TIMEOUT, Server, is_running, until, whole
from tandem.protos import inference_pb2 as pb


class Scenario:
    def __init__(self):
        self.cluster = Cluster()
        self.cluster.add_node(num_cpus=0, include_dashboard=False, no_monitor=True, include_log_monitor=False)
        self.nodes = [self.add_node()]

    def add_node(self):
        return self.cluster.add_node(num_cpus=2, num_gpus=1)

    def gateway(self, *flags):
        shared = ("--model", os.environ["TINY_MODEL"], "--engine", free_engine.NAME, "--address", self.cluster.address)
        return Server(*shared, "--workers", 2, "--worker-gpus", 0.5, "--heartbeat-timeout", 8, *flags)

    def begin(self):
        """A stream whose second and last token comes only when it is resumed."""
        call = self.server.stub.GenerateStream(ask(2, pace=100))
        return next(call), call


def assert_moves_on(first, call):
    answer = whole([first, *call])
    assert answer.choices[0].token_ids == expected([5], 2)
    assert answer.usage.migrations == 1


@pytest.fixture(scope="module")
def scenario():
    assert "TINY_MODEL" in os.environ, "run test_deployment.py, which provides the namespaces"
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # so that a node may declare one; the free engine never touches it
    return Scenario()  # every process ends with the namespace


def test_workers_get_their_stated_part_of_a_declared_gpu(scenario):
    scenario.server = scenario.gateway()
    for worker in scenario.server.wait_ready().ready_workers(2):
        assert (worker.device, worker.device_memory_bytes) == ("cuda gpus=0 threads=1", 500)


def test_a_resume_takes_its_first_attempt_off_the_worker_and_a_live_gateway_submits_that_again(scenario):
    scenario.second = scenario.gateway().wait_ready()
    first, call = scenario.begin()
    had = pb.ReceivedChoice(token_ids=first.choices[0].token_ids)
    resume = pb.ResumeRequest(request=ask(2, pace=100), resume_token=first.resume_token, choices=[had])
    assert whole([first, *scenario.second.stub.ResumeStream(resume)]).choices[0].token_ids == expected([5], 2)
    assert_moves_on(first, call)


def test_gateways_share_one_router_and_the_work_of_one_that_dies_is_dropped(scenario):
    first, second = scenario.server, scenario.second
    assert second.status().router_pid == first.status().router_pid
    pids = {worker.pid for worker in first.status().workers}
    _, call = scenario.begin()
    first.process.kill()  # it created the deployment, which outlives it
    assert call.code() == grpc.StatusCode.UNAVAILABLE
    scenario.server = second
    until(second.is_idle)
    assert {worker.pid for worker in second.ready_workers(2)} == pids


def test_a_gateway_with_other_settings_is_refused_by_name(scenario):
    other = scenario.gateway("--max-context", 99)
    assert other.process.wait(TIMEOUT) == 1
    assert "max_context is 99 here and None in the deployment" in other.log()
    assert scenario.server.stub.Generate(ask()).usage.completion_tokens == 5


def test_a_draining_node_hands_its_streams_over_once_there_is_another(scenario):
    stream, old = scenario.begin(), scenario.server.ready_workers(2)
    accepted, _ = scenario.cluster.head_node.get_gcs_client().drain_node(scenario.nodes[0].node_id, 2, "a test", 0)
    assert accepted
    until(lambda: [w.state for w in scenario.server.status().workers] == ["draining"] * 2 + ["starting"] * 2)
    until(lambda: "waiting for a node with 0.5 GPU" in scenario.server.status().workers[-1].detail)
    assert scenario.server.stub.Generate(ask()).usage.completion_tokens == 5
    scenario.nodes.append(scenario.add_node())
    assert_moves_on(*stream)
    until(lambda: not any(is_running(worker.pid) for worker in old))
    assert scenario.server.metric("tandem_workers_lost_total") == 0


def test_a_worker_with_other_processors_gets_no_requests_and_a_lost_node_loses_no_stream(scenario, monkeypatch):
    scenario.server.ready_workers(2)
    stream = scenario.begin()
    with monkeypatch.context() as patch:
        patch.setenv("FREE_ENGINE_STRAY_PLUGIN", "1")
        stray = scenario.cluster.add_node(num_cpus=1, num_gpus=1)  # room for one worker
    scenario.cluster.remove_node(scenario.nodes[1], allow_graceful=False)
    [refused] = until(lambda: [worker for worker in scenario.server.status().workers if worker.state == "refused"])
    assert "its processors differ" in refused.detail
    assert (refused.running_requests, scenario.server.is_healthy()) == (0, False)
    scenario.cluster.remove_node(stray, allow_graceful=False)
    scenario.nodes.append(scenario.add_node())
    assert_moves_on(*stream)  # not by way of the node's other worker, which outlives its raylet by a moment


def test_stop_takes_the_actors_down_and_their_gateway_with_them(scenario):
    scenario.server.ready_workers(2)
    status = scenario.server.status()
    done = subprocess.run([*TANDEM, "stop", "--address", scenario.cluster.address], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "Stopped 4 actor(s) of deployment 'default'.\n"), done.stderr
    assert scenario.server.process.wait(TIMEOUT) == 0
    until(lambda: not any(map(is_running, [status.router_pid, *(worker.pid for worker in status.workers)])))


def test_losing_the_head_ends_streams_with_unavailable_and_the_gateway_for_its_supervisor(scenario):
    scenario.server = scenario.gateway(
        "--max-context", 99
    ).wait_ready()  # with the old actors gone, other settings are fine
    _, call = scenario.begin()
    [head] = scenario.cluster.head_node.all_processes["gcs_server"]
    head.process.send_signal(signal.SIGKILL)
    assert (call.code(), "Ray's head is lost" in call.details()) == (grpc.StatusCode.UNAVAILABLE, True)
    assert scenario.server.process.wait(TIMEOUT) == 1
