"""Time to the first token under a schema that a server has never seen: python -m benchmarks.cold_schema [CHECKOUT...]

Starts a server from each checkout, such as this one and one of an earlier release, and takes turns among them. The same
prompt without a schema shows what the rest of a request takes.
"""

import argparse
import json
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.grammar_cost import PERSON
from benchmarks.support.server import ROOT, Server
from tandem.protos import inference_pb2 as pb
from tandem.workers.config import DEFAULT_DRAFT


def first_token_seconds(server: Server, schema: object = None) -> float:
    request = pb.GenerateRequest(prompt="A person, as JSON:", max_tokens=1, json_schema=schema and json.dumps(schema))
    start = time.perf_counter()
    server.stub.Generate(request)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", type=Path, default=[ROOT])
    parser.add_argument("--model", default=DEFAULT_DRAFT)
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    flags = "--model", arguments.model, "--draft", "none", "--kv-cache-tokens", 1024
    times: dict[Path, list[tuple[float, float]]] = {path.resolve(): [] for path in arguments.checkouts}
    with ExitStack() as stack:
        servers = {
            path: stack.enter_context(Server(*flags, prefix=("env", "-C", path, f"PYTHONPATH={path}")))
            for path in times
        }
        for index in range(arguments.rounds + 1):
            schema = {**PERSON, "properties": {**PERSON["properties"], f"field {index}": {"type": "boolean"}}}
            for path, server in servers.items():
                times[path].append((first_token_seconds(server), first_token_seconds(server, schema)))
    print("| checkout | no schema | a server's first schema | a new schema |", "| --- " * 4 + "|", sep="\n")
    for path, (first, *later) in times.items():
        plain, cold = map(statistics.median, zip(*later, strict=True))
        print(f"| {path} | {plain * 1e3:.0f} ms | {first[1] * 1e3:.0f} ms | {cold * 1e3:.0f} ms |")


if __name__ == "__main__":
    main()
