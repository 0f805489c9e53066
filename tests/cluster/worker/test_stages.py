"""A split model on a private Ray. `tests/heavy/check_stages.py` has one on several hosts."""

import os
import signal

import pytest
from typer.testing import CliRunner

import tandem
from benchmarks.support import plugins
from benchmarks.support.server import ROOT, Server, is_running, until
from tandem.cluster.cli import app

SAMPLED = {"max_tokens": 40, "ignore_eos": True, "temperature": 1, "seed": 5, "logprobs": 2}
SLOW = {"processors": {"argmax_penalty": {}, "faulty": {"seconds": 0.02}}}
PROMPT = "the quick red fox jumps over the lazy dog. " * 12


@pytest.fixture(scope="module")
def server(tiny_model, tiny_draft):
    flags = ["--model", tiny_model, "--draft", tiny_draft, "--pipeline-parallel-size", 2, "--heartbeat-timeout", 4]
    with Server(*flags, *plugins.FLAGS, env={"PYTHONPATH": str(ROOT)}) as server:
        yield server


@pytest.fixture(scope="module")
def expected(tiny_model):
    with tandem.LLM(tiny_model, draft="none", plugins=dict(flag.split("=") for flag in plugins.FLAGS[1::2])) as llm:
        return llm.generate(PROMPT, **SAMPLED, **SLOW)


def test_the_status_lists_each_stage_and_the_last_is_the_workers_own_process(server):
    [worker] = server.ready_workers(1)
    first, last = until(lambda: (stages := server.status().workers[0].stages)[0].device and stages)
    assert (first.host, first.device, last.host, last.device, last.pid) == (worker.host, "cpu") * 2 + (worker.pid,)
    assert first.pid != last.pid and is_running(first.pid)
    lines = CliRunner().invoke(app, ["status", "--server", server.grpc]).output.splitlines()
    assert lines[-2].split() == [worker.worker_id, "0", first.host, str(first.pid), "cpu"]


def test_a_stream_whose_stage_is_killed_ends_as_the_unsplit_models_does(server, expected):
    [worker] = server.ready_workers(1)
    with tandem.Client(server.grpc, timeout=300) as client:
        stream = client.stream(PROMPT, **SAMPLED, **SLOW)
        next(stream)
        os.kill(worker.stages[0].pid, signal.SIGKILL)
        answer = stream.result()
    assert (answer.token_ids, answer.choices[0].logprobs) == (expected.token_ids, expected.choices[0].logprobs)
    assert (answer.usage.migrations, answer.system_fingerprint) == (1, expected.system_fingerprint)
    assert f"its stage 0 on {worker.host} ended" in server.log() and not is_running(worker.pid)


def test_an_idle_worker_is_replaced_when_a_stage_freezes_and_no_process_of_it_is_left(server):
    [worker] = server.ready_workers(1)
    os.kill(worker.stages[0].pid, signal.SIGSTOP)
    until(lambda: f"its stage 0 on {worker.host} has been silent for 4 s" in server.log())
    until(lambda: not any(is_running(stage.pid) for stage in worker.stages), seconds=60)
