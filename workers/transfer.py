"""Copies between the host and a device that do not make the host wait."""

from typing import Any

import torch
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
