"""A GPU that computes nothing: torch's fake CUDA tensors, which have shapes, strides and devices but no values.

torch itself raises on a device mismatch. This adds what a build without CUDA lacks (indexing, streams, graphs and
memory), and keeps count of every place where the host would wait for a real device.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from tandem.workers.checkpoint.weights import Weights

GPU = torch.device("cuda", 0)
TENSORS = FakeTensorMode(allow_non_fake_inputs=True)  # one for all tests, since processors cache tensors by device


class FakeGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.total = self.free = 80 * 10**9
        self.reserved = 0
        self.capability = (9, 0)
        self.fraction = 1.0
        self.downloads = []  # the elements of each
        self.blocking_uploads = self.launches = self.captures = self.replays = 0
        self._capturing = False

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
            "synchronize": lambda device: None,
            "graph_pool_handle": object,
            "CUDAGraph": lambda: SimpleNamespace(replay=self._replay),
            "graph": self._capture,
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(FakeTensorMode, "avoid_device_init", True)
        monkeypatch.setattr(FakeTensor, "tolist", lambda tensor: self._download("tolist", tensor))
        monkeypatch.setattr(InterpretedFunction, "run", self._launch)
        monkeypatch.setattr(Weights, "read", _on_real_tensors(Weights.read))
        with TENSORS, self:
            yield self

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return func(*args, **kwargs)
        if name == "pin_memory":
            return args[0]
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_gpu = any(tensor.is_cuda for tensor in tensors)
        assert not self._capturing or all(tensor.is_cuda for tensor in tensors), f"{name} reads the host in a capture"
        if on_gpu and name in ("item", "__bool__", "cpu", "numpy"):
            return self._download(name, args[0])
        if on_gpu and name in ("__getitem__", "__setitem__"):
            return self._index(func, *args)
        if on_gpu and name in ("contiguous", "__invert__"):
            return _on_gpu(func(_meta(args[0])))
        if on_gpu and name == "copy_":
            assert args[0].is_cuda
            self._upload(not args[1].is_cuda and not kwargs.get("non_blocking"))
            func(_meta(args[0]), _meta(args[1]))
            return args[0]
        if tensors and name != "to" and not any(isinstance(each, FakeTensor) for each in tensors):
            return _on_real_tensors(func)(*args, **kwargs)
        result = func(*args, **kwargs)
        if name in ("tensor", "to") and not on_gpu and result.is_cuda:
            self._upload(not kwargs.get("non_blocking"))
        return result

    def _index(self, func, tensor, index, *value):
        parts = index if isinstance(index, tuple) else (index,)
        assert tensor.is_cuda, "a tensor on the host is indexed or filled from the device"
        assert all(each.is_cuda for each in value if isinstance(each, torch.Tensor)), "a value is on the host"
        self._upload(any(isinstance(each, list) or not getattr(each, "is_cuda", True) for each in parts))
        with unset_fake_temporarily():
            result = func(*tree_map_only(torch.Tensor, _meta, (tensor, parts, *value)))
        return None if value else _on_gpu(result)

    def _upload(self, blocking):
        assert not (blocking and self._capturing), "a capture waits for the device"
        self.blocking_uploads += blocking

    def _download(self, name, tensor):
        """Every value is 1."""
        assert not self._capturing, "a capture waits for the device"
        self.downloads.append(tensor.numel())
        with unset_fake_temporarily():
            return getattr(torch.ones(tensor.shape, dtype=tensor.dtype), name)()

    def _launch(self, *args, grid, warmup, **constants):
        assert all(each.device == GPU for each in args if isinstance(each, torch.Tensor)), "a kernel got host memory"
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:])
        self.launches += 1

    def _properties(self, device):
        major, minor = self.capability
        return SimpleNamespace(
            name="Fake", major=major, minor=minor, total_memory=self.total, multi_processor_count=132
        )

    def _replay(self):
        self.replays += 1

    @contextmanager
    def _capture(self, graph, pool, stream, capture_error_mode):
        self._capturing = True
        yield
        self._capturing = False
        self.captures += 1


def _on_real_tensors(function):
    def real(*args, **kwargs):
        with unset_fake_temporarily():
            return function(*args, **kwargs)

    return real


def _meta(tensor):
    with unset_fake_temporarily():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_gpu(meta):
    return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=GPU)
