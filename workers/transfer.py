"""Copies between the host and a device that do not make the host wait."""

import time
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A list, an array or a tensor of the host, on `device`. On a CPU the result may share its memory.

    A copy from pageable memory may wait for all work that is queued, as `torch.tensor(device=)` and indexing by a list
    do. So the values go through pinned memory, which torch does not hand out again until the copy is done.
    """
    tensor = torch.as_tensor(values, dtype=dtype)
    return pinned(tensor, device).to(device, non_blocking=True)


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` as the source of a `non_blocking` copy to `device`."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


class Moment:
    """The time at which a device has done all the work that is queued now. On a CPU that is now."""

    __slots__ = ("_event", "_time")

    def __init__(self, device: torch.device) -> None:
        self._time, self._event = time.perf_counter(), None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    def has_come(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        """Work that was queued later goes on."""
        if self._event is not None:
            self._event.synchronize()

    def since(self, earlier: "Moment") -> float:
        """In seconds. It waits for this moment."""
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        self.wait()
        return earlier._event.elapsed_time(self._event) / 1000


class Download:
    """A copy to the host that is queued now, and waited for only when it is read."""

    __slots__ = ("_copy", "done")

    def __init__(self, tensor: Tensor) -> None:
        device = tensor.device
        self._copy = tensor.to("cpu", non_blocking=True) if device.type == "cuda" else tensor  # into pinned memory
        self.done = Moment(device)

    def read(self) -> NDArray[Any]:
        self.done.wait()
        return self._copy.numpy()
