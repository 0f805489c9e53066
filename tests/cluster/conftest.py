import os
import shutil

import pytest

from benchmarks.support import free_engine, plugins
from benchmarks.support.server import Server


@pytest.fixture(scope="session")
def server(tiny_model, tiny_draft):
    """Tandem's own engine on the tiny pair. Tests share it, so they must leave it as they found it."""
    flags = ("--threads", 1, "--kv-cache-tokens", 32768, "--heartbeat-timeout", 120, *plugins.FLAGS)
    with Server("--model", tiny_model, "--draft", tiny_draft, *flags) as running:
        yield running


@pytest.fixture(scope="session")
def free_server(tiny_model):
    """An engine that costs nothing, with room for 8 running requests and 8 waiting ones."""
    flags = ("--max-sequences", 8, "--max-queue", 8, "--heartbeat-timeout", 120)
    with Server("--model", tiny_model, "--engine", free_engine.NAME, *flags) as running:
        yield running


@pytest.fixture(scope="session")
def tool():
    """The path of a program that is not Python's. Without it, the test is skipped."""

    def find(name):
        folders = [os.environ["PATH"], os.path.join(os.environ.get("DEPLOY_TOOLS", "/opt/tandem-test-tools"), "bin")]
        return shutil.which(name, path=os.pathsep.join(folders)) or pytest.skip(f"{name} is not installed")

    return find
