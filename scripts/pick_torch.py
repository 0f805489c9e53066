"""Print the arguments with which pip installs the build of torch that fits this machine.

    pip install $(python scripts/pick_torch.py)

The version is the one in constraints.txt. Its default build on Linux needs a driver for CUDA 13, and runs on CPU too.
Every other build lies in an index of its own:

    TORCH_INDEX_ROOT   the address under which PyTorch keeps those indexes; the build's name is added to it
    TORCH_INDEX_URL    one index to use, whatever the machine
"""

import ctypes
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

CONSTRAINTS = Path(__file__).resolve().parent.parent / "constraints.txt"
DEFAULT_CUDA = 13  # a build runs on any driver for its major version of CUDA, or a later one
OLDER_BUILDS = {12: "cu126"}


def driver_cuda() -> int | None:
    """The newest major version of CUDA that the driver runs; None without a driver."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return None if failed else version.value // 1000 or None


def pick(constraints: str, cuda: int | None, platform: str, environment: Mapping[str, str]) -> list[str]:
    """Raises `ValueError` rather than leave a GPU idle without a word."""
    if not (pin := re.search(r"^torch==[\w.]+", constraints, re.MULTILINE)):
        raise ValueError("constraints.txt has no line torch==VERSION")
    if index := environment.get("TORCH_INDEX_URL"):
        return ["--index-url", index, pin[0]]
    root = environment.get("TORCH_INDEX_ROOT", "").rstrip("/")
    if platform != "linux" or (cuda or 0) >= DEFAULT_CUDA or (cuda is None and not root):
        return [pin[0]]
    if cuda is not None and cuda not in OLDER_BUILDS:
        raise ValueError(
            f"the NVIDIA driver runs CUDA {cuda}, too old for {pin[0]}: update it, or set TORCH_INDEX_URL to "
            "PyTorch's CPU index"
        )
    build = "cpu" if cuda is None else OLDER_BUILDS[cuda]
    if not root:
        raise ValueError(
            f"the NVIDIA driver runs CUDA {cuda}, and torch's default build needs {DEFAULT_CUDA}: update the driver, "
            f"or set TORCH_INDEX_URL to PyTorch's {build} index; see docs/gpu.md"
        )
    return ["--index-url", f"{root}/{build}", pin[0]]


if __name__ == "__main__":
    try:
        print(*pick(CONSTRAINTS.read_text(), driver_cuda(), sys.platform, os.environ))
    except (OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
