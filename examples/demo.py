"""What `make demo` runs: a private cluster, then three answers streamed over gRPC.

Arguments go to `tandem serve`, so `python examples/demo.py --model FOLDER` tries another model.
"""

import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tandem
from tandem.cluster.cli_screen import show

CITY = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "country": {"type": "string"},
        "population": {"type": "integer"},
        "sights": {"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 3},
    },
    "required": ["city", "country", "population", "sights"],
    "additionalProperties": False,
}


@contextmanager
def cluster(flags: list[str]) -> Iterator[str]:
    """Yields the gRPC address. The server's progress goes to standard error."""
    command = [sys.executable, "-m", "tandem.cluster.cli", "serve", "--port", "0", "--http-port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stdout or ():
                print(line, end="", flush=True)
                if ready := re.match(r"Tandem is ready: gRPC (\S+),", line):
                    yield ready[1]
                    return
            sys.exit(server.wait() or 1)
        finally:
            server.terminate()


def ask(client: tandem.Client, title: str, question: str, **options: Any) -> None:
    print(f"\n== {title}\n> {question}", flush=True)
    stream = client.stream([{"role": "user", "content": question}], temperature=0, max_tokens=100, **options)
    show(stream, color=False, stats=True)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with cluster(sys.argv[1:]) as address, tandem.Client(address) as client:
        ask(client, "A plain answer", "In three sentences, why does a tandem go faster than one bicycle?")
        ask(client, "Under a JSON schema", "Describe Lisbon in JSON.", json_schema=CITY)
        question = "In one sentence, name a good pet for a small flat and say why."
        ask(client, "Before a plugin", question)
        boost = {"token_id": client.tokenize(" dragon")[-1], "factor": 2.2}
        ask(
            client,
            f"With the example plugin, which favours ' dragon': boost {boost}",
            question,
            processors={"boost": boost},
        )


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
