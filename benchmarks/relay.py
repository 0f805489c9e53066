"""What the gateway, the router and Ray cost, measured with an engine that costs nothing.

    python -m benchmarks.relay [latency] [overhead] [throughput] [memory]

The client runs on the same machine, so it takes its share of the cores. CPU time is read from Linux's /proc.
"""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import grpc
import psutil

from benchmarks.support import free_engine
from benchmarks.support.server import Server
from tandem.cluster import wire
from tandem.protos import inference_pb2 as pb
from tandem.protos.inference_pb2_grpc import InferenceStub

STREAMS = 1000
REQUESTS = 20_000


def paced(tokens: int, seconds_apart: float = 0.0) -> pb.GenerateRequest:
    return pb.GenerateRequest(prompt="the quick red fox", max_tokens=tokens, presence_penalty=seconds_apart)


class Meter:
    """CPU time and memory of a server's processes, by their part in it."""

    def __init__(self, server: Server) -> None:
        status = server.status()
        parts = {server.process.pid: "gateway", status.router_pid: "router", status.workers[0].pid: "worker"}
        self._parts = {process: parts.get(process.pid, "the rest") for process in server.processes()}
        self._before, self._began = self._cpu(), time.monotonic()

    def lap(self) -> tuple[float, dict[str, float]]:
        """Seconds since the last lap, on the clock and on a core."""
        before, began = self._before, self._began
        self._before, self._began = self._cpu(), time.monotonic()
        spent: Counter[str] = Counter()
        for (part, thread), seconds in self._before.items():
            spent[part] += seconds - before.get((part, thread), 0.0)
        return self._began - began, dict(sorted(spent.items()))

    def megabytes(self) -> dict[str, float]:
        return {part: process.memory_info().rss / 2**20 for process, part in self._parts.items() if part != "the rest"}

    def _cpu(self) -> dict[tuple[str, Path], float]:
        seconds = {}
        for process, part in self._parts.items():
            for thread in Path(f"/proc/{process.pid}").glob("task/*"):  # none, if it has ended
                try:
                    seconds[part, thread] = int((thread / "schedstat").read_text().split()[0]) / 1e9
                except OSError:  # the thread has just ended
                    continue
        return seconds


def _listed(values: dict[str, float], scale: float, form: str) -> str:
    return ", ".join(f"{part} {form.format(value * scale)}" for part, value in values.items())


async def first_token_waits(stub: InferenceStub, count: int) -> list[float]:
    """In milliseconds, for one request at a time."""
    waits = []
    for _ in range(count):
        await asyncio.sleep(0.02)
        began = time.perf_counter()
        call = stub.GenerateStream(paced(1))
        await call.read()
        waits.append(1000 * (time.perf_counter() - began))
        await call.read()
    return waits


class Relayed(NamedTuple):
    streams: int
    pieces: float  # a second
    messages: float  # a second
    cpu: dict[str, float]  # microseconds for each message


async def relay_streams(stub: InferenceStub, meter: Meter, per_second: int, seconds: float) -> Relayed:
    """A gateway that falls behind joins pieces into fewer messages, so messages are the figure to compare."""
    counts: Counter[str] = Counter()

    async def read(request: pb.GenerateRequest) -> None:
        async for message in stub.GenerateStream(request):
            counts["messages"] += 1
            counts["pieces"] += len(message.choices[0].token_ids)

    async def held() -> int:
        return (await stub.GetStatus(pb.GetStatusRequest())).workers[0].running_requests

    readers = asyncio.gather(*(read(paced(1000, 1 / per_second)) for _ in range(STREAMS)))
    while await held() < STREAMS and not readers.done():
        await asyncio.sleep(0.25)
    await asyncio.sleep(seconds / 3)
    counts.clear()
    meter.lap()
    await asyncio.sleep(seconds)
    (seconds, cpu), pieces, messages = meter.lap(), counts["pieces"], counts["messages"]
    streams = await held()
    readers.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await readers
    while await held():
        await asyncio.sleep(0.25)
    return Relayed(streams, pieces / seconds, messages / seconds, {part: 1e6 * cpu[part] / messages for part in cpu})


