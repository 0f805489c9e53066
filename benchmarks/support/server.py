"""A real `tandem serve` in a process of its own, for tests and benchmarks."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tandem.cluster import wire
from tandem.cluster.answer import join
from tandem.protos import inference_pb2 as pb
from tandem.protos.inference_pb2_grpc import InferenceStub

ROOT = Path(__file__).parents[2]
TANDEM = (sys.executable, "-m", "tandem.cluster.cli")
TIMEOUT = 300  # seconds: only a failing test ever waits this long


def until(condition, what="the condition", seconds=TIMEOUT):
    """The first true value of `condition()`."""
    deadline, pause = time.monotonic() + seconds, 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause := min(pause * 1.5, 0.25))
    return value


def whole(messages):
    """A stream's messages as one `Answer`."""
    return join(map(wire.answer_from_proto, messages))


def isolated():
    """The start of a command that has loopback and no other network, and sees no process but its own."""
    command = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
    works = shutil.which("unshare") and not subprocess.run([*command, "true"], capture_output=True).returncode
    return command if works else None


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    """Starts at once. `with` waits until it is ready, and stops it afterwards."""

    def __init__(self, *arguments, env=None, prefix=(), credentials=None):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self._credentials = credentials
        self._mark = uuid.uuid4().hex
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TANDEM_")}
        ports = [f"{flag}=0" for flag in ("--port", "--http-port") if flag not in arguments]
        self.process = subprocess.Popen(
            [*prefix, *TANDEM, "serve", *ports, *map(str, arguments)],
            env=inherited | {"SERVER_UNDER_TEST": self._mark} | (env or {}),
            cwd=ROOT,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        self.channel = None

    def __enter__(self):
        try:
            return self.wait_ready()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, failure, *_):
        self.stop()
        if failure:
            events = [line for line in self.log().splitlines() if " INFO request " not in line]
            print("The server's log:", *events[-50:], sep="\n", file=sys.stderr)

    def wait_ready(self):
        def ready_line():
            assert self.process.poll() is None, self.log()
            return re.search(r"Tandem is ready: gRPC (\S+), HTTP (\S+),", self.log())

        self.grpc, self.http = until(ready_line, "the ready line").groups()
        options = (*wire.CHANNEL_OPTIONS, ("grpc.enable_http_proxy", 0))
        if self._credentials:
            self.channel = grpc.secure_channel(self.grpc, self._credentials, options)
        else:
            self.channel = grpc.insecure_channel(self.grpc, options)
        self.stub = InferenceStub(self.channel)
        return self

    def stop(self):
        if self.channel:
            self.channel.close()
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(90)
            self.process.kill()
        self.process.wait()

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def processes(self):
        """All that this server has started and that still runs, whoever its parent is by now."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("SERVER_UNDER_TEST") == self._mark:
                    found += [process, *process.children(recursive=True)]
        return [process for process in set(found) if is_running(process.pid)]

    def status(self):
        return self.stub.GetStatus(pb.GetStatusRequest(), timeout=TIMEOUT)

    def ready_workers(self, count):
        """Wait for that many, and return them."""

        def found():
            with contextlib.suppress(grpc.RpcError):
                ready = [worker for worker in self.status().workers if worker.ready and is_running(worker.pid)]
                return ready if len(ready) == count else None

        return until(found, f"{count} ready worker(s)")

    def is_idle(self):
        status = self.status()
        return not (status.queued_requests or any(w.running_requests or w.used_blocks for w in status.workers))

    def is_healthy(self):
        answer = health_pb2_grpc.HealthStub(self.channel).Check(health_pb2.HealthCheckRequest(), timeout=TIMEOUT)
        return answer.status == health_pb2.HealthCheckResponse.SERVING

    def get(self, path):
        """The status and the text of an HTTP answer."""
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.http + path) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples of that name with these labels."""
        samples = [one for family in text_string_to_metric_families(self.get("/metrics")[1]) for one in family.samples]
        return sum(one.value for one in samples if one.name == name and labels.items() <= one.labels.items())
