import threading
import time

import numpy as np
import psutil
import pytest

from tandem.workers.models.cpu.jit.chip import host
from tandem.workers.models.cpu.jit.emit import I32, Function, Value
from tandem.workers.models.cpu.jit.kernel import Int, Ints, Kernel
from tandem.workers.models.cpu.jit.program import Program
from tandem.workers.models.cpu.jit.thread_pool import ThreadPool, thread_pool_of


@Kernel
def count_up(f: Function, *, unit: Value, before: Ints, after: Ints, size: Int, visits: Ints) -> None:
    after[unit] = (before[size - 1 - unit] + 1).to(I32)
    visits[unit] = (visits[unit] + 1).to(I32)


@Kernel
def nap(f: Function, *, unit: Value, thread: Value, threads: Ints) -> None:
    f.call("usleep", I32, f.value(2000, I32))
    threads[unit] = thread.to(I32)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("size", [0, 1, 3, 1000])
def test_each_unit_runs_once_and_sees_all_of_the_call_before(shared_work, threads, size):
    (a, b, visits), program = np.zeros((3, size), np.int32), Program(host(), thread_pool_of(threads))
    for before, after in [(a, b), (b, a)] * 50:
        program.add(count_up, units="size", before=before, after=after, size="size", visits=visits)
    for _ in range(20):
        program.run({"size": size}, work=0)
    assert a.tolist() == visits.tolist() == [2000] * size


def test_helpers_sleep_when_idle_and_wake_for_work(shared_work):
    threads, program = np.zeros(90, np.int32), Program(host(), thread_pool_of(3))
    for _ in range(2):
        program.add(nap, units=len(threads), threads=threads)

    def others_seconds():
        return sum(psutil.Process().cpu_times()[:2]) - time.thread_time()

    for _ in range(2):
        threads[:] = 0
        program.run({}, work=0)
        assert set(threads.tolist()) == {0, 1, 2}
        before = others_seconds()
        time.sleep(0.5)
        assert others_seconds() - before < 0.2


@pytest.mark.parametrize("has_worked", [False, True])
def test_closing_ends_the_helpers_and_calls_still_run(shared_work, has_worked):
    before, pool, threads = set(threading.enumerate()), ThreadPool(3), np.ones(9, np.int32)
    helpers, program = set(threading.enumerate()) - before, Program(host(), pool)
    program.add(nap, units=len(threads), threads=threads)
    if has_worked:
        program.run({}, work=0)
    pool.close()
    assert [helper.is_alive() for helper in helpers] == [False, False]
    program.run({}, work=0)
    assert not threads.any()
