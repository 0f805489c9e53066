"""What `make demo` runs: a private cluster, then answers streamed over gRPC.

Arguments go to `tandem serve`, so `python examples/demo.py --model FOLDER` tries another model.
"""

import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tandem
from tandem.cluster.cli.terminal import show
from tandem.workers.checkpoint.hub import fetch
from tandem.workers.config import DEFAULT_DRAFT, DEFAULT_MODEL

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
    """Yields the gRPC address. The server logs only warnings, so that no line of its lands in an answer."""
    command = [sys.executable, "-m", "tandem.cluster.cli", "serve", "--port", "0", "--http-port", "0"]
    start = time.monotonic()
    with subprocess.Popen([*command, "--log-level", "warning", *flags], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            while not select.select([server.stdout], [], [], 3)[0]:
                print(f"Starting a private Ray and loading the models: {time.monotonic() - start:.0f} s", flush=True)
            line = server.stdout.readline()
            print(line, end="", flush=True)
            if not (ready := re.match(r"Tandem is ready: gRPC (\S+),", line)):
                sys.exit(1)  # the server has said why
            yield ready[1]
        finally:
            server.terminate()


def ask(client: tandem.Client, title: str, question: str, **options: Any) -> None:
    print(f"\n== {title}\n> {question}", flush=True)
    stream = client.stream([{"role": "user", "content": question}], temperature=0, max_tokens=100, **options)
    show(stream, color=False, stats=True)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for model in () if sys.argv[1:] else (DEFAULT_DRAFT, DEFAULT_MODEL):
        print(f"Fetching {model}", flush=True)
        fetch(model)
    with cluster(sys.argv[1:]) as address, tandem.Client(address) as client:
        ask(client, "A plain answer", "In three sentences, why does a tandem go faster than one bicycle?")
        ask(client, "Under a JSON schema", "Describe Lisbon in JSON.", json_schema=CITY)
        question = "In one sentence, name a good pet for a small flat and say why."
        ask(client, "Before a plugin", question)
        boost = {"token_id": client.tokenize(" rabbit")[-1], "factor": 1.6}
        ask(
            client,
            f"With the example plugin, which favours ' rabbit': boost {boost}",
            question,
            processors={"boost": boost},
        )


if __name__ == "__main__":
    try:
        main()
    except tandem.TandemError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
