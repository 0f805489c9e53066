import argparse
import os
import sys
from importlib.util import find_spec
from typing import Any

import benchmarks.gpu


def mend_interpreter() -> None:
    """Triton 3.6's interpreter reads a loop's bounds in a way that numpy 2.4 refuses."""
    import triton
    from triton.runtime import interpreter

    if triton.__version__.startswith("3.6."):
        patch = interpreter._patch_lang_tensor

        def mended(tensor: type, scope: Any) -> None:
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        interpreter._patch_lang_tensor = mended


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=benchmarks.gpu.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--toy", action="store_true", help="run on CPU; its timings mean nothing")
    toy = parser.parse_args().toy
    os.environ["TRITON_INTERPRET"] = str(int(toy))  # read when Triton is imported
    if not find_spec("triton"):
        sys.exit("Error: Triton is not installed: it comes with torch's CUDA build; see docs/gpu.md")

    import torch

    from benchmarks.gpu.plans import REAL, TOY
    from benchmarks.gpu.report import run
    from tandem.workers.errors import StartupError
    from tandem.workers.models.cuda.load import open_gpu
    from tandem.workers.models.cuda.memory import needing_memory

    if toy:
        mend_interpreter()
    try:
        with torch.no_grad(), needing_memory("this benchmark", "use an idle GPU of 40 GB or more"):
            return run(TOY, torch.device("cpu")) if toy else run(REAL, open_gpu())
    except StartupError as error:
        sys.exit(f"Error: {error}")


sys.exit(main())
