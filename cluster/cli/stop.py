"""`tandem stop`."""

import os
from functools import partial
from typing import Annotated

import typer

from tandem.cluster.cli.serve import Config, run_and_exit
from tandem.cluster.settings import PREFIX, Settings

ray_option = partial(typer.Option, rich_help_panel="Ray", show_default=False)
Name = Annotated[str | None, ray_option(help="Which deployment on it. Default: default.", metavar="NAME")]


def ignore_client_key() -> None:
    """Ray's token lets this command in. The key that a shell has for clients would clash with `api_key_file`."""
    os.environ.pop(f"{PREFIX}API_KEY", None)


def stop(
    config: Config = None,
    address: Annotated[str | None, ray_option(help="The cluster. Default: auto.", metavar="auto|HOST:PORT")] = None,
    name: Name = None,
) -> None:
    """Take down a deployment's routers and workers on a Ray cluster. Its gateways exit."""
    ignore_client_key()
    settings = Settings.load({"address": address, "name": name}, config)

    from tandem.cluster.runtime.deployment import Deployment

    def stop_actors() -> None:
        deployment = Deployment(settings.name)
        deployment.connect(settings.address or "auto")
        count = deployment.stop()
        deployment.disconnect()
        print(f"Stopped {count} actor(s) of deployment {settings.name!r}.")

    run_and_exit(stop_actors)
