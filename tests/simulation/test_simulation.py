"""`python -m tests.simulation --seed N --faults M --log` replays any run of these."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.support.server import ROOT
from tandem.cluster.answer import JobProgress
from tandem.cluster.gateway.served_model import ServedModel
from tandem.cluster.router.actor import Router
from tandem.cluster.router.supervisor import Supervisor
from tests.simulation.clients import LostAnswer, WrongAnswer
from tests.simulation.faults import SHARES
from tests.simulation.simulation import Leak, Simulation


def test_through_1000_faults_every_answer_is_the_undisturbed_one_and_nothing_leaks():
    simulation = Simulation(seed=0).run(faults=1000)
    assert simulation.faults.counts.total() >= 1000
    assert simulation.faults.counts.keys() == SHARES.keys()
    counts = simulation.clients.counts + simulation.changes.counts
    assert counts["answers"] > 1000
    assert counts["answers from several workers"] > 100
    assert counts["answers through several gateways"] > 20
    assert counts["changes applied"] > 20


def test_without_faults_no_answer_moves_or_fails():
    counts = Simulation(seed=0).run(faults=0).clients.counts
    assert (+counts).keys() <= {"answers", "left early"}
    assert counts["answers"] > 5


def test_a_seed_replays_its_run_in_another_process_and_another_seed_does_not():
    command = [sys.executable, "-m", "tests.simulation", "--seed", "1", "--faults", "60"]
    replay = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": "7"}, capture_output=True, text=True)
    assert Simulation(seed=1).run(faults=60).digest in replay.stdout
    assert Simulation(seed=2).run(faults=60).digest not in replay.stdout


def forget_the_text_that_was_sent(monkeypatch):
    remainder = JobProgress.remainder

    def faulty(self):
        job = remainder(self)
        return replace(job, progress=tuple(replace(choice, text_length=0) for choice in job.progress))

    monkeypatch.setattr(JobProgress, "remainder", faulty)


def keep_a_dead_gateways_session(monkeypatch):
    attach = Router.attach

    async def faulty(self, previous):
        session_id = await attach(self, previous)
        self._sessions[session_id].heartbeat.elapsed = lambda: 0
        return session_id

    monkeypatch.setattr(Router, "attach", faulty)


def return_no_attempt_when_a_connection_breaks(monkeypatch):
    monkeypatch.setattr(Supervisor, "on_disconnect", lambda self, link, reason: None)


def stop_old_weights_while_they_stream(monkeypatch):
    monkeypatch.setattr(ServedModel, "is_idle", True)


@pytest.mark.parametrize(
    ("plant", "caught_as"),
    [
        (forget_the_text_that_was_sent, WrongAnswer),
        (keep_a_dead_gateways_session, Leak),
        (return_no_attempt_when_a_connection_breaks, LostAnswer),
        (stop_old_weights_while_they_stream, LostAnswer),
    ],
)
def test_a_planted_bug_is_caught(plant, caught_as, monkeypatch):
    """Over several seeds, since any change to the code changes what one seed does."""
    plant(monkeypatch)
    with pytest.raises(caught_as):
        for seed in range(10):
            Simulation(seed).run(faults=400)
