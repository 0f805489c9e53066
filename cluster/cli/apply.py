"""`tandem apply`."""

import asyncio
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tandem import __version__
from tandem.cluster.cli.serve import run_and_exit
from tandem.cluster.cli.stop import Name, ignore_client_key, ray_option
from tandem.cluster.cli.terminal import as_text
from tandem.cluster.model_settings import CHANGE_TIMEOUT, FleetSettings
from tandem.cluster.settings import GatewaySettings, Settings
from tandem.cluster.settings_file import read_settings
from tandem.workers.errors import StartupError, TandemError

if TYPE_CHECKING:
    from tandem.cluster.fleet.apply import Applier


def apply(
    file: Annotated[Path, typer.Argument(help="A config file with all the models that are to be served.")],
    timeout: Annotated[
        float, typer.Option(help="Give up if the new workers are not ready by then.", metavar="S", min=1, max=10**7)
    ] = CHANGE_TIMEOUT,
    address: Annotated[
        str | None,
        ray_option(help="The cluster. Default: your server's private Ray, else auto.", metavar="auto|HOST:PORT"),
    ] = None,
    name: Name = None,
) -> None:
    """Add, remove, resize or replace the models of a running deployment. No request fails for it."""
    ignore_client_key()
    from_file = read_settings(file, Settings.model_fields)
    settings = Settings.combine({"address": address, "name": name}, from_file)
    if own := [key for key in from_file if key in GatewaySettings.model_fields and key not in ("address", "name")]:
        _tell(f"not applied, since a gateway reads them only when it starts: {', '.join(own)}")

    def work() -> None:
        os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # or Ray reports SIGTERM as a crash
        ray_address = settings.address or _private_address(settings.name, file) or "auto"

        from tandem.cluster.fleet.apply import Applier
        from tandem.cluster.fleet.change_log import ChangeLog
        from tandem.cluster.runtime.deployment import Deployment

        deployment = Deployment(settings.name)
        deployment.connect(ray_address)
        try:
            deployment.find(__version__)
            wanted = FleetSettings.for_change(from_file, deployment.read("flags") or {})
            lines = asyncio.run(_follow(Applier(ChangeLog(deployment), _tell), wanted, timeout))
        finally:
            deployment.disconnect()
        print(as_text("\n".join(lines) or "Nothing differs from what is served."))

    run_and_exit(work)


async def _follow(applier: "Applier", wanted: FleetSettings, timeout: float) -> list[str]:
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    try:
        return await applier.apply(wanted, timeout)
    except asyncio.CancelledError:  # Ctrl-C or SIGTERM
        withdrawn = await applier.withdraw()
        raise TandemError(f"interrupted: {'nothing was changed' if withdrawn else 'the change is applied'}") from None


def _private_address(name: str, file: Path) -> str | None:
    """Of this user's server of that name, if one runs. Ray must not have been imported yet."""
    from tandem.cluster.runtime.private_ray import find_servers

    servers = [server for server in find_servers() if server.name == name]
    servers = [server for server in servers if server.config_file == os.path.realpath(file)] or servers
    if len(servers) > 1:
        pids = ", ".join(str(server.pid) for server in servers)
        raise StartupError(f"several servers are named {name!r} (pids {pids}): start each with a --name of its own")
    for server in servers:
        _tell(f"changing the server with pid {server.pid}")
        os.environ.update(server.environment)
        return server.address
    return None


def _tell(line: str) -> None:
    print(as_text(line), file=sys.stderr, flush=True)
