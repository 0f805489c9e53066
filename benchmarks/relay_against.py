"""The relay benchmark on this checkout and on another, in turns within one run.

    python -m benchmarks.relay_against CHECKOUT [--rounds 4] [--together]

Both servers stay up, one client drives each in turn, and the order is reversed in every round. The output has each
figure's median on both sides, and the median and the range of the rounds' ratios. Where a shared host's
speed drifts from one turn to the next, `--together` drives both at once, so that both drift alike.
"""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
from pathlib import Path

import grpc

from benchmarks.relay import STREAMS, Meter, ask_briefly, first_token_waits, free_flags, paced, relay_streams
from benchmarks.support.server import ROOT, Server
from tandem.cluster import wire
from tandem.protos.inference_pb2_grpc import InferenceStub

REQUESTS = 1000
STREAM_SECONDS = 2.5
PARTS = ("gateway", "router")

Figures = dict[str, float]


async def idle(stub: InferenceStub, meter: Meter) -> Figures:
    return {"TTFT when idle, ms": statistics.median(await first_token_waits(stub, 30))}


async def reports(stub: InferenceStub, meter: Meter) -> Figures:
    """One fast stream, so that each report holds one piece."""
    meter.lap()
    messages = len([message async for message in stub.GenerateStream(paced(200, 0.004))])
    return {"router, us per report": 1e6 * meter.lap()[1]["router"] / messages}


async def requests(stub: InferenceStub, meter: Meter) -> Figures:
    meter.lap()
    await ask_briefly(stub, REQUESTS)
    seconds, cpu = meter.lap()
    costs = {f"{part}, us per request": 1e6 * cpu[part] / REQUESTS for part in PARTS}
    return {"requests a second": REQUESTS / seconds} | costs


async def streams(stub: InferenceStub, meter: Meter) -> Figures:
    relayed = await relay_streams(stub, meter, 6, STREAM_SECONDS)
    costs = {f"{part}, us per message": relayed.cpu[part] for part in PARTS}
    return {f"messages a second, of {6 * STREAMS} offered": relayed.messages} | costs


async def saturated(stub: InferenceStub, meter: Meter) -> Figures:
    relayed = await relay_streams(stub, meter, 12, STREAM_SECONDS)
    return {f"messages a second, of {12 * STREAMS} offered": relayed.messages}


async def light_streams(stub: InferenceStub, meter: Meter) -> Figures:
    """Slow enough that two servers and their client fit on two cores, so each piece is a message."""
    relayed = await relay_streams(stub, meter, 1, 4 * STREAM_SECONDS)
    return {f"{part}, us per message": relayed.cpu[part] for part in PARTS}


IN_TURNS, TOGETHER = (idle, reports, requests, streams, saturated), (idle, reports, requests, light_streams)


async def compare(servers: list[Server], rounds: int, together: bool) -> dict[str, list[list[float]]]:
    """Each figure's values, by server and then by round."""
    values: dict[str, list[list[float]]] = {}
    async with contextlib.AsyncExitStack() as stack:
        sides = []
        for index, server in enumerate(servers):
            channel = await stack.enter_async_context(grpc.aio.insecure_channel(server.grpc, wire.CHANNEL_OPTIONS))
            await ask_briefly(stub := InferenceStub(channel), REQUESTS // 2)
            sides.append((index, stub, Meter(server)))
        for _ in range(rounds):
            for measure in TOGETHER if together else IN_TURNS:
                runs = [measure(stub, meter) for _, stub, meter in sides]
                measured = await asyncio.gather(*runs) if together else [await run for run in runs]
                for (index, _, _), figures in zip(sides, measured, strict=True):
                    for name, value in figures.items():
                        values.setdefault(name, [[], []])[index].append(value)
            sides.reverse()
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="The other one. It must have this benchmark's engine.")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--together", action="store_true", help="Drive both at once, and not in turns.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        flags, servers = free_flags(folder), []
        for root in (ROOT, options.checkout.resolve()):
            servers.append(stack.push(Server(*flags, prefix=("env", "-C", root), env={"PYTHONPATH": str(root)})))
        values = asyncio.run(compare([server.wait_ready() for server in servers], options.rounds, options.together))
    print(f"{'':40}{'here':>9}{'other':>9}  here / other")
    for name, (here, other) in values.items():
        ratios = [ours / theirs for ours, theirs in zip(here, other, strict=True)]
        medians = "".join(f"{statistics.median(side):9.1f}" for side in (here, other))
        print(f"{name:40}{medians}  {statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
