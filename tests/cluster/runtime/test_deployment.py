import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.support.server import ROOT, isolated


@pytest.mark.timeout(1200)
def test_a_deployment_on_a_cluster_of_several_nodes(tiny_model):
    """The cases are in `joined_cases.py`. A cluster that is not private runs only where it can reach nothing."""
    namespace = isolated() or pytest.skip("this user cannot make namespaces")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # short, for the sake of Ray's socket files
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        own = {"HOME": home, "RAY_TMPDIR": home, "RAY_worker_niceness": str(os.nice(0)), "TINY_MODEL": tiny_model}
        cases = [sys.executable, "-m", "pytest", "-x", "--tb=short", "tests/cluster/runtime/joined_cases.py"]
        done = subprocess.run([*namespace, *cases], cwd=ROOT, env=os.environ | own, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
