"""Models that cost nothing and still answer differently: each folder has a mark, which shifts every token."""

import json
import shutil
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import yaml

from benchmarks.support.free_engine import FreeEngine
from benchmarks.support.server import ROOT, TANDEM, TIMEOUT
from tandem.workers.errors import StartupError

ENGINE = "tests.cluster.fleet.marked:MarkedEngine"
BROKEN = -1  # the mark of a model that the gateway can load, and no worker
STUCK = -2  # and of one that a worker never finishes loading


class MarkedEngine(FreeEngine):
    def setup(self, config):
        super().setup(config)
        self.mark = json.loads(Path(config.model, "generation_config.json").read_text())["mark"]
        if self.mark == BROKEN:
            raise StartupError("these weights are broken")
        if self.mark == STUCK:
            threading.Event().wait()

    def add(self, job):
        super().add(replace(job, request=job.request.model_copy(update={"seed": self.mark})))


class Workshop:
    """A folder with a config file, and the marked copies of a model that it names."""

    def __init__(self, folder, tiny_model, **top_level):
        self.file = folder / "tandem.yaml"
        self._folder, self._tiny_model = folder, tiny_model
        self._top_level = {"engine": ENGINE, "threads": 1, **top_level}

    def model(self, mark, **settings):
        path = shutil.copytree(self._tiny_model, self._folder / f"mark{mark}", dirs_exist_ok=True)
        (path / "generation_config.json").write_text(json.dumps({"mark": mark}))
        return {"model": str(path), **settings}

    def write(self, **models):
        self.file.write_text(yaml.safe_dump({**self._top_level, "models": models}, sort_keys=False))
        return self.file

    def apply(self, *flags, env=None):
        command = [*TANDEM, "apply", self.file, *flags]
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=TIMEOUT)
