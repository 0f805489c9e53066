"""Steady load on two models, while `tandem apply` replaces one and adds a third.

    python -m benchmarks.live_change [--gateways 2] [--streams 16] [--rest 2] [--models OLD NEW KEPT ADDED]

Every answer must equal, in tokens and logprobs, the one that `tandem.LLM` gives on the old weights or on the new. A
request sent before the change must get the old ones, and one sent after `apply` has returned the new ones. The default
models are tiny random ones. The gateways join one Ray on loopback, as they would a cluster.
"""

import argparse
import asyncio
import contextlib
import itertools
import math
import os
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import grpc
import yaml

import tandem
from benchmarks.support.server import TANDEM, TIMEOUT, Server, is_running, until, whole
from tandem.cluster import wire
from tandem.cluster.answer import Answer
from tandem.cluster.private_ray import PrivateRay
from tandem.protos import inference_pb2 as pb
from tandem.protos.inference_pb2_grpc import InferenceStub

VERSIONS = ("old", "new", "kept", "added")
SETTINGS = {"threads": 1, "max_context": 512, "kv_cache_tokens": 8192, "draft": "ngram"}
PROMPTS = 6
STEADY_SECONDS = 8  # of load before the change, and after the old workers have ended


@dataclass
class Run:
    references: dict[str, list[tuple]]  # by version, for each prompt
    requests: list[dict]
    rest: float  # the mean of the seconds between one client's requests
    asked_at: float = math.inf
    applied_at: float = math.inf
    done: bool = False
    answers: Counter[str] = field(default_factory=Counter)  # by version
    faults: list[str] = field(default_factory=list)
    pauses: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("before", "during", "after"), 0.0))

    def allowed(self, model: str, sent_at: float, answered_at: float) -> list[str]:
        if model != "replaced":
            return [model]
        return ["old"] if answered_at < self.asked_at else ["new"] if sent_at > self.applied_at else ["old", "new"]

    def note_pause(self, since: float, now: float) -> None:
        phase = "before" if now < self.asked_at else "after" if since > self.applied_at else "during"
        self.pauses[phase] = max(self.pauses[phase], now - since)


def essence(answer: Answer) -> tuple:
    [choice] = answer.choices
    return tuple(choice.token_ids), choice.text, tuple(entry.logprob for entry in choice.logprobs)


def reference(model: str, requests: list[dict]) -> list[tuple]:
    with tandem.LLM(model, **SETTINGS | {"draft": "none"}) as llm:
        answers = [llm.send(tandem.Request(**fields)) for fields in requests]
    return [essence(wire.answer_from_proto(wire.answer_to_proto(answer))) for answer in answers]


async def keep_asking(run: Run, stub: InferenceStub, model: str, first: int) -> None:
    random = Random(f"{model} {first}")
    for index in (count % PROMPTS for count in itertools.takewhile(lambda _: not run.done, itertools.count(first))):
        await asyncio.sleep(random.uniform(0, 2 * run.rest))
        messages, times = [], [time.monotonic()]
        try:
            async for message in stub.GenerateStream(pb.GenerateRequest(model=model, **run.requests[index])):
                messages.append(message)
                times.append(time.monotonic())
                run.note_pause(*times[-2:])
        except grpc.RpcError as error:
            run.faults.append(f"{model}: {error.code().name}: {error.details()}")
            await asyncio.sleep(0.1)
            continue
        allowed, answer = run.allowed(model, times[0], times[1]), essence(whole(messages))
        if equal := [version for version in allowed if run.references[version][index] == answer]:
            run.answers[equal[0]] += 1
        else:
            run.faults.append(f"{model}: prompt {index} got no answer of {' or '.join(allowed)}")


