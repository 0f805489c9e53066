import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import host
from tandem.workers.config import DEFAULT_MODEL

ROOT = Path(__file__).parents[2]
COLUMNS = {
    "waits": ("most waits", ".0f"),
    "launches": ("launches", ".0f"),
    "python_ms": ("Python ms", ".1f"),
    "host_ms": ("host ms", ".1f"),
    "device_ms": ("device ms", ".1f"),
    "busy": ("busy", ".0%"),
    "tokens_per_second": ("tokens/s", ".0f"),
}


def measure(checkout: Path, arguments: dict) -> list[dict]:
    """In a process of its own, which takes Tandem from `checkout` and the benchmark from here."""
    environment = os.environ | {"PYTHONPATH": f"{checkout.resolve()}{os.pathsep}{ROOT}", "TRITON_INTERPRET": "1"}
    command = [sys.executable, "-P", "-m", "benchmarks.host.measure", json.dumps(arguments)]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in printed.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=host.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", type=Path, help="a checkout of release 6d607c2, to measure as well")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64, 200])
    parser.add_argument("--draft-tokens", nargs="+", default=["0", "3"], help="numbers, or 'auto' to leave it unset")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL)
    options = parser.parse_args()
    cases = [(streams, None if k == "auto" else int(k)) for k in options.draft_tokens for streams in options.streams]
    arguments = {"cases": cases, "steps": options.steps, "tokenizer": options.tokenizer}
    results = {"this": measure(ROOT, arguments)}
    if options.against:
        results["other"] = measure(options.against, arguments)
    print("checkout streams draft", *(f"{title:>10}" for title, _ in COLUMNS.values()), " of the other's host ms")
    for index, (streams, draft_tokens) in enumerate(cases):
        for name, rows in reversed(results.items()):
            cells = [f"{rows[index][key]:>10{form}}" for key, (_, form) in COLUMNS.items()]
            if name == "this" and options.against:
                cells.append(f"{rows[index]['host_ms'] / results['other'][index]['host_ms']:>10.2f}")
            print(f"{name:8} {streams:7} {'auto' if draft_tokens is None else draft_tokens:>5}", *cells)


if __name__ == "__main__":
    main()
