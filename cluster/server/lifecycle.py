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
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from tandem.cluster.api.ports import Tls, join_host, listen
from tandem.cluster.engine_class import EngineCapabilities
from tandem.cluster.runtime.private_ray import PrivateRay
from tandem.cluster.server import startup
from tandem.cluster.settings import Settings
from tandem.cluster.tasks import in_thread, race
from tandem.workers.errors import StartupError, TandemError, Unavailable
from tandem.workers.processors.grammar import guard

if TYPE_CHECKING:
    from tandem.cluster.gateway.router_link import RouterLink
    from tandem.cluster.runtime.deployment import Deployment
    from tandem.workers.frontend.preprocessor import Preprocessor

log = logging.getLogger(__name__)

LAST_WRITES_SECONDS = 3.0


def serve(settings: Settings) -> None:
    """Return after a signal or a `tandem stop`. Anything else that ends the server is a `TandemError`."""
    try:
        asyncio.run(_serve(settings))
    finally:
        guard.stop_all()


async def _serve(settings: Settings) -> None:
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    settings.read_api_key()
    tls = Tls.load(settings)
    listen(settings.host, settings.port, "--port").close()  # unlike gRPC, this says why not
    with listen(settings.host, settings.http_port, "--http-port") as listener, contextlib.ExitStack() as stack:
        private = None
        if not settings.address:
            # Ray starts one process per CPU ahead of need: here one for the router, and one for each worker.
            private = PrivateRay(num_cpus=(settings.workers or 1) + 1)
            stack.callback(private.stop)
            os.environ.update(private.environment)
        await _Server(settings, private, signals, tls, listener).run()


class _Server:
    def __init__(
        self,
        settings: Settings,
        private: PrivateRay | None,
        signals: asyncio.Queue[signal.Signals],
        tls: Tls | None,
        listener: socket.socket,
    ) -> None:
        # Imported only now, while Ray starts.
        from tandem.cluster.api.grpc_server import GrpcServer
        from tandem.cluster.api.http_server import HttpServer
        from tandem.cluster.gateway.gateway import Gateway

        self._settings, self._private, self._signals = settings, private, signals
        self._gateway = Gateway(settings)
        self._grpc = GrpcServer(self._gateway, tls)
        self._http = HttpServer(self._gateway, listener)
        self._http_url = f"{'https' if tls else 'http'}://{join_host(settings.host, listener.getsockname()[1])}"
        self._deployment: Deployment | None = None
        self._link: RouterLink | None = None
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
            if self._link:
                await self._link.detach()
            if self._deployment:
                await asyncio.wait([in_thread(self._deployment.disconnect)], timeout=5)

    async def _work(self) -> None:
        settings = self._settings
        capabilities = await in_thread(EngineCapabilities.of, settings.engine)
        where = f"Ray at {settings.address}" if settings.address else "a private Ray"
        log.info("loading %s, on %s", settings.model, where)
        from tandem.cluster.gateway.router_link import RouterLink, Stopped

        own = await in_thread(startup.pin_revision, settings)
        downloaded = await in_thread(startup.download, settings, own)
        preprocessor = in_thread(lambda: downloaded or startup.load_preprocessor(own))
        self._deployment = await in_thread(startup.connect, settings, self._private)
        config = await in_thread(
            startup.agree_on_config, settings, self._deployment, capabilities.can_resume, own.revision
        )
        if (commit := config.engine_config["revision"]) != own.revision:
            log.info("the deployment serves commit %s of the model, so this gateway does too", commit)
            preprocessor.cancel()
            preprocessor = in_thread(startup.load_preprocessor, own.model_copy(update={"revision": commit}))
        self._link = RouterLink(self._deployment, config)
        try:
            await race(self._link.run(), self._start_serving(self._deployment, self._link, capabilities, preprocessor))
        except Stopped as stopped:
            log.info("%s", stopped)

    async def _start_serving(
        self,
        deployment: Deployment,
        link: RouterLink,
        capabilities: EngineCapabilities,
        loading: Awaitable[Preprocessor],
    ) -> None:
        from tandem.cluster.gateway.served_model import ServedModel

        settings = self._settings
        preprocessor = await loading
        await in_thread(deployment.require_same, "processors", preprocessor.registry.fingerprints())
        weights = await in_thread(startup.agree_on_weights, settings.model, deployment)
        link.expect(preprocessor.registry.fingerprints(), weights)
        [name] = settings.served()
        self._gateway.serve([ServedModel(name, settings, preprocessor, capabilities, link, self._gateway.shared)])
        sys.setswitchinterval(0.001)  # a busy loop must not keep the threads of gRPC, Ray and the preprocessor waiting
        gc.freeze()  # what was imported is never garbage, and walking it would stall every stream
        await startup.await_workers(settings, link, deployment.created_here)
        agreed = await in_thread(deployment.context)
        preprocessor.max_context = agreed or preprocessor.max_context
        self._ready = True
        grpc_address = join_host(settings.host, self._grpc.port)
        print(f"Tandem is ready: gRPC {grpc_address}, HTTP {self._http_url}, model {settings.model}", flush=True)
        await asyncio.Future()

    async def _watch_private_ray(self) -> None:
        if self._private:
            raise Unavailable(await in_thread(self._private.failure))
        await asyncio.Future()

    async def _drain_on_signal(self) -> None:
        number = await self._signals.get()
        log.info("%s: shutting down", number.name)
        delay = self._settings.drain_delay if number == signal.SIGTERM and self._ready else 0
        await race(self._gateway.drain(delay), asyncio.sleep(delay + self._settings.drain_timeout), self._signals.get())

    async def _remove_failed_deployment(self) -> None:
        """Remove a deployment that never worked, so that it does not block a restart with corrected settings."""
        works = self._ready or (self._link and self._link.serving)
        if self._settings.address and self._deployment and self._deployment.created_here and not works:
            await asyncio.wait([in_thread(self._deployment.stop)], timeout=30)
