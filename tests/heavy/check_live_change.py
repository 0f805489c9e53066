"""Live changes with several gateways on one Ray, in order. It needs no download, but starts many processes."""

import os
import shutil
import signal
import socket
import subprocess

import pytest

from benchmarks.support.free_engine import ask, expected
from benchmarks.support.server import ROOT, TANDEM, TIMEOUT, Server, is_running, until, whole
from tandem.cluster.private_ray import PrivateRay
from tests.cluster.fleet.marked import STUCK, Workshop
from tests.cluster.fleet.test_fleet import mark_of, pids, post

CPUS = 3


class Scenario:
    def __init__(self, ray, shop):
        self.shop, self.env, self.servers = shop, os.environ | ray.environment, []
        self._ray = ray

    def gateway(self, file, *flags):
        self.servers.append(Server("--config", file, *flags, env=self._ray.environment))
        return self.servers[-1]

    def apply(self, *flags, **models):
        self.shop.write(**models)
        return self.shop.apply(*flags, env=self.env)


@pytest.fixture(scope="module")
def scenario(tiny_model, tmp_path_factory):
    ray = PrivateRay(num_cpus=CPUS)
    try:
        shop = Workshop(tmp_path_factory.mktemp("fleet"), tiny_model, address=ray.address(), heartbeat_timeout=8)
        scenario = Scenario(ray, shop)
        scenario.first_file = shutil.copy(shop.write(chat=shop.model(1)), shop.file.with_name("first.yaml"))
        yield scenario
        for server in scenario.servers:
            server.stop()
            assert "Traceback" not in server.log()
    finally:
        ray.stop()


def test_the_old_workers_stay_for_a_stream_on_any_gateway_and_go_when_that_gateway_dies(scenario):
    started = [scenario.gateway(scenario.first_file) for _ in range(2)]
    one, other = (server.wait_ready() for server in started)
    [old], held = pids(one), other.stub.GenerateStream(ask(2, pace=100))
    next(held)
    done = scenario.apply(chat=scenario.shop.model(2))
    assert done.returncode == 0, done.stderr
    assert (mark_of(one, "chat"), mark_of(other, "chat")) == (2, 2)
    until(lambda: len(one.status().models) == 1)
    assert (mark_of(one, "chat"), old in pids(other), is_running(old)) == (2, True, True)
    other.process.kill()
    until(lambda: not is_running(old), "the old worker to end", 60)


def test_a_gateway_that_restarts_with_its_old_file_serves_the_current_models(scenario):
    again = scenario.gateway(scenario.first_file).wait_ready()
    assert (mark_of(again, "chat"), pids(again)) == (2, pids(scenario.servers[0]))
    assert "serving the deployment's models, which differ: model is " in again.log()


def test_a_frozen_gateway_holds_no_change_up_and_catches_up_with_its_stream_intact(scenario):
    one, frozen = scenario.servers[0], scenario.servers[-1]
    [old], held = pids(one), frozen.stub.GenerateStream(ask(2, pace=100))
    first = next(held)
    frozen.process.send_signal(signal.SIGSTOP)
    try:
        done = scenario.apply(chat=scenario.shop.model(3))
        assert done.returncode == 0, done.stderr
        until(lambda: not is_running(old), "the old worker to end", 60)
    finally:
        frozen.process.send_signal(signal.SIGCONT)
    assert whole([first, *held]).choices[0].token_ids == expected([5], 2, 2)
    until(lambda: mark_of(frozen, "chat") == 3 and pids(frozen) == pids(one))


def test_a_change_that_finds_no_room_times_out_and_says_what_it_waited_for(scenario):
    before = pids(scenario.servers[0])
    done = scenario.apply("--timeout", "25", chat=scenario.shop.model(4, threads=CPUS))
    reason = f"it was not ready within 25 s (chat: waiting for a node with {CPUS} CPU free)"
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, f"Error: nothing was changed: {reason}")
    until(lambda: pids(scenario.servers[0]) == before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_ctrl_c_withdraws_a_change_and_the_gateways_finish_one_whose_command_was_killed(scenario, number):
    one, shop = scenario.servers[0], scenario.shop
    in_foreground = ("env", "--default-signal=INT")  # a shell's background job inherits an ignored SIGINT
    command = [*in_foreground, *TANDEM, "apply", shop.write(chat=shop.model(3), extra=shop.model(5))]
    withdrawn = one.log().count("it was withdrawn")
    with subprocess.Popen(command, cwd=ROOT, env=scenario.env, stderr=subprocess.PIPE, text=True) as applying:
        assert applying.stderr.readline()
        applying.send_signal(number)
        rest = applying.stderr.read()
    if number != signal.SIGKILL:
        assert (applying.returncode, rest.splitlines()[-1]) == (1, "Error: interrupted: nothing was changed")
        until(lambda: one.log().count("it was withdrawn") > withdrawn)
    else:
        until(lambda: one.get("/readyz?model=extra")[0] == 200)
        assert mark_of(one, "extra") == 5


def test_a_resize_outlives_the_router_whose_standby_was_born_before_it(scenario):
    one, shop = scenario.servers[0], scenario.shop
    assert scenario.apply(chat=shop.model(3, workers=2), extra=shop.model(5)).returncode == 0
    before, router = {worker.pid for worker in one.ready_workers(3)}, one.status().router_pid
    os.kill(router, signal.SIGKILL)
    until(lambda: one.status().router_pid not in (0, router))
    assert {worker.pid for worker in one.ready_workers(3)} == before


def test_stop_ends_every_model_and_every_gateway(scenario):
    live = [server for server in scenario.servers if server.process.poll() is None]
    workers = pids(live[0])
    subprocess.run([*TANDEM, "stop", "--config", scenario.shop.file], cwd=ROOT, env=scenario.env, check=True)
    assert [server.process.wait(TIMEOUT) for server in live] == [0, 0]
    until(lambda: not any(map(is_running, workers)))
    assert "no deployment is named 'default'" in scenario.shop.apply(env=scenario.env).stderr


def test_a_model_that_never_starts_leaves_the_other_its_requests_and_its_drain_delay(scenario):
    shop = scenario.shop
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    file = shop.write(chat=shop.model(1), stuck=shop.model(STUCK))
    server = scenario.gateway(file, "--http-port", port, "--drain-delay", TIMEOUT)
    server.http = f"http://127.0.0.1:{port}"
    until(lambda: "chat: worker-" in server.log() and server.get("/readyz")[0] == 200)
    assert server.get("/readyz?model=stuck")[0] == 503
    server.process.send_signal(signal.SIGTERM)
    until(lambda: server.get("/readyz")[0] == 503)
    assert post(server, "/v1/completions", model="chat", prompt="a", max_tokens=2)[0] == 200
