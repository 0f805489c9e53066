"""The answer to `GetStatus`."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import tandem
from tandem.cluster.gateway.served_model import ServedModel
from tandem.cluster.messages import Overview, StageView, State, WorkerView
from tandem.protos import inference_pb2 as pb
from tandem.workers.config import SELF
from tandem.workers.errors import Unavailable

RETIRING = "its model was replaced or removed, and has requests to finish"


async def status_of(
    serving: Sequence[ServedModel], incoming: Sequence[ServedModel], retiring: Sequence[ServedModel]
) -> pb.GetStatusResponse:
    """The fields that describe one model are those of the first. Raises `Unavailable` if no router answers."""
    models = [*serving, *incoming, *retiring]
    overviews = await asyncio.gather(*(overview_of(model, model.settings.heartbeat_timeout) for model in models))
    if not any(overviews):
        raise Unavailable("the router is being replaced: try again")
    reply = pb.GetStatusResponse(version=tandem.__version__, router_pid=(overviews[0] or Overview()).router_pid)
    for model, overview in zip(models, overviews, strict=True):
        about = _model_status(model, overview)
        workers = overview.workers if overview else []
        if model in incoming:
            about.state, about.detail = State.STARTING, about.detail or "waiting for the rest of its change"
        elif model in retiring:
            about.state, about.detail = State.DRAINING, "finishing its requests"
            workers = [replace(worker, state=State.DRAINING, detail=RETIRING) for worker in workers]
        reply.models.append(about)
        reply.workers.extend(_worker_status(worker, model.name) for worker in workers)
        reply.queued_requests += about.queued_requests
    first = reply.models[0]
    reply.model, reply.draft, reply.max_context, reply.engine = first.name, first.draft, first.max_context, first.engine
    return reply


async def overview_of(model: ServedModel, seconds: float) -> Overview | None:
    """None while its router is being replaced."""
    try:
        return await model.link.overview(seconds)
    except Unavailable:
        return None


def _model_status(model: ServedModel, overview: Overview | None) -> pb.ModelStatus:
    settings, workers = model.settings, overview.workers if overview else []
    has_copy = not settings.draft_model and any(worker.stats.self_draft for worker in workers)
    draft = SELF if has_copy else settings.draft_source
    answers = any(worker.state in (State.READY, State.DRAINING) for worker in workers)
    return pb.ModelStatus(
        name=model.name,
        source=settings.model,
        revision=model.link.config.engine_config["revision"],
        draft=draft if "draft_tokens" in model.capabilities.honours else "none",
        max_context=model.preprocessor.max_context,
        engine=model.capabilities.name,
        queued_requests=overview.queued if overview else 0,
        ready_workers=sum(worker.state == State.READY for worker in workers),
        state=State.READY if answers else State.STARTING,
        detail="" if answers else waiting_for(workers),
    )


def waiting_for(workers: Sequence[WorkerView]) -> str:
    return "; ".join(sorted({worker.detail for worker in workers if worker.detail})) or "waiting for the router"


def _worker_status(worker: WorkerView, model: str) -> pb.WorkerStatus:
    stages = [*worker.stages, StageView(worker.identity, worker.stats.device)] if worker.stages else []
    return pb.WorkerStatus(
        model=model,
        worker_id=worker.id,
        host=worker.identity.host,
        node_ip=worker.identity.node_ip,
        pid=worker.identity.pid,
        ready=worker.state == State.READY,
        state=worker.state.value,
        detail=worker.detail,
        running_requests=worker.requests,
        stages=[pb.StageStatus(host=who.host, pid=who.pid, device=device) for who, device in stages],
        **worker.stats._asdict(),
    )
