"""From settings to a gateway that can answer. Ray, the tokenizer and the workers' models all load concurrently."""

from __future__ import annotations

import asyncio
import logging
import time
from dataclasses import asdict
from typing import TYPE_CHECKING

import tandem
from tandem.cluster.deployment_config import DeploymentConfig, Placement
from tandem.cluster.engine_class import DEFAULT_ENGINE
from tandem.cluster.messages import Overview, State
from tandem.cluster.router.placement import make_config, place
from tandem.cluster.settings import Settings
from tandem.workers.checkpoint.fingerprint import fingerprint
from tandem.workers.checkpoint.hub import locate
from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError, Unavailable
from tandem.workers.models.machine import usable_cores

if TYPE_CHECKING:
    from tandem.cluster.gateway.router_link import RouterLink
    from tandem.cluster.runtime.deployment import Deployment
    from tandem.cluster.runtime.private_ray import PrivateRay
    from tandem.workers.frontend.preprocessor import Preprocessor

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 10.0


def pin_revision(settings: Settings) -> EngineConfig:
    """The engine's config, with the commit that its revision stands for on this machine."""
    config = settings.engine_config()
    return config.model_copy(update={"revision": locate(config.model, config.revision, weights=False).commit})


def load_preprocessor(config: EngineConfig) -> Preprocessor:
    from tandem.workers.frontend.preprocessor import Preprocessor

    preprocessor = Preprocessor.load(config)
    log.info("chat format: %s", preprocessor.chat.describe())
    return preprocessor


def download(settings: Settings, config: EngineConfig) -> Preprocessor | None:
    """Download the weights here, where progress shows, not in a worker. Returns the preprocessor, if it was loaded."""
    if settings.address or settings.engine != DEFAULT_ENGINE:
        return None
    models = [(config.model, config.revision), *([(config.draft_model, None)] if config.draft_model else [])]
    missing = [model for model in models if not locate(*model, weights=False).has_weights]
    if not missing:
        return None
    from tandem.workers.models.load import check_model

    for model in missing:
        check_model(*model)
    preprocessor = load_preprocessor(config)  # a draft that does not fit is refused before gigabytes arrive, too
    for name, revision in missing:
        log.info("downloading %s", name)
        locate(name, revision)
    return preprocessor


def connect(settings: Settings, private: PrivateRay | None) -> Deployment:
    from tandem.cluster.runtime.deployment import Deployment

    deployment = Deployment(settings.name)
    deployment.connect(private.address() if private else str(settings.address))
    return deployment


def agree_on_config(
    settings: Settings, deployment: Deployment, can_resume: bool, commit: str | None
) -> DeploymentConfig:
    """Placement and the model's commit depend on the moment at which the deployment is created, so it keeps them."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if not settings.address:
        nodes = [nodes[0] | {"CPU": usable_cores()}]
    placement = place(settings, nodes)
    deployment.join({"version": tandem.__version__} | settings.shared())
    placement = Placement(**deployment.setdefault("placement", asdict(placement)))
    if not settings.address and placement.threads * placement.max_workers > usable_cores():
        log.warning(
            "%d worker(s) of %d thread(s) share %d core(s), which slows each of them",
            *(placement.max_workers, placement.threads, usable_cores()),
        )
    pinned = settings.model_copy(update=deployment.setdefault("revision", {"revision": commit}))
    return make_config(pinned, placement, can_resume)


def agree_on_weights(model: str, deployment: Deployment) -> str:
    """The fingerprint that workers must have, if this gateway has the model's weights at its path."""
    if weights := fingerprint(model):
        deployment.require_same("weights", {"fingerprint": weights})
    return weights


async def await_workers(settings: Settings, link: RouterLink, created_here: bool) -> None:
    """On a private Ray, wait for all the workers. A cluster may be slow to give them all, so one is enough."""
    wanted = 1 if settings.address else link.config.placement.min_workers
    began = last_shown = time.monotonic()
    while True:
        try:
            overview = await link.overview(PROGRESS_SECONDS)
        except Unavailable:
            overview = Overview()
        if link.serving and sum(worker.state in (State.READY, State.DRAINING) for worker in overview.workers) >= wanted:
            return
        # One bad node is no reason to exit while a worker on another is loading or has loaded.
        loading = any(worker.identity.pid and worker.state != State.REFUSED for worker in overview.workers)
        if overview.start_failure and (not settings.address or (created_here and not loading)):
            raise StartupError(overview.start_failure)
        refused = [worker for worker in overview.workers if worker.state == State.REFUSED]
        if refused and not settings.address:
            raise StartupError(f"a worker cannot be used: {refused[0].detail}")
        if time.monotonic() - last_shown >= PROGRESS_SECONDS:
            last_shown = time.monotonic()
            details = "; ".join(sorted({worker.detail for worker in overview.workers if worker.detail}))
            log.info("starting, %.0f s so far: %s", last_shown - began, details or "waiting for the router")
        await asyncio.sleep(0.2)
