"""What a router's choice of a worker costs as its workers grow in number. No process is started.

    python -m benchmarks.routing [WORKERS...]

The real dispatcher places conversations of 1,024 tokens, half of them a shared system prompt, on workers that hold
32 choices each. It runs for each request, and again after each report from a worker.
"""

import argparse
import time
from collections.abc import Callable
from itertools import count

from tandem.cluster.messages import Attempt, State, WorkerStats
from tandem.cluster.router.affinity import prefix_hashes
from tandem.cluster.router.dispatch import Dispatcher, WorkerState, serving

CHOICES, PROMPT_TOKENS, REPEATS = 32, 1024, 200
_numbers = count()


def conversation() -> Attempt:
    number, half = next(_numbers), PROMPT_TOKENS // 2
    prefixes = prefix_hashes([0] * half + [number] * half)
    return Attempt(str(number), b"", choices=1, prompt_tokens=PROMPT_TOKENS, prefixes=prefixes)


def loaded(size: int, running: int) -> list[WorkerState]:
    workers = [WorkerState(str(index), CHOICES) for index in range(size)]
    for worker in workers:
        worker.state = State.READY
        worker.observe(WorkerStats(total_blocks=100_000))
        for _ in range(running):
            worker.assign(conversation())
            worker.mark_started(next(reversed(worker.attempts)))
    return workers


def microseconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    for _ in range(REPEATS):
        work()
    return 1e6 * (time.process_time() - began) / REPEATS


def measure(size: int) -> tuple[float, float, float]:
    dispatcher, workers = Dispatcher(), loaded(size, CHOICES // 2)
    arrivals = [conversation() for _ in range(REPEATS)]

    def report() -> None:  # as `Router.dispatch`
        dispatcher.dispatch(workers)
        serving(workers)

    def request() -> None:
        dispatcher.add(arrivals.pop())
        [(attempt_id, worker)] = dispatcher.dispatch(workers)
        worker.release(attempt_id)
        serving(workers)

    costs = microseconds(request), microseconds(report)
    workers = loaded(size, CHOICES)
    dispatcher.add(conversation())
    return *costs, microseconds(report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workers", nargs="*", type=int, default=[10, 25, 100, 1000])
    print("CPU time in us for: workers, a request, a report, a report while requests are queued")
    for size in parser.parse_args().workers:
        print(f"{size:6}", *(f"{cost:8.0f}" for cost in measure(size)))


if __name__ == "__main__":
    main()
