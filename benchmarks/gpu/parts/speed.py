"""The target with a draft model, against the aims for a GPU worker."""

import statistics
from collections.abc import Iterator

from benchmarks.gpu import probes
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.parts.sampler import check_speculation
from benchmarks.gpu.results import Result, at_least, at_most, figure, plural
from benchmarks.gpu.streams import GREEDY, Streams, pass_seconds, rates, speed_ups, step_seconds
from tandem.workers.engine import SpeculativeEngine

LEAST_BANDWIDTH, LEAST_BUSY, MOST_PENALTY = 75, 90, 1  # percent
MOST_VERIFYING = 1.15


def drafting_engine(bench: Bench) -> SpeculativeEngine:
    return bench.engine(bench.model(bench.plan.target), bench.model(bench.plan.draft))


def one_stream(bench: Bench) -> Iterator[Result]:
    plan = bench.plan
    yield figure("the card's bandwidth", bench.bandwidth / 1e9, "GB/s")
    engine, size = bench.shared(drafting_engine), bench.weights(plan.target).bytes_of_a_pass()
    seconds = step_seconds(engine, plan, 1, GREEDY)
    share, detail = 100 * size / seconds / bench.bandwidth, f"{size / 1e9:.1f} GB in {1e3 * seconds:.2f} ms"
    yield at_least("one stream reads the weights", share, LEAST_BANDWIDTH, "% of bandwidth", detail)
    five, one = (pass_seconds(engine.target, plan, rows, plan.prompt_tokens) for rows in (5, 1))
    yield at_most("verifying 5 tokens", five / one, MOST_VERIFYING, "times the pass of one")


def penalty(bench: Bench) -> Iterator[Result]:
    engine, plan = bench.shared(drafting_engine), bench.plan
    for count in (1, plan.crowd):
        costs = []
        for turn in range(plan.rounds):  # a card that warms up then slows both sides alike
            sides = [("without", plan.sampled), ("with", plan.penalized)][:: -1 if turn % 2 else 1]
            seconds = {side: step_seconds(engine, plan, count, fields) for side, fields in sides}
            costs.append(100 * (seconds["with"] / seconds["without"] - 1))
        detail = f"from {min(costs):.2f} to {max(costs):.2f} in {plan.rounds} rounds"
        yield at_most(
            f"a frequency penalty, {plural(count, 'stream')}", statistics.median(costs), MOST_PENALTY, "%", detail
        )


def host(bench: Bench) -> Iterator[Result]:
    """With top-p and a frequency penalty."""
    engine, plan = bench.shared(drafting_engine), bench.plan
    for k in (0, plan.k):
        name = f"{plan.crowd} streams, {plural(k, 'draft token')}"
        with Streams(engine, plan, plan.crowd, plan.penalized, k) as streams:
            yield at_least(f"the device is busy, {name}", 100 * streams.busy_share(), LEAST_BUSY, "% of the time")
        with Streams(engine, plan, plan.crowd, plan.penalized, k) as streams:
            yield from streams.waits(name)


def throughput(bench: Bench) -> Iterator[Result]:
    yield from rates("without a draft", bench.shared(drafting_engine), bench.plan)


def drafting(bench: Bench) -> Iterator[Result]:
    engine = bench.shared(drafting_engine)
    yield check_speculation("speculation with a draft model", engine, bench.plan)
    yield from speed_ups("a draft model", engine, bench.plan)
    yield probes.spills("dense", bench.device)


CHECKS = (one_stream, penalty, host, throughput, drafting)
