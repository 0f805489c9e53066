"""The programs that these tests drive. `tests/deploy/install-tools` installs them."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
PREFIX = Path(os.environ.get("DEPLOY_TOOLS", "/opt/tandem-test-tools"))


def tool(name):
    path = shutil.which(name, path=f"{PREFIX}/bin:{os.environ['PATH']}:/usr/sbin")
    if path is None:
        pytest.skip(f"{name} is not installed: run tests/deploy/install-tools")
    return path


def run(*command, **options):
    """The command's output. A failure shows all that it printed."""
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command[-12:]} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout


def wait_until(condition, what, seconds, explain=str):
    """The first true value of `condition`. `explain` gives the logs for a failure."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"{what} did not happen in {seconds} s\n{explain()}"
        time.sleep(min(0.3 + waited / 10, 5))  # asking takes CPU from what is awaited
    return value
