"""A thread pool with work stealing, which shares out the units of each kernel call.

The calling thread gives each thread a range of consecutive units, so that each reads one stream of weights. A thread
takes units from the front of its own range, then from the back of the others'. No thread waits for one that holds no
unit, so a helper thread that is asleep or descheduled costs only its share of the speed.
"""

import atexit
import ctypes
import os
import sys
import threading
from functools import cache
from typing import Annotated

import numpy as np
from llvmlite import ir

from tandem.workers.models.cpu.jit.chip import host
from tandem.workers.models.cpu.jit.emit import I32, I64, VOID, Function, Pointer, Value, Variable
from tandem.workers.models.cpu.jit.kernel import Int, Kernel
from tandem.workers.models.cpu.jit.memory import zeros

Words = Annotated[Pointer, I64]
CALL_WORDS = 24  # a call is a kernel's address, a count of units and the kernel's arguments

# The memory that the threads share, in words. Each entry has two cache lines to itself.
LINE = 16
CALL, DONE, SLEEPERS, CLOSED = range(0, 4 * LINE, LINE)
RANGES = 4 * LINE  # thread t's range is at RANGES + t * LINE: end << 32 | next

SPINS = 1000  # a wait spins this often, some 20 microseconds, before it starts to yield its core
CALLER_YIELDS = 400  # then the calling thread sleeps briefly, so that a stalled helper can move to its core
HELPER_YIELDS = 3000  # and a helper sleeps until there is work again

_NATIVE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)  # releases the GIL


class ThreadPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._busy = threading.Lock()
        self._shared = zeros(RANGES + size * LINE, np.int64)
        self._run_calls = _NATIVE(run_calls.address(host()))
        read_fd, write_fd = _wake_fds() if size > 1 else (-1, -1)
        self._with_helpers = (ctypes.c_int64 * 3)(self._shared.ctypes.data, size, write_fd)
        self._alone = (ctypes.c_int64 * 3)(0, 1, -1)
        helping = (ctypes.c_int64 * 3)(self._shared.ctypes.data, size, read_fd)
        self._write_fd, self._helpers = write_fd, []
        for thread in range(1, size):
            native = _NATIVE(help_until_closed.address(host()))
            helper = threading.Thread(target=native, args=(helping, 0, thread), name="tandem-kernels", daemon=True)
            helper.start()
            self._helpers.append(helper)
        atexit.register(self.close)  # a helper that still spun would read memory that the interpreter has freed

    def run(self, calls: int, count: int, *, alone: bool) -> None:
        """Run `count` calls from the address `calls`. A caller that finds the helpers busy goes without them."""
        if alone or not self._busy.acquire(blocking=False):
            self._run_calls(self._alone, calls, count)
            return
        try:
            self._run_calls(self._with_helpers, calls, count)
        finally:
            self._busy.release()

    def close(self) -> None:
        """End the helpers. Calls still run, on the calling thread alone."""
        self._shared[CLOSED] = 1
        for _ in self._helpers:
            os.write(self._write_fd, (1).to_bytes(8, sys.byteorder))
        while self._helpers:
            self._helpers.pop().join()


@cache
def thread_pool_of(size: int) -> ThreadPool:
    """All the models of a process share their threads."""
    return ThreadPool(size)


def _wake_fds() -> tuple[int, int]:
    """Two ends: each 8 bytes written wake one reader. Linux would wake a pipe's reader on the writer's own core."""
    return (os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_CLOEXEC),) * 2 if hasattr(os, "eventfd") else os.pipe()


