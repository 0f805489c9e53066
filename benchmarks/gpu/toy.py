"""What lets the benchmark run on a CPU, in Triton's interpreter."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton
from triton.runtime import interpreter

from benchmarks.gpu.parts import PARTS, import_part
from tandem.workers.engine import capacity, proposers
from tandem.workers.models.cuda import equal_bits, graphs


def prepare() -> None:
    """Call it before the parts' processes are forked, which then share its imports."""
    torch.set_num_threads(1)
    np.seterr(all="ignore")  # the interpreter computes masked lanes too
    interpreter.InterpreterBuilder.create_dot = _dot_in_order
    _speed_up_interpreter()
    if triton.__version__.startswith("3.6."):
        _mend_loop_bounds()
    graphs.SIZES, equal_bits.TOKENS, equal_bits.CHUNKS = (1, 2), 2, (1,)
    proposers.TARGET_ROWS = proposers.DRAFT_ROWS = (1,)
    capacity.GROWTH_STEPS = 1
    for name in PARTS:
        import_part(name)


def _dot_in_order(_: Any, a: Any, b: Any, total: Any, *__: Any) -> Any:
    """As a tensor core adds, whatever the tile. numpy's own product picks its order by the shape."""
    products = a.data.T[:, :, None].astype(np.float32) * b.data[:, None].astype(np.float32)
    return interpreter.TensorHandle(np.add.reduce(np.concatenate([total.data[None], products])), total.dtype.scalar)


def _speed_up_interpreter() -> None:
    """It patches Triton's language anew for each call, and computes overflow checks that it then skips."""
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function: Any) -> Any:
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang, builder = patch_once, interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def _mend_loop_bounds() -> None:
    """Triton 3.6's interpreter reads them in a way that numpy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def mended(tensor: type, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended
