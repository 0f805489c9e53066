import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# Ray reads these on import. They keep it on loopback, and quiet.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # else a call that a test forgot to replace starts Ray with its defaults
# The suite runs on CPU wherever it is, and GPU kernels in Triton's interpreter, which reads this on import.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["TRITON_INTERPRET"] = "1"

pytest_plugins = ["tests.servers"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

LONGEST_FILE = "tests/workers/speculation/test_exactness.py"


def pytest_collection_modifyitems(items):
    """Files run two at a time, so the longest must not start last."""
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST_FILE))


@pytest.fixture
def quiet_interpreter():
    """Triton's interpreter computes masked lanes with numpy, which warns of what a GPU ignores."""
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer random Llama, with a byte-level tokenizer and a chat template."""
    from tandem.testing.tiny_model import write_tiny_model

    return str(write_tiny_model(tmp_path_factory.mktemp("tiny-model")))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    """A noisy copy of `tiny_model`, which agrees with it on some tokens and not on others."""
    from tandem.testing.tiny_model import write_tiny_model

    return str(write_tiny_model(tmp_path_factory.mktemp("tiny-draft"), noise=0.1))
