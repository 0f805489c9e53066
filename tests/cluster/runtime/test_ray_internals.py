import re

import pytest

from benchmarks.support.server import ROOT

PRIVATE = re.compile(
    r"\bray(\.\w+)*\._[a-z]|\bfrom ray\S* import .*\b_[a-z]|\bray\.(core|experimental)\b"
    r"|internal_kv|__ray_\w+__|__internal_head__|\b_get_local_state\b|\b_temp_dir\b"
)


def test_only_one_module_uses_rays_private_names():
    sources = [path for package in ("cluster", "workers") for path in (ROOT / package).rglob("*.py")]
    users = [path for path in sources if PRIVATE.search(path.read_text())]
    assert users == [ROOT / "cluster/runtime/ray_internals.py"]


@pytest.mark.parametrize("line", ["ray.util._x()", "from ray import _private", "actor.__ray_call__.remote()"])
def test_a_private_name_that_is_not_yet_in_use_would_be_found(line):
    assert PRIVATE.search(line)
