"""A GPU that computes nothing: torch's fake CUDA tensors, which have shapes, strides and devices but no values.

torch itself raises on a device mismatch. This adds what a build without CUDA lacks (indexing, streams, events, graphs
and memory), and keeps count of every place where the host would wait for a real device. Triton must be in its
interpreter. It imports nothing of Tandem's, so it runs any release.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

GPU = torch.device("cuda", 0)
TENSORS = FakeTensorMode(allow_non_fake_inputs=True)  # one for all uses, since processors cache tensors by device


class FakeGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.total = self.free = 80 * 10**9
        self.reserved = 0
        self.capability = (9, 0)
        self.fraction = 1.0
        self.downloads = []  # the elements of each
        self.blocking_uploads = 0  # those from pageable memory too
        self.waits = 0  # for an upload, a download or an event
        self.launches = self.captures = self.replays = 0
        self._capturing = False
        self._queued = self._awaited = 0  # pieces of work: all so far, and those that the host knows to be done

    @contextmanager
    def installed(self, monkeypatch):
        stream = SimpleNamespace(wait_stream=lambda other: None)
        for name, stand_in in {
            "is_available": lambda: True,
            "get_device_properties": self._properties,
            "mem_get_info": lambda device: (self.free, self.total),
            "memory_reserved": lambda device: self.reserved,
            "set_per_process_memory_fraction": lambda fraction, device: setattr(self, "fraction", fraction),
            "Stream": lambda device: stream,
            "current_stream": lambda device: stream,
            "stream": nullcontext,
            "synchronize": lambda device: self.wait(self.mark()),
            "Event": lambda enable_timing=False: _Event(self),
            "graph_pool_handle": object,
            "CUDAGraph": lambda: SimpleNamespace(replay=self._replay),
            "graph": self._capture,
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(FakeTensorMode, "avoid_device_init", True)
        monkeypatch.setattr(FakeTensor, "tolist", lambda tensor: self._read(tensor, "tolist"))
        monkeypatch.setattr(InterpretedFunction, "run", lambda _, *args, **options: self._launch(*args, **options))
        with self:
            yield self

    def queue(self, tensors):
        """One more piece of work, which touches these."""
        self._queued += 1

    def mark(self):
        """The end of the queue: a count of pieces, and a time in seconds."""
        return self._queued, 1e-3 * self._queued

    def record(self):
        """The mark of an event."""
        return self.mark()

    def has_reached(self, mark):
        return mark[0] <= self._awaited

    def wait(self, mark):
        assert not self._capturing, "a capture waits for the device"
        self.waits += mark[0] > self._awaited
        self._awaited = max(self._awaited, mark[0])

    def values(self, shape, dtype):
        """Of a download."""
        return torch.ones(shape, dtype=dtype)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return func(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        assert not self._capturing or all(tensor.is_cuda for tensor in tensors), f"{name} reads the host in a capture"
        places = [torch.device(leaf).type for leaf in leaves if _is_device(leaf)]
        if not ("cuda" in places or any(isinstance(tensor, FakeTensor) for tensor in tensors)):
            return self.on_host(name, func, args, kwargs)
        on_gpu = any(tensor.is_cuda for tensor in tensors)
        if on_gpu and name in ("item", "__bool__", "__int__", "__float__", "cpu", "numpy", "tolist"):
            return self._read(args[0], name)
        if on_gpu and name == "to" and "cpu" in places:
            return self._download(args[0], blocking=not kwargs.get("non_blocking"))
        with TENSORS:
            result = self._run(name, func, args, kwargs, on_gpu)
        made = isinstance(result, torch.Tensor) and result.is_cuda and "empty" not in name
        is_new = made and not result._is_view() and not any(result is tensor for tensor in tensors)
        if is_new or (made and name.endswith("_") and name != "__getitem__") or name == "__setitem__":
            self.queue(tensors)
        if made and name in ("tensor", "as_tensor", "to") and not on_gpu:
            self._upload(args[0], kwargs)
        return result

    def on_host(self, name, func, args, kwargs):
        if name == "pin_memory":
            return _pinned(args[0].clone())
        if kwargs.get("pin_memory"):
            return _pinned(func(*args, **kwargs | {"pin_memory": False}))
        if args and (arrival := getattr(args[0], "arrives_at", None)):
            assert arrival[0] <= self._awaited, "a download is read before it is waited for"
        return func(*args, **kwargs)

    def _run(self, name, func, args, kwargs, on_gpu):
        if on_gpu and name in ("__getitem__", "__setitem__"):
            return self._index(func, *args)
        if on_gpu and name == "contiguous" and args[0].is_contiguous():
            return args[0]
        if on_gpu and name in ("contiguous", "__invert__"):
            return _on_gpu(func(_meta(args[0])))
        if on_gpu and name == "copy_":
            assert args[0].is_cuda
            if not args[1].is_cuda:
                self._upload(args[1], kwargs)
            with unset_fake_temporarily():
                func(_meta(args[0]), _meta(args[1]))
            return args[0]
        return func(*args, **kwargs)

    def _index(self, func, tensor, index, *value):
        parts = index if isinstance(index, tuple) else (index,)
        assert tensor.is_cuda, "a tensor on the host is indexed or filled from the device"
        assert all(each.is_cuda for each in value if isinstance(each, torch.Tensor)), "a value is on the host"
        if any(isinstance(each, list) or not getattr(each, "is_cuda", True) for each in parts):
            self._upload(None, {})
        with unset_fake_temporarily():
            result = func(*tree_map_only(torch.Tensor, _meta, (tensor, parts, *value)))
        if value:
            return None
        return _on_gpu(result).view(result.shape) if result._is_view() else _on_gpu(result)

    def _upload(self, source, options):
        is_real = isinstance(source, torch.Tensor) and not isinstance(source, FakeTensor)
        if not (options.get("non_blocking") and is_real and hasattr(source.untyped_storage(), "is_page_locked")):
            self.blocking_uploads += 1
            self.queue([])
            self.wait(self.mark())

    def _read(self, tensor, method):
        with _disable_current_modes():
            return getattr(self._download(tensor), method)()

    def _download(self, tensor, blocking=True):
        self.downloads.append(tensor.numel())
        self.queue([])
        if blocking:
            self.wait(self.mark())
        with unset_fake_temporarily():
            copy = self.values(tensor.shape, tensor.dtype)
        copy.arrives_at = self.mark()
        return copy

    def _launch(self, *args, grid, warmup, **constants):
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        assert all(each.device == GPU for each in tensors), "a kernel got host memory"
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:])
        self.launches += 1
        self.queue(tensors)

    def _properties(self, device):
        major, minor = self.capability
        return SimpleNamespace(
            name="Fake", major=major, minor=minor, total_memory=self.total, multi_processor_count=132
        )

    def _replay(self):
        self.replays += 1
        self.queue([])

    @contextmanager
    def _capture(self, graph, pool, stream, capture_error_mode):
        self._capturing = True
        yield
        self._capturing = False
        self.captures += 1


class _Event:
    def __init__(self, gpu):
        self._gpu = gpu

    def record(self, stream=None):
        self._mark = self._gpu.record()

    def query(self):
        return self._gpu.has_reached(self._mark)

    def synchronize(self):
        self._gpu.wait(self._mark)

    def elapsed_time(self, later):
        assert self.query() and later.query(), "an event is timed before it is waited for"
        return 1000 * (later._mark[1] - self._mark[1])


def _is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda"))


def _pinned(tensor):
    tensor.untyped_storage().is_page_locked = True
    return tensor


def _meta(tensor):
    with unset_fake_temporarily():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_gpu(meta):
    return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=GPU)
