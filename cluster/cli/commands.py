"""The `tandem` command. Each command imports gRPC, Ray or torch only when it runs, so `--help` is quick."""

import io
import os
import sys
from typing import Annotated

import typer

from tandem import __version__
from tandem.cluster.cli.apply import apply
from tandem.cluster.cli.batch.command import batch
from tandem.cluster.cli.bench.command import bench
from tandem.cluster.cli.chat import chat
from tandem.cluster.cli.flags import StrictCommand
from tandem.cluster.cli.generate import generate
from tandem.cluster.cli.processors import processors
from tandem.cluster.cli.serve import serve
from tandem.cluster.cli.status import status
from tandem.cluster.cli.stop import stop
from tandem.cluster.cli.terminal import complain
from tandem.workers.errors import TandemError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, the API key among them
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tandem {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Serve language models with exact speculative decoding, and talk to the server."""


for command in (serve, generate, chat, batch, status, processors, bench, apply, stop):
    app.command(cls=StrictCommand)(command)


def main() -> None:
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # else a call after a disconnect would start Ray with its defaults
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # a failed connection is reported once, by us
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an answer may hold what the locale cannot write
    try:
        app(prog_name="tandem")
    except TandemError as error:
        complain(error)
        sys.exit(1)
