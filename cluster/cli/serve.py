"""The commands `serve` and `stop`. They import what they need when they run, so that `--help` is instant."""

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer


def _option(panel: str, text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


_MODEL, _WORKERS, _DOORS, _RAY = "Model", "Workers", "Ports", "Ray"
Config = Annotated[Path | None, typer.Option(help="A YAML file of these settings.", metavar="FILE", show_default=False)]
Name = Annotated[str | None, _option(_RAY, "Which deployment on that cluster. Default: default.", "NAME")]


def serve(
    config: Config = None,
    model: Annotated[str | None, _option(_MODEL, "Default: SmolLM2-1.7B-Instruct.", "ID_OR_DIR")] = None,
    draft: Annotated[
        str | None, _option(_MODEL, "A model, ngram or none. Default: ngram, or the default model's draft.", "SOURCE")
    ] = None,
    quantize: Annotated[str | None, _option(_MODEL, "Round the target's weights to 8 bits.", "int8")] = None,
    max_context: Annotated[
        int | None, _option(_MODEL, "Most tokens of prompt and answer. Default: the model's.")
    ] = None,
    plugin: Annotated[
        list[str] | None, _option(_MODEL, "A further processor. Repeatable.", "NAME=MODULE:CLASS")
    ] = None,
    engine: Annotated[str | None, _option(_MODEL, "An engine of your own.", "MODULE:CLASS")] = None,
    workers: Annotated[int | None, _option(_WORKERS, "The fewest. Default: 1, or one per GPU of this machine.")] = None,
    max_workers: Annotated[int | None, _option(_WORKERS, "Scale up to this many with the queue.")] = None,
    device: Annotated[str | None, _option(_WORKERS, "Default: auto.", "auto|cpu|cuda")] = None,
    threads: Annotated[int | None, _option(_WORKERS, "CPU threads of each. Default: its share of the cores.")] = None,
    worker_gpus: Annotated[float | None, _option(_WORKERS, "The part of a GPU that each gets. Default: 1.")] = None,
    memory_share: Annotated[
        float | None, _option(_WORKERS, "The part of its device's memory that each plans on.")
    ] = None,
    kv_cache_tokens: Annotated[int | None, _option(_WORKERS, "The KV pool of each. Default: from memory.")] = None,
    step_tokens: Annotated[int | None, _option(_WORKERS, "Most rows in one pass of the target.")] = None,
    max_sequences: Annotated[int | None, _option(_WORKERS, "Most choices that each runs at once.")] = None,
    max_queue: Annotated[int | None, _option(_WORKERS, "Most requests that wait for a worker. Default: 1024.")] = None,
    heartbeat_timeout: Annotated[float | None, _option(_WORKERS, "Silence that means death. Default: 15.", "S")] = None,
    step_timeout: Annotated[float | None, _option(_WORKERS, "The longest step. Default: 120.", "S")] = None,
    outage_timeout: Annotated[
        float | None, _option(_WORKERS, "Longest wait with no worker. Default: 600.", "S")
    ] = None,
    scale_up_after: Annotated[float | None, _option(_WORKERS, "Queueing that adds a worker. Default: 5.", "S")] = None,
    scale_down_after: Annotated[float | None, _option(_WORKERS, "Slack that removes one. Default: 300.", "S")] = None,
    host: Annotated[str | None, _option(_DOORS, "Where to listen. Default: 127.0.0.1.", "ADDRESS")] = None,
    port: Annotated[int | None, _option(_DOORS, "gRPC; 0 picks a free one. Default: 50051.")] = None,
    http_port: Annotated[int | None, _option(_DOORS, "OpenAI API, probes and metrics. Default: 8000.")] = None,
    api_key: Annotated[str | None, _option(_DOORS, "What clients must send. Safer as TANDEM_API_KEY.", "KEY")] = None,
    api_key_file: Annotated[Path | None, _option(_DOORS, "A file that holds the key.", "FILE")] = None,
    tls_cert: Annotated[Path | None, _option(_DOORS, "A PEM certificate chain, for both ports.", "FILE")] = None,
    tls_key: Annotated[Path | None, _option(_DOORS, "Its private key.", "FILE")] = None,
    drain_delay: Annotated[float | None, _option(_DOORS, "Keep accepting after SIGTERM. Default: 0.", "S")] = None,
    drain_timeout: Annotated[float | None, _option(_DOORS, "Then wait for streams. Default: 60.", "S")] = None,
    log_level: Annotated[str | None, _option(_DOORS, "debug, info (default), warning or error.", "LEVEL")] = None,
    address: Annotated[
        str | None, _option(_RAY, "A cluster to join. Default: a private Ray.", "auto|HOST:PORT")
    ] = None,
    name: Name = None,
) -> None:
    """Serve a model over gRPC and HTTP.

    Each flag is also a variable (--max-context is TANDEM_MAX_CONTEXT) and a key of the config file.
    """
    flags = {key: value for key, value in locals().items() if key not in ("config", "plugin")}
    # gRPC would hold up each subprocess for its own threads' sake, and log that it did.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # or Ray reports SIGTERM as a crash
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the workers'
    settings = _load(flags | {"plugins": _plugins(plugin)}, config)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("tandem").setLevel(settings.log_level.upper())
    for warning in settings.warnings():
        logging.getLogger("tandem").warning("%s", warning)
    sys.path.append(os.getcwd())  # for an engine or a plugin that is not installed

    from tandem.cluster.server import lifecycle

    _finish(lambda: lifecycle.serve(settings))


def stop(
    config: Config = None,
    address: Annotated[str | None, _option(_RAY, "The cluster. Default: auto.", "auto|HOST:PORT")] = None,
    name: Name = None,
) -> None:
    """Take down a deployment's router and workers on a Ray cluster. Its gateways exit."""
    settings = _load({"address": address, "name": name}, config)

    from tandem.cluster.runtime.deployment import Deployment

    def stop_actors() -> None:
        deployment = Deployment(settings.name)
        deployment.connect(settings.address or "auto")
        count = deployment.stop()
        deployment.disconnect()
        print(f"Stopped {count} actor(s) of deployment {settings.name!r}.")

    _finish(stop_actors)


def _plugins(given: list[str] | None) -> dict[str, str] | None:
    pairs = [entry.partition("=") for entry in given or ()]
    if not all(name and target for name, _, target in pairs) or len({name for name, _, _ in pairs}) < len(pairs):
        _refuse(f"--plugin must have the form NAME=MODULE:CLASS, each name once (got {given})")
    return {name: target for name, _, target in pairs} or None


def _load(flags: dict[str, Any], config: Path | None) -> Any:
    from tandem.cluster.settings import Settings
    from tandem.workers.errors import StartupError

    try:
        return Settings.load(flags, config)
    except StartupError as error:
        _refuse(str(error))


def _refuse(message: str) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    raise typer.Exit(1)


def _finish(work: Callable[[], None]) -> NoReturn:
    """Do the work and end the process, without waiting for a thread that is stuck in a download or in Ray."""
    from tandem.workers.errors import TandemError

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
