"""Files from release 0.1.0. It read `tandem.yaml` as `settings.json`, and each batch was killed after two lines."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tandem.cluster.cli import app
from tandem.cluster.settings import Settings

FILES = Path(__file__).with_name("written_by_0.1.0")
FLAGS = json.loads((FILES / "flags.json").read_text())


def test_a_released_config_file_gives_the_same_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TANDEM_")]:
        monkeypatch.delenv(name)
    released = json.loads((FILES / "settings.json").read_text())
    assert Settings.load({}, FILES / "tandem.yaml").model_dump(mode="json", include=set(released)) == released


@pytest.mark.parametrize("name", FLAGS)
def test_a_released_batch_goes_on_with_only_its_unanswered_lines(name, smol_server, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files"))
    results = Path(f"{name}.results.jsonl")
    before = results.read_bytes()
    # The third request is long, so that the kill came in time. Keys follow from content, so it can be left out.
    first, second, _, fourth = Path("requests.jsonl").read_bytes().splitlines(keepends=True)
    Path("short.jsonl").write_bytes(first + second + fourth)
    arguments = ["batch", "short.jsonl", "-o", str(results), "--server", smol_server.grpc, *shlex.split(FLAGS[name])]
    assert "3 answered, 0 failed (2 from an earlier run)" in CliRunner().invoke(app, arguments).output
    assert json.loads(results.read_bytes().removeprefix(before))["line"] == 3
