"""The servers that `benchmarks.compare` sets against each other, all on loopback."""

import json
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import psutil

import tandem
from benchmarks.support.server import Server
from tandem.cluster.cli.bench.timing import Prompt, Timing, timed
from tandem.cluster.request_builder import conversation

WARM_UP = Prompt("warm-up", conversation("Count from one to five."), {"max_tokens": 12, "temperature": 0})
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Tandem:
    """`tandem serve`, timed at its gRPC client. Outside its turns it is frozen, so that it slows no peer."""

    def __init__(self, threads: int, *flags: str) -> None:
        self.server = Server("--threads", threads, "--heartbeat-timeout", 3600, "--step-timeout", 3600, *flags)
        self.server.__enter__()
        self.client = tandem.Client(self.server.grpc)
        self.answer = timed(self.client)
        self.answer(WARM_UP)
        self._processes = self.server.processes()
        self._signal(signal.SIGSTOP)

    @contextmanager
    def awake(self) -> Iterator[Self]:
        self._signal(signal.SIGCONT)
        time.sleep(0.5)  # every timer that it missed goes off now
        try:
            yield self
        finally:
            self._signal(signal.SIGSTOP)

    def __call__(self, prompt: Prompt) -> Timing:
        with self.awake():
            return self.answer(prompt)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._signal(signal.SIGCONT)
        self.client.close()
        self.server.stop()

    def _signal(self, number: int) -> None:
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class Llama:
    """llama-server, timed at a client of its streaming chat route. It uses no CPU when idle."""

    def __init__(self, folder: Path, threads: int, flags: str, slots: int = 1, context: int = 2048) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self._base = f"http://127.0.0.1:{port}"
        command = ["./llama-server", "--host", "127.0.0.1", "--port", port, "-t", threads, "-np", slots]
        command += ["-c", context, "--cache-ram", 0, *flags.split()]
        self._process = subprocess.Popen(
            list(map(str, command)), cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while not self._is_up():
            if self._process.poll() is not None:
                raise SystemExit(f"llama-server ended before it was ready: {command}")
            time.sleep(0.2)
        self(WARM_UP)

    def __call__(self, prompt: Prompt) -> Timing:
        options: dict[str, Any] = {"top_p": 1, "min_p": 0, **prompt.options}
        if options.pop("min_tokens", 0):
            options["ignore_eos"] = True  # there it bans the end token, as min_tokens does here
        if schema := options.pop("json_schema", None):
            options["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        body = json.dumps({"messages": prompt.input, "stream": True, **options}).encode()
        request = urllib.request.Request(
            f"{self._base}/v1/chat/completions", body, {"Content-Type": "application/json"}
        )
        timing = Timing(prompt.task)
        with _HTTP.open(request) as events:
            for event in (json.loads(line[6:]) for line in events if line.startswith(b"data: {")):
                if figures := event.get("timings"):
                    timing.mark(figures["predicted_n"] - len(timing.pieces))
                    timing.prompt_tokens = figures["prompt_n"] + figures.get("cache_n", 0)
                    # Under a schema it holds its first tokens back. Its own clock says when the first was made.
                    made = time.perf_counter() - figures["predicted_ms"] / 1000
                    timing.pieces[0] = min(timing.pieces[0], (made, timing.pieces[0][1]))
                    timing.cached_tokens = figures.get("cache_n", 0)
                    timing.drafted, timing.accepted = figures.get("draft_n", 0), figures.get("draft_n_accepted", 0)
                elif event["choices"][0]["delta"].get("content"):
                    timing.mark(1)
        return timing

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.wait()

    def _is_up(self) -> bool:
        with suppress(OSError), _HTTP.open(f"{self._base}/health"):
            return True
        return False


class OpenVino:
    """OpenVINO GenAI, in the environment `openvino` of the peers' folder. Linux gives all processes one clock."""

    def __init__(self, folder: Path, threads: int, draft: str) -> None:
        script = Path(__file__).with_name("openvino_peer.py")
        command = [folder / "openvino/bin/python", "-I", script, "openvino-target", str(threads), draft]
        self._process = subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self(WARM_UP)

    def __call__(self, prompt: Prompt) -> Timing:
        timing = Timing(prompt.task)
        print(json.dumps([prompt.input, prompt.options["max_tokens"]]), file=self._process.stdin, flush=True)
        timing.pieces = list(map(tuple, json.loads(self._process.stdout.readline())))
        return timing

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
