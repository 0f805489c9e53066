import subprocess
import sys

import pytest

from scripts import pick_torch
from scripts.pick_torch import pick

PINS = "numpy==2.4.6\ntorch==2.13.0\ntorchvision==0.28.0\n"
ROOT, URL = {"TORCH_INDEX_ROOT": "https://wheels.example/"}, {"TORCH_INDEX_URL": "https://mirror.example/torch"}


@pytest.mark.parametrize(
    ("cuda", "platform", "environment", "index"),
    [
        (None, "linux", {}, None),
        (None, "linux", {"TORCH_INDEX_URL": ""}, None),
        (None, "linux", ROOT, "https://wheels.example/cpu"),
        (None, "darwin", ROOT, None),
        (12, "linux", ROOT, "https://wheels.example/cu126"),
        (13, "linux", ROOT, None),
        (14, "linux", {}, None),
        (11, "linux", ROOT | URL, "https://mirror.example/torch"),
    ],
)
def test_the_build_follows_the_driver(cuda, platform, environment, index):
    assert pick(PINS, cuda, platform, environment) == [*(["--index-url", index] if index else []), "torch==2.13.0"]


@pytest.mark.parametrize(("cuda", "environment", "advice"), [(12, {}, "cu126 index"), (11, ROOT, "too old")])
def test_a_gpu_is_never_left_idle_in_silence(cuda, environment, advice):
    with pytest.raises(ValueError, match=advice):
        pick(PINS, cuda, "linux", environment)


def test_it_runs_before_anything_is_installed(tmp_path):
    script = tmp_path / "scripts" / "pick_torch.py"
    script.parent.mkdir()
    with open(pick_torch.__file__) as source:
        script.write_text(source.read())
    (tmp_path / "constraints.txt").write_text(PINS)
    printed = subprocess.check_output([sys.executable, "-S", script], env=URL, text=True)
    assert printed == "--index-url https://mirror.example/torch torch==2.13.0\n"
