import argparse
import os
import sys

import benchmarks.gpu


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=benchmarks.gpu.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--toy", action="store_true", help="run on CPU; its timings mean nothing")
    toy = parser.parse_args().toy
    os.environ["TRITON_INTERPRET"] = str(int(toy))  # read when Triton is imported

    import torch

    from benchmarks.gpu.plans import REAL, TOY
    from benchmarks.gpu.report import run
    from tandem.workers.errors import StartupError
    from tandem.workers.models.cuda.load import open_gpu
    from tandem.workers.models.cuda.memory import needing_memory

    try:
        with torch.no_grad(), needing_memory("this benchmark", "use an idle card of 40 GB or more"):
            return run(TOY, torch.device("cpu")) if toy else run(REAL, open_gpu())
    except StartupError as error:
        sys.exit(f"Error: {error}")


sys.exit(main())
