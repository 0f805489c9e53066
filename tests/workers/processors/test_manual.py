"""Runs the files that docs/processors.md tells a reader to write."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.workers.processors.rows import chain_of, named, processed

MANUAL = Path(__file__).parents[3] / "docs" / "processors.md"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The manual's files, and its package installed in `site`."""
    folder = tmp_path_factory.mktemp("manual")
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", MANUAL.read_text(), re.DOTALL):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    offline = ["--no-index", "--no-build-isolation", "--target", "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "./lipogram"], cwd=folder, check=True)
    return folder


def test_the_manuals_plugin_passes_the_manuals_test(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder / "site")
    runpy.run_path(folder / "test_lipogram.py")["test_lipogram"]()


def test_the_manuals_adapter_works(folder):
    plugins = {"typical": runpy.run_path(folder / "adapted.py")["Typical"]}
    assert 0 < processed(chain_of(plugins=plugins, processors=[named("typical", mass=0.9)])).isinf().sum() < 300


def test_the_manuals_plugin_is_found_by_a_server_and_called_over_grpc(folder, tiny_model, monkeypatch, capsys):
    import tandem
    from benchmarks.support.server import Server

    with Server("--model", tiny_model, env={"PYTHONPATH": str(folder / "site")}) as server:
        monkeypatch.setenv("TANDEM_SERVER", server.grpc)
        runpy.run_path(folder / "call.py")
        with tandem.Client() as client:
            [info] = [info for info in client.processors() if info.name == "lipogram"]
            biased = {"logit_bias": {client.tokenize("e")[0]: 100}, "max_tokens": 8, "min_tokens": 8}
            texts = [client.generate("x", **biased, processors={"lipogram": {"letter": c}}).text for c in "ze"]
    printed = capsys.readouterr().out
    assert printed and "e" not in printed.lower()
    assert texts[0] == "e" * 8 and "e" not in texts[1]
    assert info.description == "Write without one letter." and info.params_schema["required"] == ["letter"]
