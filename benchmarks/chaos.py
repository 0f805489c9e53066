"""Seeded streams through two gateways on two split workers, while each kind of process is killed and frozen.

    python -m benchmarks.chaos [--streams 56] [--faults 50] [--stages 2] [--heartbeat-timeout 15] [--kinds KIND ...]

Each stream is asked for again as soon as it ends, until the last fault is over. Every answer must equal the
undisturbed one in its text, token ids, logprobs and finish. The model is the tiny one, so a pause is recovery itself.

A fault comes once every stream runs again after the last. It does not wait for the replacement of another kind of
process: a router is often lost while a worker is still loading.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from benchmarks.support import plugins
from benchmarks.support.server import TIMEOUT, Server, is_running, until
from tandem import AsyncClient, RequestError
from tandem.cluster.answer import Answer, join
from tandem.cluster.runtime.private_ray import PrivateRay

# A freeze costs time and no CPU, so each follows a fault whose replacement has yet to load.
KINDS = (
    *("kill-worker", "freeze-router", "kill-gateway", "kill-stage", "freeze-gateway"),
    *("kill-router", "freeze-stage", "kill-gateway", "kill-router", "freeze-worker"),
)
WORKERS = 2
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 20, "maxLength": 40},
        "scores": {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 10, "maxItems": 20},
    },
    "required": ["name", "scores"],
    "additionalProperties": False,
}
STATEFUL = ["argmax_penalty"]
MIXES: tuple[dict, ...] = (
    {"temperature": 0, "repetition_penalty": 1.3, "ignore_eos": True},
    {"json_schema": json.dumps(SCHEMA)},
    {"processors": STATEFUL, "logprobs": 2, "ignore_eos": True},
    {"n": 3, "logprobs": 1},  # its choices end at different times
    {"stop": ["e the", "r fox", "1, 2"], "ignore_eos": True, "top_p": 0.9},  # text is often held back
    {"regex": "([a-z]{2,6}é ){30}", "n": 2, "processors": STATEFUL},
    {"frequency_penalty": 0.5, "bad_words": ["fox"], "min_tokens": 30, "draft_tokens": 4},
)


@dataclass
class Fault:
    kind: str
    pause: float = 0.0  # the longest that a stream waited for a message, from this fault to the next


@dataclass
class Outcome:
    faults: list[Fault] = field(default_factory=list)
    answers: int = 0
    moved: int = 0  # answers that came from more than one worker
    resumed: int = 0  # and through more than one gateway
    wrong: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    last_message_at: dict[str, float] = field(default_factory=dict)  # by stream


def mixed_requests(count: int, max_tokens: int) -> list[dict]:
    return [
        {
            "request_id": f"chaos-{seed}",
            "prompt": f"{seed}: the quick red fox" + " jumps over the dog" * (seed % 5),
            "seed": seed,
            "max_tokens": max_tokens + seed % 17,
            **mix,
        }
        for seed, mix in zip(range(count), itertools.cycle(MIXES), strict=False)
    ]


def start_server(model: str, draft: str, heartbeat_timeout: float, *flags: object, env: dict | None = None) -> Server:
    sizes = ("--workers", WORKERS, "--threads", 1, "--max-sequences", 512, "--kv-cache-tokens", 131072)
    flags = (*sizes, "--heartbeat-timeout", heartbeat_timeout, *plugins.FLAGS, *flags)
    return Server("--model", model, "--draft", draft, *flags, env=env)


class Gateways:
    """The gateways of one deployment. `start` starts another on a given port, in place of one that was killed."""

    def __init__(self, servers: list[Server], start: Callable[[str], Server] | None = None) -> None:
        self.servers, self.addresses = servers, [server.grpc for server in servers]
        self._start = start

    def replace(self, killed: Server) -> None:
        killed.stop()
        self.servers[self.servers.index(killed)] = self._start(killed.grpc.rpartition(":")[2])

    def any_ready(self) -> Server:
        return next(server for server in self.servers if server.channel)

    def busiest(self) -> Server:
        """Once all are ready."""
        ready = [server if server.channel else server.wait_ready() for server in self.servers]
        return max(ready, key=lambda server: server.metric("tandem_open_streams"))


@contextlib.contextmanager
def two_gateways(model: str, draft: str, heartbeat_timeout: float, stages: int) -> Iterator[Gateways]:
    """On a Ray that belongs to neither, so that it outlives them."""
    ray, servers = PrivateRay(num_cpus=WORKERS * stages), []

    def start(port: str) -> Server:
        flags = ("--address", ray.address(), "--port", port, "--pipeline-parallel-size", stages)
        return start_server(model, draft, heartbeat_timeout, *flags, env=ray.environment)

    try:
        servers += [start("0"), start("0")]
        for server in servers:
            server.wait_ready()
        yield Gateways(servers, start)
    except BaseException:
        for server in servers:
            print(*[line for line in server.log().splitlines() if " INFO request " not in line][-30:], sep="\n")
        raise
    finally:
        for server in servers:
            server.process.kill()
            server.stop()
        ray.stop()


def content(answer: Answer) -> list[tuple]:
    """All of an answer but how fast it came."""
    return [(c.text, c.token_ids, c.logprobs, c.finish_reason, c.matched_stop) for c in answer.choices]


async def run(gateways: Gateways, requests: list[dict], kinds: list[str], heartbeat_timeout: float) -> Outcome:
    outcome, over = Outcome(), asyncio.Event()
    await asyncio.to_thread(gateways.any_ready().ready_workers, WORKERS)
    options = {"timeout": 2 * TIMEOUT, "heartbeat_timeout": heartbeat_timeout}
    async with (
        AsyncClient(gateways.addresses, **options) as first,
        AsyncClient(gateways.addresses[::-1], **options) as second,
        asyncio.TaskGroup() as streams,
    ):
        undisturbed = await asyncio.gather(*(first.generate(**request) for request in requests))
        for client, request, answer in zip(itertools.cycle((first, second)), requests, undisturbed, strict=False):
            outcome.last_message_at[request["request_id"]] = time.monotonic()
            streams.create_task(_ask_until(over, client, request, content(answer), outcome))
        for kind in kinds:
            await asyncio.to_thread(_inject, gateways, kind, outcome)
        over.set()
    return outcome


async def _ask_until(
    over: asyncio.Event, client: AsyncClient, request: dict, undisturbed: list[tuple], outcome: Outcome
) -> None:
    name = request["request_id"]
    while not over.is_set():
        parts = []
        try:
            async for part in client.stream(**request):
                parts.append(part)
                before, outcome.last_message_at[name] = outcome.last_message_at[name], time.monotonic()
                for fault in outcome.faults[-1:]:
                    fault.pause = max(fault.pause, outcome.last_message_at[name] - before)
        except RequestError as error:
            outcome.lost.append(f"{name}: {error.code}: {error}")
            await asyncio.sleep(1)
            continue
        outcome.answers += 1
        outcome.moved += len({part.worker_id for part in parts}) > 1
        outcome.resumed += parts[-1].usage.resumes > 0
        if content(join(parts)) != undisturbed:
            outcome.wrong.append(name)


def _inject(gateways: Gateways, kind: str, outcome: Outcome) -> None:
    """One fault, on the busiest process of its kind. Returns when every stream runs again."""
    action, target = kind.split("-")
    gateway = gateways.busiest() if target == "gateway" else gateways.any_ready()
    pid = gateway.process.pid if target == "gateway" else _pid_of(target, gateway)
    outcome.faults.append(fault := Fault(kind))
    os.kill(pid, signal.SIGKILL if action == "kill" else signal.SIGSTOP)
    if kind == "kill-gateway":
        gateways.replace(gateway)
    elif kind != "freeze-gateway":  # nothing ends that one: its clients leave it
        until(lambda: not is_running(pid), "the process to end")
    time.sleep(1)  # what was on its way still arrives
    since = time.monotonic()
    until(lambda: min(outcome.last_message_at.copy().values()) > since, "every stream's next message")
    if kind == "freeze-gateway":
        os.kill(pid, signal.SIGCONT)
    so_far = f"{outcome.answers} answers, {len(outcome.wrong)} wrong, {len(outcome.lost)} lost"
    print(f"{len(outcome.faults)}. {kind}: a pause of {fault.pause:.1f} s; {so_far}", flush=True)


def _pid_of(target: str, gateway: Server) -> int:
    def find() -> int:
        with contextlib.suppress(grpc.RpcError):
            status = gateway.status()
            if target == "router":
                return status.router_pid
            ready = [worker for worker in status.workers if worker.ready and is_running(worker.pid)]
            if len(ready) == WORKERS and (worker := max(ready, key=lambda w: w.running_requests)).running_requests:
                return worker.stages[0].pid if target == "stage" else worker.pid  # the worker is its own last stage
        return 0

    return until(find, f"a busy {target}")


def main() -> None:
    from tandem.testing.tiny_model import write_tiny_model

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=56)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--stages", type=int, default=2, choices=(1, 2))
    parser.add_argument("--heartbeat-timeout", type=float, default=15)
    parser.add_argument("--kinds", nargs="+", choices=sorted(set(KINDS)), default=KINDS, help="repeated in this order")
    arguments = parser.parse_args()
    possible = [kind for kind in arguments.kinds if arguments.stages > 1 or "stage" not in kind]
    kinds = list(itertools.islice(itertools.cycle(possible), arguments.faults))
    with tempfile.TemporaryDirectory() as folder:
        model, draft = write_tiny_model(Path(folder, "model")), write_tiny_model(Path(folder, "draft"), noise=0.1)
        with two_gateways(str(model), str(draft), arguments.heartbeat_timeout, arguments.stages) as gateways:
            requests = mixed_requests(arguments.streams, 100)
            outcome = asyncio.run(run(gateways, requests, kinds, arguments.heartbeat_timeout))
    print(
        f"{outcome.answers} answers, {outcome.moved} from more than one worker and {outcome.resumed} through more "
        f"than one gateway: {len(outcome.wrong)} wrong, {len(outcome.lost)} lost",
        *outcome.wrong[:10],
        *outcome.lost[:10],
        "| fault | times | median pause | longest pause |\n| --- | --- | --- | --- |",
        sep="\n",
    )
    for kind in sorted(set(kinds), key=lambda kind: (kind.startswith("freeze"), kind)):
        pauses = [fault.pause for fault in outcome.faults if fault.kind == kind]
        print(f"| {kind} | {len(pauses)} | {statistics.median(pauses):.1f} s | {max(pauses):.1f} s |")
    raise SystemExit(1 if outcome.wrong or outcome.lost else 0)


if __name__ == "__main__":
    main()
