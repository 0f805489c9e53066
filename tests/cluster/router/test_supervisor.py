import asyncio
import os
import signal
import time
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import grpc
import pytest

from benchmarks.support import free_engine
from benchmarks.support.free_engine import ask, expected
from benchmarks.support.server import Server, is_running, until, whole
from tandem.cluster.messages import State
from tandem.cluster.router.dispatch import WorkerState, serving
from tandem.cluster.router.supervisor import Supervisor
from tests.cluster.router.test_scaling import CONFIG
from tests.workers.checkpoint.gguf import files


def test_workers_come_with_the_queue_and_one_that_goes_hands_its_streams_over(tiny_model):
    flags = ("--max-workers", 2, "--max-sequences", 4, "--scale-up-after", 0, "--scale-down-after", 0)
    with Server("--model", tiny_model, "--engine", free_engine.NAME, *flags) as server:
        calls = [server.stub.GenerateStream(ask(2, pace=100)) for _ in range(5)]
        by_worker = {first.worker_id: (first, call) for call in calls if (first := next(call))}
        pids = {worker.worker_id: worker.pid for worker in server.ready_workers(2)}
        for call in set(calls) - {call for _, call in by_worker.values()}:
            call.cancel()
        [gone] = until(lambda: [name for name, pid in pids.items() if not is_running(pid)], "a worker to leave")
        first, call = by_worker[gone]
        answer = whole([first, *call])
        assert (answer.choices[0].token_ids, answer.usage.migrations) == (expected([5], 2), 1)
        assert server.metric("tandem_migrations_total", cause="handover") == 1
        assert server.metric("tandem_workers_lost_total") == 0


def test_a_hung_step_ends_its_worker_and_what_cannot_resume_or_wait_fails_cleanly(tiny_model, tmp_path):
    flags = ("--engine", "benchmarks.support.free_engine:ForgetfulEngine", "--step-timeout", 2, "--outage-timeout", 1)
    with Server("--model", tiny_model, *flags, env={"FREE_ENGINE_GATE": str(tmp_path / "closed")}) as server:
        [worker], messages = server.status().workers, []
        (tmp_path / "closed").touch()
        with pytest.raises(grpc.RpcError, match=r"a step has not returned for 2 s.*cannot resume") as raised:
            messages.extend(server.stub.GenerateStream(ask(9, top_k=free_engine.HANG)))
        assert raised.value.code() == grpc.StatusCode.UNAVAILABLE
        assert whole(messages).choices[0].token_ids == expected([5], 4)
        until(lambda: not is_running(worker.pid), "the hung worker's end")
        with pytest.raises(grpc.RpcError, match="no worker has been ready for 1 s") as raised:
            server.stub.Generate(ask())
        assert raised.value.code() == grpc.StatusCode.UNAVAILABLE

        # However the server ends, its Ray goes with it, even a process that would never end by itself.
        os.kill(until(lambda: server.status().workers[0].pid), signal.SIGSTOP)
        server.process.kill()
        until(lambda: not server.processes(), "every process to end")


@pytest.mark.parametrize("state", [State.READY, State.DRAINING])
def test_a_worker_that_is_out_of_reach_takes_no_attempts(state):
    link = WorkerState("w", 4)
    link.state = state
    Supervisor.on_disconnect(Mock(), link, "it cannot be reached")
    assert serving([link]) == []


def test_a_stream_is_not_moved_to_a_worker_that_was_lost_along_with_its_own(tiny_model):
    """Each such move would count against the request, and a lost node may hold eight workers."""
    flags = ("--engine", free_engine.NAME, "--workers", 3, "--threads", 1, "--heartbeat-timeout", 6)
    with Server("--model", tiny_model, *flags) as server:
        pids = {worker.worker_id: worker.pid for worker in server.ready_workers(3)}
        streams = [(next(call), call) for call in (server.stub.GenerateStream(ask(2, pace=100)) for _ in pids)]
        assert {first.worker_id for first, _ in streams} == set(pids)
        for first, _ in streams[:2]:
            os.kill(pids[first.worker_id], signal.SIGSTOP)
            time.sleep(2.5)  # so that their heartbeats time out one after the other
        for first, call in streams[:2]:
            answer = whole([first, *call])
            assert (answer.choices[0].token_ids, answer.usage.migrations) == (expected([5], 2), 1)
        streams[2][1].cancel()


def test_when_the_last_ready_worker_is_lost_the_draining_ones_are_pinged_before_they_get_its_streams():
    lost = Mock(state=State.READY, attempts={"a": None}, run=AsyncMock(return_value="it has been silent"))
    draining = Mock(state=State.DRAINING, ping=AsyncMock())
    supervisor = Supervisor(CONFIG, Mock())
    supervisor.links, supervisor._remove = [lost, draining], Mock()
    asyncio.run(supervisor._supervise(lost))
    draining.ping.assert_called_once()


def test_a_worker_that_finds_other_weights_at_the_models_path_is_refused(tiny_model, tiny_draft, tmp_path):
    path = files.write(tmp_path / "model.gguf", *files.contents_of(Path(tiny_model)))
    with Server("--model", path, "--engine", free_engine.NAME) as server:
        [worker] = server.ready_workers(1)
        files.write(path, *files.contents_of(Path(tiny_draft)))
        os.kill(worker.pid, signal.SIGKILL)
        [refused] = until(lambda: [each for each in server.status().workers if each.state == "refused"])
        assert "its model's files differ" in refused.detail
        assert not server.is_healthy()
