import argparse
import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path

import benchmarks.gpu
from benchmarks.gpu.parts import PARTS
from benchmarks.gpu.results import Report
from benchmarks.gpu.runner import PART_SECONDS, run_part


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=benchmarks.gpu.__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:12}{subject}" for name, subject in PARTS.items()),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--toy", action="store_true", help="run on a CPU; its timings mean nothing")
    parser.add_argument("--json", type=Path, default=Path("gpu.json"), metavar="FILE", help="default: %(default)s")
    parser.add_argument("--vllm-python", metavar="PYTHON", help="an interpreter that has vLLM; default: this one")
    parser.add_argument(
        "--part-seconds",
        type=float,
        default=PART_SECONDS,
        metavar="S",
        help="the limit of a part; default: %(default)s",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"{unknown[0]!r} is not a part: choose from {', '.join(PARTS)}")
    if not arguments.part_seconds > 0:
        parser.error(f"--part-seconds is {arguments.part_seconds}, and must be above 0")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    os.environ |= {"TRITON_INTERPRET": str(int(arguments.toy)), "HF_HUB_OFFLINE": "1"}  # read on import
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch's profiler would log each start and stop
    if not find_spec("triton"):
        sys.exit("Error: Triton is not installed: it comes with torch's CUDA build; see docs/gpu.md")
    if arguments.toy:  # only then does this process import torch, since one that has used CUDA cannot be forked
        from benchmarks.gpu.toy import prepare

        prepare()

    def open_part(name: str):
        from benchmarks.gpu.bench import Bench

        return Bench.open(toy=arguments.toy, vllm_python=arguments.vllm_python).part(name)

    try:
        report = Report(arguments.json, toy=arguments.toy)
    except OSError as error:
        sys.exit(f"Error: cannot write {arguments.json}: {error.strerror}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a part's process is ended too
    for name in dict.fromkeys(arguments.parts or PARTS):
        run_part(name, open_part, report, arguments.part_seconds)
    return report.finish()


sys.exit(main())
