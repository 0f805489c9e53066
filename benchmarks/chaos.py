"""Seeded streams on two real workers, while workers and the router are killed and frozen.

    python -m benchmarks.chaos [--streams 200] [--faults 20] [--heartbeat-timeout 15]

Each stream is asked for again as soon as it ends, until the last fault is over. Every answer must equal the
undisturbed one in its text, token ids, logprobs and finish. The model is the tiny one, so a pause is recovery itself.
"""

import argparse
import asyncio
import itertools
import json
import os
import signal
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from benchmarks.support import plugins
from benchmarks.support.server import TIMEOUT, Server, is_running, until, whole
from tandem.cluster import wire
from tandem.cluster.answer import Answer
from tandem.protos import inference_pb2 as pb
from tandem.protos.inference_pb2_grpc import InferenceStub

KINDS = ("kill worker", "kill router", "freeze worker", "kill worker", "freeze router")
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 20, "maxLength": 40},
        "scores": {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 10, "maxItems": 20},
    },
    "required": ["name", "scores"],
    "additionalProperties": False,
}
STATEFUL = [pb.Processor(name="argmax_penalty")]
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
    at: float
    worker_id: str  # empty for the router
    pauses: list[float] = field(default_factory=list)  # one per stream that it hit


@dataclass
class Outcome:
    faults: list[Fault] = field(default_factory=list)
    answers: int = 0
    moved: int = 0  # answers that came from more than one worker
    wrong: list[str] = field(default_factory=list)
    last_message_at: dict[str, float] = field(default_factory=dict)  # when each stream last got a message


def mixed_requests(count: int, max_tokens: int) -> list[pb.GenerateRequest]:
    return [
        pb.GenerateRequest(
            request_id=f"chaos-{seed}",
            prompt=f"{seed}: the quick red fox" + " jumps over the dog" * (seed % 5),
            seed=seed,
            max_tokens=max_tokens + seed % 17,
            **mix,
        )
        for seed, mix in zip(range(count), itertools.cycle(MIXES), strict=False)
    ]


def start_server(model: str, draft: str, heartbeat_timeout: float) -> Server:
    sizes = ("--workers", 2, "--threads", 1, "--max-sequences", 512, "--kv-cache-tokens", 131072)
    return Server("--model", model, "--draft", draft, *sizes, "--heartbeat-timeout", heartbeat_timeout, *plugins.FLAGS)


def content(answer: Answer) -> list[tuple]:
    """All of an answer but how fast it came."""
    return [(c.text, c.token_ids, c.logprobs, c.finish_reason, c.matched_stop) for c in answer.choices]


async def run(server: Server, requests: list[pb.GenerateRequest], kinds: list[str]) -> Outcome:
    outcome, over = Outcome(), asyncio.Event()
    async with grpc.aio.insecure_channel(server.grpc, wire.CHANNEL_OPTIONS) as channel:
        stub = InferenceStub(channel)
        undisturbed = await asyncio.gather(*(stub.Generate(request, timeout=TIMEOUT) for request in requests))
        baselines = [content(whole([answer])) for answer in undisturbed]
        async with asyncio.TaskGroup() as clients:
            for request, baseline in zip(requests, baselines, strict=True):
                clients.create_task(_ask_until(over, stub, request, baseline, outcome))
            for kind in kinds:
                await asyncio.to_thread(_inject, server, kind, outcome)
            over.set()
    return outcome


async def _ask_until(
    over: asyncio.Event, stub: InferenceStub, request: pb.GenerateRequest, baseline: list[tuple], outcome: Outcome
) -> None:
    while not over.is_set():
        messages, times = [], []
        async for message in stub.GenerateStream(request, timeout=2 * TIMEOUT):
            messages.append(message)
            times.append(time.monotonic())
            outcome.last_message_at[request.request_id] = times[-1]
        outcome.answers += 1
        outcome.moved += len({message.worker_id for message in messages}) > 1
        if content(whole(messages)) != baseline:
            outcome.wrong.append(request.request_id)
        for fault in outcome.faults:
            _record_pause(fault, [message.worker_id for message in messages], times)


def _record_pause(fault: Fault, workers: list[str], times: list[float]) -> None:
    gaps = list(zip(workers, workers[1:], times, times[1:], strict=False))
    if fault.worker_id:
        pauses = [end - start for old, new, start, end in gaps if old == fault.worker_id != new and end > fault.at]
    else:  # what was on its way when the router went still arrives
        pauses = [end - start for _, _, start, end in gaps if start < fault.at + 0.5 and end > fault.at]
    if pauses and times[0] < fault.at + 0.5:
        fault.pauses.append(max(pauses))


def _inject(server: Server, kind: str, outcome: Outcome) -> None:
    """One fault, once both workers are back and one of them is busy. Returns when every stream runs again."""
    server.ready_workers(2)
    time.sleep(1)
    status = until(lambda: (now := server.status()) and any(w.running_requests for w in now.workers) and now)
    worker = max(status.workers, key=lambda worker: worker.running_requests)
    pid, worker_id = (status.router_pid, "") if "router" in kind else (worker.pid, worker.worker_id)
    outcome.faults.append(Fault(kind, time.monotonic(), worker_id))
    os.kill(pid, signal.SIGKILL if "kill" in kind else signal.SIGSTOP)
    until(lambda: not is_running(pid), "the process to end")
    time.sleep(1)
    gone = time.monotonic()  # or a pause that the next fault prolongs would be attributed to this one
    until(lambda: min(outcome.last_message_at.copy().values()) > gone, "every stream's next message")


def main() -> None:
    from tandem.testing.tiny_model import write_tiny_model

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--heartbeat-timeout", type=float, default=15)
    arguments = parser.parse_args()
    kinds = list(itertools.islice(itertools.cycle(KINDS), arguments.faults))
    with tempfile.TemporaryDirectory() as folder:
        model, draft = write_tiny_model(Path(folder, "model")), write_tiny_model(Path(folder, "draft"), noise=0.1)
        with start_server(str(model), str(draft), arguments.heartbeat_timeout) as server:
            outcome = asyncio.run(run(server, mixed_requests(arguments.streams, 100), kinds))
    print(f"{outcome.answers} answers, {outcome.moved} of them from more than one worker, {len(outcome.wrong)} wrong")
    print("| fault | times | streams hit | median pause | longest pause |\n| --- | --- | --- | --- | --- |")
    for kind in dict.fromkeys(kinds):
        pauses = [pause for fault in outcome.faults if fault.kind == kind for pause in fault.pauses]
        figures = f"{statistics.median(pauses):.1f} s | {max(pauses):.1f} s" if pauses else "- | -"
        print(f"| {kind} | {kinds.count(kind)} | {len(pauses)} | {figures} |")
    raise SystemExit(1 if outcome.wrong else 0)


if __name__ == "__main__":
    main()
