"""What a pass of a model costs on this CPU, beside what its memory and its multipliers allow.

python -m benchmarks.kernels [--model ID_OR_DIR] [--quantize int8] [--threads N]

Every time is the best of a few. Each limit is measured in alternation with the work that it is compared to.
"""

import argparse
import random
import resource
import sys
import time
from collections.abc import Callable

import numpy as np

from tandem.workers.config import DEFAULT_MODEL, EngineConfig
from tandem.workers.engine.capacity import STEP_TOKENS
from tandem.workers.models.base import BLOCK_SIZE, Batch, Span
from tandem.workers.models.cpu.jit.chip import host
from tandem.workers.models.cpu.jit.emit import Function, Value, Variable
from tandem.workers.models.cpu.jit.kernel import Floats, Int, Kernel
from tandem.workers.models.cpu.jit.memory import round_up, zeros
from tandem.workers.models.cpu.jit.program import Program
from tandem.workers.models.cpu.jit.thread_pool import thread_pool_of
from tandem.workers.models.cpu.model import CpuModel
from tandem.workers.models.load import load_model
from tandem.workers.models.machine import usable_cores

ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32)
SHORT, LONG, PROMPT = 32, 4000, 700  # tokens
PROBE_BYTES, PROBE_UNITS, STREAMS, CHAINS, LINKS = 2**30, 256, (1, 2, 4, 8), 12, 10**5


@Kernel
def read(f: Function, streams: int, *, unit: Value, data: Floats, count: Int, out: Floats) -> None:
    part = count // streams
    sums = [Variable(f.floats(0, 16)) for _ in range(4)]
    with f.loop(0, part, 16) as index:
        for stream in range(streams):
            total = sums[stream % 4]
            total.set(total.get() + (data + unit * count + stream * part + index).load(16))
    (out + unit * 16).store(sums[0].get() + sums[1].get() + sums[2].get() + sums[3].get())


@Kernel
def multiply_add(f: Function, *, unit: Value, out: Floats) -> None:
    places = [out + (unit * CHAINS + chain) * f.chip.lanes for chain in range(CHAINS)]
    sums, factor = [Variable(place.load(f.chip.lanes)) for place in places], out.load(f.chip.lanes)
    with f.loop(0, LINKS):
        for total in sums:
            total.set(f.fma(factor, factor, total.get()))
    for place, total in zip(places, sums, strict=True):
        place.store(total.get())


class Limits:
    """Loops that only read, and a loop that only multiplies."""

    def __init__(self, threads: int, size: int) -> None:
        self.threads, self.data = threads, zeros(round_up(size, PROBE_UNITS * 2**16) // 4, np.float32)
        self.data[:] = 1
        count = len(self.data) // PROBE_UNITS
        self.reads = [self._probe(read, streams, data=self.data, count=count) for streams in STREAMS]
        self.multiplies = self._probe(multiply_add)

    def beside(self, works: list[Callable[[], object]], repeats: int) -> tuple[list[float], float, float]:
        """The seconds of each work, the best bytes a second of any number of streams, and operations a second."""
        times = best([*works, *self.reads, self.multiplies], repeats)
        operations = 2 * PROBE_UNITS * CHAINS * LINKS * host().lanes
        return times[: len(works)], self.data.nbytes / min(times[len(works) : -1]), operations / times[-1]

    def _probe(self, kernel: Kernel, *variant: int, **arguments: int | np.ndarray) -> Callable[[], None]:
        program, out = Program(host(), thread_pool_of(self.threads)), zeros(PROBE_UNITS * CHAINS * 16, np.float32)
        program.add(kernel, *variant, units=PROBE_UNITS, out=out, **arguments)
        return lambda: program.run({}, work=PROBE_BYTES)


def best(works: list[Callable[[], object]], repeats: int) -> list[float]:
    times = np.empty((repeats, len(works)))
    for repeat, index in np.ndindex(times.shape):
        start = time.perf_counter()
        works[index]()
        times[repeat, index] = time.perf_counter() - start
    return times.min(0).tolist()


def one_pass(model: CpuModel, start: int, rows: int, wanted: int) -> Callable[[], object]:
    tokens = random.Random(start).choices(range(model.vocab_size), k=rows)  # varied, as a mixture's routing needs
    batch = Batch.pack([Span(tokens, start, range((start + rows) // BLOCK_SIZE + 1), wanted)])
    return lambda: model.forward(batch)


def report_rows(model: CpuModel, limits: Limits, repeats: int) -> None:
    passes, read = [one_pass(model, SHORT, rows, rows) for rows in ROWS], []
    times, bandwidth, flops = limits.beside(passes, repeats)
    for run in passes:
        run()
        read.append(model.bytes_read)
    print(f"machine: {bandwidth / 1e9:.1f} GB/s, {flops / 1e9:.0f} GFLOP/s")
    print("rows " + "".join(f"{rows:8}" for rows in ROWS))
    print("ms   " + "".join(f"{1000 * seconds:8.1f}" for seconds in times))
    print("GB   " + "".join(f"{size / 1e9:8.2f}" for size in read))
    print("GB/s " + "".join(f"{size / seconds / 1e9:8.1f}" for size, seconds in zip(read, times, strict=True)))
    rate = read[0] / times[0]
    print(f"one row reads {rate / 1e9:.1f} GB/s: {rate / bandwidth:.0%} of the bandwidth")


def report_context(model: CpuModel, limits: Limits, repeats: int) -> None:
    long = min(LONG, model.max_context - 1)
    (near, far), bandwidth, _ = limits.beside([one_pass(model, start, 1, 1) for start in (SHORT, long)], repeats)
    extra = (long - SHORT) / BLOCK_SIZE * model.block_bytes
    print(
        f"a token at {long} of context: {1000 * far:.1f} ms, which is {1000 * (far - near):.1f} more than at {SHORT}; "
        f"reading its {extra / 1e9:.2f} GB more of keys and values takes {1000 * extra / bandwidth:.1f}"
    )


def report_prefill(model: CpuModel, chunk: int) -> None:
    prompt = min(PROMPT, model.max_context)
    passes = [one_pass(model, at, min(chunk, prompt - at), at + chunk >= prompt) for at in range(0, prompt, chunk)]
    print(f"prefill of {prompt} tokens in chunks of {chunk}: {prompt / sum(best(passes, 1)):.1f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=4)
    options = parser.parse_args()
    config = EngineConfig(device="cpu", threads=options.threads, quantize=options.quantize)

    start = time.perf_counter()
    model = load_model(options.model, config)
    seconds = time.perf_counter() - start
    if not isinstance(model, CpuModel):
        parser.error("this benchmark is for the fused path: name a model that docs/models.md lists as fused")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{options.model}, {options.quantize or 'as stored'}; {host().name}, {config.threads} threads")
    print(f"loaded in {seconds:.1f} s; a row reads {model.weight_bytes / 1e9:.2f} GB; process peak {peak / 1e9:.2f} GB")

    model.allocate(LONG // BLOCK_SIZE + 1)
    model.kv_cache.data[:] = 0.01  # attention's cost does not depend on the values, but unwritten pages are not read
    limits = Limits(options.threads, max(PROBE_BYTES, model.weight_bytes))  # as long a read as a pass makes
    one_pass(model, 0, SHORT, 1)()  # real keys and values, so that a mixture routes as it does in use
    report_rows(model, limits, options.repeats)
    report_context(model, limits, options.repeats)
    report_prefill(model, STEP_TOKENS["cpu"])


if __name__ == "__main__":
    main()