async def ask_briefly(stub: InferenceStub, count: int) -> None:
    """That many requests of a few tokens, 50 at a time. Every tenth client leaves."""

    async def ask() -> None:
        for index in range(count // 50):
            call = stub.GenerateStream(paced(4) if index % 10 else paced(500, 0.05))
            async for _ in call:
                if index % 10 == 0:
                    call.cancel()
                    break

    await asyncio.gather(*(ask() for _ in range(50)))


async def latency(stub: InferenceStub, meter: Meter) -> None:
    waits = await first_token_waits(stub, 200)
    p99 = statistics.quantiles(waits, n=100)[98]
    print(f"TTFT of an idle server: median {statistics.median(waits):.1f} ms, p99 {p99:.1f} ms")


async def overhead(stub: InferenceStub, meter: Meter) -> None:
    meter.lap()
    await asyncio.sleep(10)
    seconds, cpu = meter.lap()
    print(f"idle: {100 * sum(cpu.values()) / seconds:.1f}% of a core ({_listed(cpu, 100 / seconds, '{:.1f}%')})")
    async for _ in stub.GenerateStream(paced(50, 0.2)):
        pass
    seconds, cpu = meter.lap()
    share = f"{100 * sum(cpu.values()) / seconds:.1f}% of a core ({_listed(cpu, 100 / seconds, '{:.1f}%')})"
    print(f"one stream, 5 steps a second: {share}")


async def throughput(stub: InferenceStub, meter: Meter) -> None:
    for per_second in (6, 12):
        streams, pieces, messages, cpu = await relay_streams(stub, meter, per_second, 6)
        print(
            f"{streams} streams at once, {per_second * STREAMS} pieces a second offered: "
            f"{pieces:.0f} relayed in {messages:.0f} messages; CPU per message: {_listed(cpu, 1, '{:.0f} us')}"
        )


async def memory(stub: InferenceStub, meter: Meter) -> None:
    await ask_briefly(stub, 2000)
    print(f"memory when warm: {_listed(meter.megabytes(), 1, '{:.1f} MB')}")
    meter.lap()
    for quarter in range(1, 5):
        await ask_briefly(stub, REQUESTS // 4)
        print(f"after {quarter * REQUESTS // 4} more requests: {_listed(meter.megabytes(), 1, '{:.1f} MB')}")
    seconds, cpu = meter.lap()
    print(f"{REQUESTS / seconds:.0f} requests a second; CPU per request: {_listed(cpu, 1e6 / REQUESTS, '{:.0f} us')}")


MEASURES = {measure.__name__: measure for measure in (latency, overhead, memory, throughput)}


async def run(server: Server, names: list[str]) -> None:
    await asyncio.sleep(5)  # for start-up to finish
    async with grpc.aio.insecure_channel(server.grpc, wire.CHANNEL_OPTIONS) as channel:
        for name in names:
            await MEASURES[name](InferenceStub(channel), Meter(server))


def free_flags(folder: str) -> tuple[object, ...]:
    from tandem.testing.tiny_model import write_tiny_model

    return "--model", write_tiny_model(Path(folder)), "--engine", free_engine.NAME, "--max-sequences", STREAMS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"Any of {', '.join(MEASURES)}. Default: all.")
    names = parser.parse_args().measures or list(MEASURES)
    if unknown := set(names) - MEASURES.keys():
        parser.error(f"no such measure: {', '.join(sorted(unknown))}")
    print(f"{psutil.cpu_count()} cores, load average {psutil.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as folder, Server(*free_flags(folder)) as server:
        asyncio.run(run(server, names))


if __name__ == "__main__":
    main()
