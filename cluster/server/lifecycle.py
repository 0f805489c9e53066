"""`tandem serve`: start the APIs and the deployment, and stop in order whatever was started."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tandem.cluster.api.ports import Tls, join_host, listen
from tandem.cluster.fleet.model_files import ModelFiles
from tandem.cluster.runtime.private_ray import PrivateRay
from tandem.cluster.settings import GatewaySettings, Settings
from tandem.cluster.tasks import in_thread, race
from tandem.workers.errors import StartupError, TandemError, Unavailable
from tandem.workers.processors.grammar import guard

if TYPE_CHECKING:
    from tandem.cluster.fleet.fleet import Fleet
    from tandem.cluster.runtime.deployment import Deployment

log = logging.getLogger(__name__)

LAST_WRITES_SECONDS = 3.0


class Source(NamedTuple):
    """Where the settings came from, so that they can be read again."""

    flags: Mapping[str, Any]
    file: Path | None


def serve(settings: Settings, source: Source) -> None:
    """Return after a signal or a `tandem stop`. Anything else that ends the server is a `TandemError`."""
    try:
        asyncio.run(_serve(settings, source))
    finally:
        guard.stop_all()


async def _serve(settings: Settings, source: Source) -> None:
    loop, signals, hangup = asyncio.get_running_loop(), asyncio.Queue[signal.Signals](), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, number)
    if source.file:
        loop.add_signal_handler(signal.SIGHUP, hangup.set)
    elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        loop.add_signal_handler(signal.SIGHUP, signals.put_nowait, signal.SIGHUP)
    settings.read_api_key()
    tls = Tls.load(settings)
    listen(settings.host, settings.port, "--port").close()  # unlike gRPC, this says why not
    with listen(settings.host, settings.http_port, "--http-port") as listener, contextlib.ExitStack() as stack:
        private = None
        if not settings.address:
            # Ray starts one process per CPU ahead of need: here one for each router, and for each worker or stage.
            models = settings.served().values()
            private = PrivateRay(num_cpus=sum((each.workers or 1) * each.pipeline_parallel_size + 1 for each in models))
            stack.callback(private.stop)
            os.environ.update(private.environment)
        await _Server(settings, source, private, signals, hangup, tls, listener).run()


class _Server:
    def __init__(
        self,
        settings: Settings,
        source: Source,
        private: PrivateRay | None,
        signals: asyncio.Queue[signal.Signals],
        hangup: asyncio.Event,
        tls: Tls | None,
        listener: socket.socket,
    ) -> None:
        # Imported only now, while Ray starts.
        from tandem.cluster.api.grpc_server import GrpcServer
        from tandem.cluster.api.http_server import HttpServer
        from tandem.cluster.gateway.gateway import Gateway

        self._settings, self._source, self._private = settings, source, private
        self._signals, self._hangup = signals, hangup
        self._gateway = Gateway(settings)
        self._grpc = GrpcServer(self._gateway, tls)
        self._http = HttpServer(self._gateway, listener)
        self._http_url = f"{'https' if tls else 'http'}://{join_host(settings.host, listener.getsockname()[1])}"
        self._deployment: Deployment | None = None
        self._fleet: Fleet | None = None
        self._ready = False

    async def run(self) -> None:
        await self._grpc.start()
        health = asyncio.create_task(self._grpc.keep_health())
        reason = "the server is shutting down"
        try:
            await race(self._work(), self._drain_on_signal(), self._watch_private_ray())
        except TandemError as error:
            reason = str(error)
            if isinstance(error, StartupError):
                await self._remove_failed_deployment()
            raise
        finally:
            self._gateway.abandon(reason)
            await asyncio.gather(self._grpc.stop(LAST_WRITES_SECONDS), self._http.stop(LAST_WRITES_SECONDS))
            health.cancel()
            if self._fleet:
                await self._fleet.leave()
            await self._gateway.send_last_traces(LAST_WRITES_SECONDS)
            if self._deployment:
                await asyncio.wait([in_thread(self._deployment.disconnect)], timeout=5)

    async def _work(self) -> None:
        settings = self._settings
        where = f"Ray at {settings.address}" if settings.address else "a private Ray"
        log.info("loading %s, on %s", ", ".join(model.model for model in settings.served().values()), where)
        from tandem.cluster.fleet.fleet import Fleet
        from tandem.cluster.gateway.router_link import Stopped

        files = ModelFiles()
        if self._private:
            await self._load_ahead(files)
        self._deployment = await in_thread(self._connect)
        self._fleet = fleet = Fleet(settings, self._gateway, self._deployment, files)
        flags = settings.outside_file(self._source.flags)
        try:
            await race(fleet.run(flags), self._report_ready(fleet), self._reload(fleet))
        except Stopped as stopped:
            log.info("%s", stopped)

    async def _load_ahead(self, files: ModelFiles) -> None:
        """While the private Ray starts: refuse a wrong model, download the weights, and begin on the tokenizers."""
        from tandem.cluster.fleet.plan import naming

        served, configs = self._settings.served(), []
        for name, model in served.items():
            settings = self._settings.with_model(model)
            with naming(name if len(served) > 1 else ""):
                _, commit = await in_thread(files.fetch, settings)
            configs.append(settings.engine_config().model_copy(update={"revision": commit}))
        for config in configs:
            in_thread(files.preload, config)

    def _connect(self) -> Deployment:
        from tandem.cluster.runtime.deployment import Deployment

        deployment = Deployment(self._settings.name)
        deployment.connect(self._private.address() if self._private else str(self._settings.address))
        if self._private:
            self._private.publish(self._settings.name, self._source.file)
        return deployment

    async def _report_ready(self, fleet: Fleet) -> None:
        await fleet.until_serving()
        sys.setswitchinterval(0.001)  # a busy loop must not keep the threads of gRPC, Ray and the preprocessor waiting
        gc.freeze()  # what was imported is never garbage, and walking it would stall every stream
        await fleet.until_ready()
        self._ready = True
        ports = f"gRPC {join_host(self._settings.host, self._grpc.port)}, HTTP {self._http_url}"
        names = list(self._gateway.models)
        print(f"Tandem is ready: {ports}, {'models' if names[1:] else 'model'} {', '.join(names)}", flush=True)
        await asyncio.Future()

    async def _reload(self, fleet: Fleet) -> None:
        """Apply the config file at each SIGHUP."""
        from tandem.cluster.fleet.apply import ChangeFailed

        while True:
            await self._hangup.wait()
            self._hangup.clear()
            log.info("SIGHUP: reading %s", self._source.file)
            try:
                settings = await in_thread(Settings.load, *self._source)
            except Exception as error:  # no file may end a server that is serving
                log.error("SIGHUP: nothing was changed: %s", error, exc_info=not isinstance(error, StartupError))
                continue
            before, now = dict(self._settings), dict(settings)
            if own := [key for key in GatewaySettings.model_fields if now[key] != before[key]]:
                log.warning("SIGHUP: not applied, since a gateway reads them only when it starts: %s", ", ".join(own))
            try:
                await fleet.apply(settings)
                log.info("SIGHUP: %s is applied", self._source.file)
            except ChangeFailed as error:
                log.error("SIGHUP: %s", error)

    async def _watch_private_ray(self) -> None:
        if self._private:
            raise Unavailable(await in_thread(self._private.failure))
        await asyncio.Future()

    async def _drain_on_signal(self) -> None:
        number = await self._signals.get()
        log.info("%s: shutting down", number.name)
        has_traffic = self._ready or self._gateway.ready  # one model may serve while another has yet to start
        delay = self._settings.drain_delay if number == signal.SIGTERM and has_traffic else 0
        await race(self._gateway.drain(delay), asyncio.sleep(delay + self._settings.drain_timeout), self._signals.get())

    async def _remove_failed_deployment(self) -> None:
        """Remove a deployment that never worked, so that it does not block a restart with corrected settings."""
        if self._settings.address and self._deployment and self._fleet and self._fleet.never_worked:
            await asyncio.wait([in_thread(self._deployment.stop)], timeout=30)
