"""A Ray for one server, which listens on loopback and connects to no other host.

A watchdog process starts it, in its own process group. So a Ctrl-C does not reach Ray while streams are finishing, Ray
never forks the server, and however the server ends, the watchdog sees its pipe close and removes Ray and its files.
"""

import contextlib
import ctypes
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from tandem.workers.errors import StartupError

_USERS_HOME = "_TANDEM_USERS_HOME"
_TRIES = 3
_FOLDER_PREFIX, _SERVER_FILE = "tandem-", "server.json"
_VITAL = ("gcs_server", "raylet")
_PR_SET_CHILD_SUBREAPER = 36
_MAX_TEMP_DIR = 24  # Ray's socket files lie some 80 characters deeper, and such a path may have 107

_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback too
}

# Each of these is a timer that takes CPU from the engine. One node with a few actors needs none of them often.
_QUIET = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "2000",
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "10000",
    "RAY_object_manager_timer_freq_ms": "2000",
    "RAY_local_fs_monitor_interval_ms": "10000",
    "RAY_kill_idle_workers_interval_ms": "5000",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "3600",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_health_check_failure_threshold": "1000000",  # a single node that misses a check is only busy
}


@dataclass(frozen=True, slots=True)
class PrivateServer:
    """What another process of the same user needs in order to join a server's private Ray."""

    name: str
    config_file: str | None
    pid: int
    address: str
    environment: dict[str, str]


class PrivateRay:
    """Starts at once, in the background. A process that joins it needs `environment` before it imports Ray."""

    def __init__(self, **resources: Any) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=_parent_folder()))
        # Ray asks the clouds' metadata addresses who its provider is, unless its HOME has this file.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        quiet = {name: os.environ.get(name, value) for name, value in _QUIET.items()}
        self.environment = quiet | _PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        inherited = {name: value for name, value in os.environ.items() if name != "TANDEM_API_KEY"}
        own = {
            "HOME": str(self.folder),
            _USERS_HOME: str(Path.home()),
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),  # under another HOME, user site-packages are lost
            "RAY_worker_niceness": str(os.nice(0)),
        }
        with (self.folder / "watchdog.log").open("wb") as log:
            self._watchdog = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(self.folder), json.dumps(resources), str(_TRIES)],
                env=inherited | self.environment | own,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                process_group=0,
                bufsize=0,
            )
        self._started, self._ended = Future[dict[str, str]](), Future[dict[str, str]]()
        threading.Thread(target=self._read_watchdog, daemon=True).start()

    def _read_watchdog(self) -> None:
        assert self._watchdog.stdout
        for message in (self._started, self._ended):
            message.set_result(json.loads(self._watchdog.stdout.readline() or '{"error": "its watchdog ended"}'))

    def address(self) -> str:
        """Wait until Ray is up."""
        started = self._started.result()
        if "error" in started:
            raise StartupError(f"Ray did not start: {started['error']}")
        return str(started["address"])

    def publish(self, name: str, config_file: Path | None) -> None:
        """For `find_servers`. Only this user can enter the folder, so the token stays with that user."""
        file = os.path.realpath(config_file.expanduser()) if config_file else None
        server = PrivateServer(name, file, os.getpid(), self.address(), self.environment)
        (self.folder / _SERVER_FILE).write_text(json.dumps(asdict(server)))

    def failure(self) -> str:
        """Wait until Ray, once it is up, has lost a process that it cannot do without. Returns the message."""
        self.address()
        return f"the private Ray is lost, because {self._ended.result()['error']}: start the server again"

    def stop(self) -> None:
        """Return once every process has ended."""
        assert self._watchdog.stdin
        self._watchdog.stdin.close()
        try:
            self._watchdog.wait(60)
        except subprocess.TimeoutExpired:
            self._watchdog.kill()
            self._watchdog.wait()
        with contextlib.suppress(ProcessLookupError, PermissionError):  # what a watchdog that was killed has left
            os.killpg(self._watchdog.pid, signal.SIGKILL)
        shutil.rmtree(self.folder, ignore_errors=True)


def find_servers() -> list[PrivateServer]:
    """This user's running servers on a private Ray."""
    servers = []
    for folder in sorted(Path(_parent_folder()).glob(f"{_FOLDER_PREFIX}*")):
        with contextlib.suppress(OSError, ValueError):  # the server is starting or ending
            if folder.lstat().st_uid == os.getuid():
                servers.append(PrivateServer(**json.loads((folder / _SERVER_FILE).read_text())))
    return [server for server in servers if psutil.pid_exists(server.pid)]


def _parent_folder() -> str:
    return parent if len(parent := tempfile.gettempdir()) <= _MAX_TEMP_DIR else "/tmp"


def restore_home() -> None:
    """In an actor of a private Ray: go back to the user's HOME, where caches and plugins' files are."""
    if home := os.environ.get(_USERS_HOME):
        os.environ["HOME"] = home


def _run_watchdog(folder: str, resources: dict[str, Any], tries: int) -> None:
    answer = os.dup(1)
    os.dup2(2, 1)
    if sys.platform == "linux":  # the children of a raylet that is killed become this process's, and so are found
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    watcher = threading.Thread(target=_end_with_server, args=(folder,))
    watcher.start()
    try:
        from tandem.cluster.runtime.ray_internals import start_local  # here, so that the server does not import Ray

        started = {"address": start_local(folder, resources)}
    except Exception as error:
        if tries > 1 and "timed out" in str(error).lower():  # a busy machine can exceed Ray's fixed limits
            _kill_descendants()
            psutil.wait_procs(psutil.Process().children(), 5)  # else they would be taken for the next try's
            os.dup2(answer, 1)
            os.execv(sys.executable, [*sys.orig_argv[:-1], str(tries - 1)])
        started = {"error": " ".join(str(error).split())[:300]}
    _tell_server(answer, started)
    for process in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if (name := process.name()) in _VITAL:
                threading.Thread(target=_report_end, args=(answer, process, name), daemon=True).start()
    watcher.join()


def _report_end(answer: int, process: psutil.Process, name: str) -> None:
    process.wait()
    _tell_server(answer, {"error": f"its {name} ended"})


def _tell_server(answer: int, message: dict[str, str]) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(answer, f"{json.dumps(message)}\n".encode())


def _end_with_server(folder: str) -> None:
    """Kills Ray's processes outright: they hold no state to save, and a frozen one would ignore SIGTERM."""
    os.read(0, 1)
    _kill_descendants()
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _kill_descendants() -> None:
    def running(process: psutil.Process) -> bool:
        try:
            process.kill()
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    deadline, remaining = time.monotonic() + 30, psutil.Process().children(recursive=True)
    while (remaining := list(filter(running, remaining))) and time.monotonic() < deadline:
        time.sleep(0.02)
        remaining = list({*remaining, *psutil.Process().children(recursive=True)})


if __name__ == "__main__":
    _run_watchdog(sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3]))
