"""`tandem serve`. It imports the server when it runs, so that `--help` is quick."""

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from tandem.cluster.cli.flags import flags, takes_flags_of
from tandem.cluster.settings import Settings, config_file
from tandem.workers.errors import StartupError, TandemError

Config = Annotated[Path | None, typer.Option(help="A YAML file of these settings.", metavar="FILE", show_default=False)]


@takes_flags_of(Settings)
def setting_flags(plugins: list[str] | None, **others: Any) -> dict[str, Any]:
    pairs = [entry.partition("=") for entry in plugins or ()]
    targets = {name: target for name, _, target in pairs if name and target}
    if len(targets) < len(pairs):
        raise StartupError(f"--plugin must have the form NAME=MODULE:CLASS, each name once (got {plugins})")
    return {**others, "plugins": targets or None}


@flags(given=setting_flags)
def serve(config: Config = None, *, given: dict[str, Any]) -> None:
    """Serve models over gRPC and HTTP.

    Each flag is also a variable (--max-context is TANDEM_MAX_CONTEXT) and a key of the config file.
    That file can list several models, and SIGHUP applies it again.
    """
    # With fork support, gRPC delays each subprocess until its own threads are idle, and logs that it did.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # or Ray reports SIGTERM as a crash
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # leaves the cores to the workers
    settings = Settings.load(given, config)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("tandem").setLevel(settings.log_level.upper())
    for warning in settings.warnings():
        logging.getLogger("tandem").warning("%s", warning)
    sys.path.append(os.getcwd())  # for an engine or a plugin that is not installed

    from tandem.cluster.server import lifecycle

    run_and_exit(lambda: lifecycle.serve(settings, lifecycle.Source(given, config_file(config))))


def run_and_exit(work: Callable[[], None]) -> NoReturn:
    """Do the work and end the process, without waiting for a thread that is stuck in a download or in Ray."""
    status = 1
    try:
        work()
        status = 0
    except TandemError as error:
        print(f"Error: {error}", file=sys.stderr)
    except Exception:
        logging.exception("Tandem failed")
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