@Kernel
def run_calls(f: Function, *, shared: Words, size: Int, wake_fd: Int) -> None:
    _, calls, count = f.arguments
    with f.loop(0, count) as index:
        address = calls + index * (8 * CALL_WORDS)
        units = f.pointer(address, I64)[1]
        with f.when(units.min(size) <= 1), f.loop(0, units) as unit:
            _run_unit(f, address, unit, f.value(0))
        with f.when(units.min(size) > 1):
            _write(shared + CALL, address)
            _write(shared + DONE, f.value(0))
            with f.loop(0, size) as thread:
                first, end = units * thread // size, units * (thread + 1) // size
                _write(shared + RANGES + thread * LINE, end << 32 | first)
            with f.when(_read(shared + SLEEPERS) > 0), f.loop(0, _update("xchg", shared + SLEEPERS, f.value(0))):
                signal = f.stack(I64, 1)
                signal[0] = 1
                f.call("write", I64, wake_fd.to(I32), signal, f.value(8))
            _work(f, shared, size, f.value(0))
            waited = Variable(f.value(0))
            with f.repeat(lambda: _read(shared + DONE) < units):
                _wait(f, waited)
                with f.when(waited.get() > SPINS + CALLER_YIELDS):
                    f.call("usleep", I32, f.value(20, I32))


@Kernel
def help_until_closed(f: Function, *, thread: Value, shared: Words, size: Int, wake_fd: Int) -> None:
    waited = Variable(f.value(SPINS + HELPER_YIELDS))
    with f.repeat(lambda: _read(shared + CLOSED).equals(0)):
        with f.when(_work(f, shared, size, thread) > 0):
            waited.set(f.value(0))
        _wait(f, waited)
        with f.when(waited.get() > SPINS + HELPER_YIELDS):
            # A call that is posted between these two lines goes without this thread; the next one wakes it.
            _update("add", shared + SLEEPERS, f.value(1))
            f.call("read", I64, wake_fd.to(I32), f.stack(I64, 1), f.value(8))
            waited.set(f.value(0))


def _work(f: Function, shared: Pointer, size: Value, thread: Value) -> Value:
    """Do units until none is left, and say how many."""
    finished = Variable(f.value(0))
    with f.loop(0, size) as distance:
        units, own = shared + RANGES + (thread + distance) % size * LINE, distance.equals(0)
        seen = Variable(_read(units))
        with f.repeat(lambda: (seen.get() & 0xFFFFFFFF) < (seen.get() >> 32)):
            old = seen.get()
            new = own.where(old + 1, old - (1 << 32))
            swap = f.builder.cmpxchg(units.raw, old.raw, new.raw, "acq_rel", "acquire")
            with f.when(Value(f, f.builder.extract_value(swap, 1))):
                # The call cannot end while this thread holds a unit, so the call read now is the unit's own.
                _run_unit(f, _read(shared + CALL), own.where(old & 0xFFFFFFFF, new >> 32), thread)
                finished.set(finished.get() + 1)
            seen.set(_read(units))
    with f.when(finished.get() > 0):
        _update("add", shared + DONE, finished.get())
    return finished.get()


def _run_unit(f: Function, call: Value, unit: Value, thread: Value) -> None:
    kernel = f.builder.inttoptr(f.pointer(call, I64)[0].raw, ir.FunctionType(VOID, [I64] * 3).as_pointer())
    f.builder.call(kernel, [(call + 16).raw, unit.raw, thread.raw])


def _wait(f: Function, waited: Variable) -> None:
    waited.set(waited.get() + 1)
    if f.chip.is_x86:
        f.call("llvm.x86.sse2.pause", VOID)
    with f.when(waited.get() > SPINS):
        f.call("sched_yield", I32)


def _read(word: Pointer) -> Value:
    return Value(word.f, word.f.builder.load_atomic(word.raw, "acquire", 8, typ=I64))


def _write(word: Pointer, value: Value) -> None:
    word.f.builder.store_atomic(value.raw, _typed(word), "release", 8)


def _update(operation: str, word: Pointer, value: Value) -> Value:
    return Value(word.f, word.f.builder.atomic_rmw(operation, word.raw, value.raw, "acq_rel"))


def _typed(word: Pointer) -> ir.Value:
    """llvmlite's atomic store takes no opaque pointer."""
    return word.f.builder.inttoptr(word.f.builder.ptrtoint(word.raw, I64), I64.as_pointer())
