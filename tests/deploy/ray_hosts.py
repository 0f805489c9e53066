"""A Ray cluster on test hosts: a head with no CPUs that runs `tandem serve`, and hosts of one CPU each."""

import os
import secrets
import shlex
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import yaml

from tandem.workers.models.cpu.jit.kernel import cache_folder
from tests.deploy.hosts import PROJECT, Box, Host, Network, boxed, make_root, require_namespaces
from tests.deploy.tools import CHECKOUT, tool, wait_until

HEAD, KEY = "192.0.2.10", "open-sesame"
RAY_START = "ray start --object-store-memory=200000000 --disable-usage-stats --include-log-monitor=false"
TANDEM = "python -m tandem.cluster.cli"


class RayHosts(ExitStack):
    """`settings` are those of `tandem serve`, and `folders` what the hosts must see besides the project."""

    def __init__(self, settings, folders):
        super().__init__()
        require_namespaces()
        self.work = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.network = self.enter_context(Network())
        self.hosts, self.boxes = {}, {}
        (self.work / "settings.yaml").write_text(yaml.safe_dump(settings | {"host": HEAD}, sort_keys=False))
        self._read = PROJECT | {str(each): each for each in folders} | {"/settings.yaml": self.work / "settings.yaml"}
        self._env = {
            "PATH": f"{sys.prefix}/bin:/usr/bin",
            "PYTHONPATH": f"{CHECKOUT}:{CHECKOUT}/examples/plugin",
            "HF_HUB_OFFLINE": "1",
            "TANDEM_API_KEY": KEY,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "none",
            "RAY_worker_niceness": str(os.nice(0)),
            # All hosts share this machine's cores, so they do without Ray's metrics.
            "RAY_enable_metrics_collection": "0",
            "REPORTER_UPDATE_INTERVAL_MS": "3600000",
        }

    def start_head(self):
        """It stays up when its gateway ends."""
        ray = f"{RAY_START} --head --node-ip-address={HEAD} --num-cpus=0 --include-dashboard=false --no-monitor"
        serve = f"{TANDEM} serve --config /settings.yaml --address {HEAD}:6379; touch /ended"
        self._boot("head", f"{ray} && ( ({serve}) & touch /commands; tail -f /commands | sh)")
        wait_until((self.work / "head/commands").exists, "the start of Ray's head", 180, self.logs)

    def add_host(self, name):
        self._boot(name, f"{RAY_START} --address={HEAD}:6379 --node-ip-address=$ADDRESS --num-cpus=1 --block")

    def wait_until_served(self):
        def is_ready():
            assert not (self.work / "head/ended").exists(), self.logs()
            assert all(box.process.poll() is None for box in self.boxes.values()), self.logs()
            return "Tandem is ready" in self.log("head")

        wait_until(is_ready, "the gateway's start", 600, self.logs)

    def on_head(self, *words):
        """The output of a command that has succeeded there."""
        output = self.work / "head/output"
        output.unlink(missing_ok=True)
        with (self.work / "head/commands").open("a") as commands:
            print(f"{shlex.join(words)} >/partial </dev/null && mv /partial /output", file=commands)
        wait_until(output.exists, f"the end of {words}", 120, self.logs)
        return output.read_text()

    def vanish(self, name):
        """As a power cut does: no connection is closed."""
        self.hosts[name].plug(False)
        self.boxes[name].kill()

    def actors(self, name, *classes):
        """The processes on that host of the actors of those classes."""
        titles = tuple(f"ray::{each}" for each in classes)
        return [process for process in self.boxes[name].processes() if "".join(process.cmdline()).startswith(titles)]

    def log(self, name):
        return self.boxes[name].log_path.read_text(errors="replace")

    def logs(self):
        return "\n".join(box.log() for box in self.boxes.values())

    def _boot(self, name, script):
        host = self.hosts[name] = Host(self.network, name, f"192.0.2.{10 + len(self.hosts)}")
        root = make_root(self.work / name)
        (root / "etc/hosts").write_text(f"127.0.0.1 localhost\n{host.address} {name}\n")
        (root / "root/ray_bootstrap_config.yaml").write_text("{}\n")  # else Ray looks for a cloud's metadata service
        cache_folder().mkdir(parents=True, exist_ok=True)
        words = boxed(
            root,
            [tool("tini"), "--", "sh", "-c", script],
            host=host,
            env=self._env | {"ADDRESS": host.address},
            read=self._read,
            write={"/root/.cache/tandem/kernels": cache_folder()},
        )
        self.boxes[name] = Box(words, self.work / f"{name}.log")
        self.callback(self.boxes[name].kill)
