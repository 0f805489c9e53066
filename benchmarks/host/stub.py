"""A fake GPU with a clock. Its own work is taken off the host's time, and the device's time is modelled."""

import time
from contextlib import contextmanager

import torch

from benchmarks.support.fake_gpu import FakeGpu

LAUNCH_SECONDS = 10e-6  # of the host, for a kernel of torch's, a copy, an event or a graph
TRITON_SECONDS = 20e-6  # more, for a kernel that Triton launches
BYTES_PER_SECOND, FLOPS = 2.7e12, 600e12  # what an H100 sustains


class StubGpu(FakeGpu):
    def __init__(self):
        super().__init__()
        self.queued = 0
        self.waited = self.busy = 0.0  # seconds: the host's, and the device's
        self.drawn = []  # a download of integers gets the last of these
        self._own, self._paused_at, self._free_at = 0.0, None, 0.0
        self._pass_seconds = None  # within a pass, the time that is yet to be queued

    @property
    def python_seconds(self):
        return (time.thread_time() if self._paused_at is None else self._paused_at) - self._own

    @property
    def launch_seconds(self):
        return LAUNCH_SECONDS * self.queued + TRITON_SECONDS * self.launches

    def now(self):
        return self.python_seconds + self.launch_seconds + self.waited

    @contextmanager
    def off_the_clock(self):
        if self._paused_at is not None:
            yield
            return
        self._paused_at = time.thread_time()
        try:
            yield
        finally:
            self._own, self._paused_at = self._own + time.thread_time() - self._paused_at, None

    @contextmanager
    def running_pass(self, read_bytes, flops):
        self._pass_seconds = max(read_bytes / BYTES_PER_SECOND, flops / FLOPS)
        yield
        self._pass_seconds = None

    def queue(self, tensors):
        """Outside a pass, a kernel takes the time to read its largest tensor of floats once."""
        super().queue(tensors)
        self.queued += 1
        if self._pass_seconds is None:
            largest = max((each.numel() * 4 for each in tensors if each.dtype == torch.float32), default=0)
            self._occupy(largest / BYTES_PER_SECOND)

    def mark(self):
        return super().mark()[0], max(self.now(), self._free_at)

    def record(self):
        self.queued += 1
        return self.mark()

    def has_reached(self, mark):
        return mark[1] <= self.now() + 1e-9

    def wait(self, mark):
        super().wait(mark)
        self.waited += max(0.0, mark[1] - self.now())

    def values(self, shape, dtype):
        if dtype == torch.int64 and len(self.drawn) >= shape.numel():
            return torch.tensor(self.drawn[-shape.numel() :]).view(shape)
        return torch.full(shape, 0.7).to(dtype)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if self._paused_at is not None:
            return super().__torch_function__(func, types, args, kwargs)
        self._paused_at = time.thread_time()  # as `off_the_clock`, which itself takes as long as a small op
        try:
            return super().__torch_function__(func, types, args, kwargs)
        finally:
            self._own, self._paused_at = self._own + time.thread_time() - self._paused_at, None

    def on_host(self, name, func, args, kwargs):
        started = time.thread_time()
        result = super().on_host(name, func, args, kwargs)
        self._own -= time.thread_time() - started
        return result

    def _read(self, tensor, method):
        with self.off_the_clock():
            return super()._read(tensor, method)

    def _launch(self, *args, **options):
        with self.off_the_clock():
            super()._launch(*args, **options)
            self._start_pass()

    def _replay(self):
        super()._replay()
        self._start_pass()

    def _start_pass(self):
        if self._pass_seconds:
            self._occupy(self._pass_seconds)
            self._pass_seconds = 0.0

    def _occupy(self, seconds):
        self._free_at = max(self.now(), self._free_at) + seconds
        self.busy += seconds
