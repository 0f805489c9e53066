"""A check that goes wrong costs only its own results."""

import json
import os
import signal
import tempfile
import time
from pathlib import Path

import pytest

from benchmarks.gpu import runner
from benchmarks.gpu.results import Report, at_least, at_most, check, figure
from benchmarks.gpu.runner import Part, run_part
from tandem.workers.errors import StartupError


def fine():
    yield check("fine", True, tempfile.mkdtemp())


def wrong():
    yield check("wrong", False, "")


def raises():
    yield figure("before", float("nan"), "ms")
    raise StartupError("asked for\nand more")


def crashes():
    os.kill(os.getpid(), signal.SIGKILL)


def hangs():
    time.sleep(600)


def outcome(tmp_path, *checks, seconds=60, toy=False):
    report = Report(tmp_path / "gpu.json", toy=toy)
    part = Part({"device": "none"}, {f"{index} {each.__name__}": each for index, each in enumerate(checks)})
    run_part("part", lambda name: part, report, seconds)
    return report.finish(), json.loads((tmp_path / "gpu.json").read_text())["parts"]["part"]["results"]


def test_the_checks_after_one_that_fails_raises_or_crashes_still_run(tmp_path):
    status, results = outcome(tmp_path, wrong, raises, crashes, fine)
    assert status == 1
    assert [(each["name"], each["status"], each["detail"]) for each in results[:-1]] == [
        ("wrong", "FAILED", ""),
        ("before", "measured", ""),
        ("1 raises", "ERROR", "StartupError: asked for"),
        ("2 crashes", "ERROR", "its process ended with status -9"),
    ]
    assert results[-1]["status"] == "passed" and not Path(results[-1]["detail"]).exists()


def test_a_check_that_hangs_is_stopped_and_the_next_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "CHECK_SHARE", 0.05)
    assert [each["status"] for each in outcome(tmp_path, hangs, fine, seconds=40)[1]] == ["ERROR", "passed"]


def test_the_checks_for_which_a_part_has_no_time_left_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "CHECK_SHARE", 1)
    _, (_, left) = outcome(tmp_path, hangs, fine, seconds=2)
    assert (left["name"], left["status"], left["detail"][:7]) == ("1 fine", "ERROR", "not run")


@pytest.mark.parametrize(
    ("result", "toy", "status"),
    [
        (at_least("aim", 75, 75, "%"), False, 0),
        (at_least("aim", 74, 75, "%"), False, 3),
        (at_most("aim", 2, 1, "%"), False, 3),
        (at_most("aim", 2, 1, "%"), True, 0),
    ],
)
def test_a_missed_aim_has_its_own_exit_status_except_in_a_toy_run(tmp_path, result, toy, status):
    assert outcome(tmp_path, lambda: [result], toy=toy)[0] == status


def test_a_machine_without_a_gpu_gets_one_line(tmp_path):
    def open_part(name):
        raise StartupError("no GPU")

    with pytest.raises(SystemExit, match="Error: no GPU"):
        run_part("part", open_part, Report(tmp_path / "gpu.json", toy=False), 60)