async def change_under_load(run: Run, servers: list[Server], streams: int, apply: list[str], env: dict) -> None:
    async with contextlib.AsyncExitStack() as stack:
        channels = [grpc.aio.insecure_channel(server.grpc, wire.CHANNEL_OPTIONS) for server in servers]
        stubs = [InferenceStub(await stack.enter_async_context(channel)) for channel in channels]

        def load(model: str, count: int) -> list[asyncio.Task]:
            return [asyncio.create_task(keep_asking(run, stubs[n % len(stubs)], model, n)) for n in range(count)]

        old = [worker.pid for worker in servers[0].status().workers if worker.model == "replaced"]
        clients = load("replaced", streams // 2) + load("kept", streams // 2)
        await asyncio.sleep(STEADY_SECONDS)
        run.asked_at = time.monotonic()
        if await (await asyncio.create_subprocess_exec(*apply, env=os.environ | env)).wait():
            run.faults.append("tandem apply failed")
        run.applied_at = time.monotonic()
        clients += load("added", len(stubs))
        await asyncio.to_thread(until, lambda: not any(map(is_running, old)), "the old workers to end")
        drained = time.monotonic() - run.applied_at
        print(f"apply took {run.applied_at - run.asked_at:.1f} s, and the old workers ended {drained:.1f} s later")
        await asyncio.sleep(STEADY_SECONDS)
        run.done = True
        await asyncio.wait_for(asyncio.gather(*clients), TIMEOUT)


def measure(folder: Path, models: dict[str, str], gateways: int, streams: int, tokens: int, rest: float) -> Run:
    common = {"max_tokens": tokens, "ignore_eos": True, "logprobs": 0, "temperature": 0.8}
    requests = [{"prompt": f"{seed}: the quick red fox", "seed": seed} | common for seed in range(PROMPTS)]
    run = Run({version: reference(model, requests) for version, model in models.items()}, requests, rest)
    assert all(old != new for old, new in zip(run.references["old"], run.references["new"], strict=True))
    before, after = folder / "before.yaml", folder / "after.yaml"
    before.write_text(yaml.safe_dump(SETTINGS | {"models": {"replaced": models["old"], "kept": models["kept"]}}))
    wanted = {"replaced": models["new"], "kept": models["kept"], "added": models["added"]}
    after.write_text(yaml.safe_dump(SETTINGS | {"models": wanted}))
    with contextlib.ExitStack() as stack:
        stack.callback((ray := PrivateRay(num_cpus=len(VERSIONS))).stop)
        where = ["--address", ray.address()]
        servers = [Server("--config", before, *where, env=ray.environment) for _ in range(gateways)]
        for server in servers:
            stack.push(server)
        for server in servers:
            server.wait_ready()
        asyncio.run(change_under_load(run, servers, streams, [*TANDEM, "apply", str(after), *where], ray.environment))
    return run


def main() -> None:
    from tandem.testing.tiny_model import write_tiny_model

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gateways", type=int, default=2)
    parser.add_argument("--streams", type=int, default=16, help="Clients, each with one request at a time.")
    parser.add_argument("--rest", type=float, default=2, help="Seconds between a client's requests, on average.")
    parser.add_argument("--tokens", type=int, default=64, help="Of each answer.")
    parser.add_argument("--models", nargs=4, metavar=tuple(map(str.upper, VERSIONS)))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        models = options.models or [str(write_tiny_model(folder / each, seed=n)) for n, each in enumerate(VERSIONS)]
        by_version = dict(zip(VERSIONS, models, strict=True))
        run = measure(folder, by_version, options.gateways, options.streams, options.tokens, options.rest)
    print("answers equal to:", ", ".join(f"{version} {run.answers[version]}" for version in VERSIONS))
    print("longest wait for a message:", ", ".join(f"{phase} {pause:.2f} s" for phase, pause in run.pauses.items()))
    print(f"{len(run.faults)} failed or wrong", *run.faults[:10], sep="\n")
    sys.exit(bool(run.faults) or not all(run.answers[version] for version in VERSIONS))


if __name__ == "__main__":
    main()
