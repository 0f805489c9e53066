"""How many workers there are, and what each one, or each of its stages, gets of a machine."""

from collections.abc import Mapping, Sequence
from dataclasses import fields

import tandem
from tandem.cluster.deployment_config import DeploymentConfig, Placement
from tandem.cluster.settings import Settings
from tandem.workers.errors import StartupError


def place(settings: Settings, nodes: list[Mapping[str, float]], others: Sequence[Settings] = ()) -> Placement:
    """`nodes` holds the resources of each machine. A private Ray has one, and it will never grow.

    `others` are the deployment's other models, whose workers get their `threads`, or the same share of the cores.
    """
    private = settings.address is None
    gpus = [int(node.get("GPU", 0)) for node in nodes]
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and any(gpus))
    stages = settings.pipeline_parallel_size
    gpu_slots = sum(gpus) * int(1 / settings.worker_gpus + 1e-9) // stages
    fills_gpus = private and on_gpu and not (settings.max_workers or others)
    minimum = settings.workers or (gpu_slots if fills_gpus else 1) or 1
    maximum = settings.max_workers or minimum
    if private and on_gpu and maximum > gpu_slots:
        raise StartupError(
            f"{maximum} worker(s) {f'of {stages} stages ' if stages > 1 else ''}with {settings.worker_gpus:g} GPU each "
            f"do not fit this machine's {sum(gpus)} GPU(s): use fewer workers, a smaller worker_gpus, or device 'cpu'"
        )
    theirs = [o.threads for o in others for _ in range((o.max_workers or o.workers or 1) * o.pipeline_parallel_size)]
    sharing = maximum * stages + len(theirs)
    threads = settings.threads or (1 if on_gpu and not private else _cores_per_worker(nodes, maximum * stages, theirs))
    share: float | None = settings.memory_share
    if "memory_share" not in settings.model_fields_set:
        share = settings.worker_gpus if on_gpu else 1 / sharing if private else None
    return Placement(
        min_workers=minimum,
        max_workers=maximum,
        cpus=0 if private else threads,  # nothing else runs on a private Ray, so there is nothing to reserve against
        gpus=settings.worker_gpus if on_gpu else 0,
        threads=threads,
        device="cuda" if on_gpu else "cpu",  # "auto" could take a GPU that is not reserved, or leave one that is
        memory_share=share,
        stages=stages,
    )


def _cores_per_worker(nodes: list[Mapping[str, float]], workers: int, others: Sequence[int | None]) -> int:
    """The most cores that each of that many workers can have, with none of them split over two machines.

    `others` has the threads of each other worker, or None for one that gets the same share.
    """
    cores = [int(node.get("CPU", 0)) for node in nodes] or [0]
    for threads in sorted(filter(None, others), reverse=True):
        cores[cores.index(max(cores))] = max(0, max(cores) - threads)
    workers += others.count(None)
    sizes = range(max(cores), 0, -1)
    return next((size for size in sizes if sum(count // size for count in cores) >= workers), 1)


def make_config(settings: Settings, placement: Placement, can_resume: bool) -> DeploymentConfig:
    copied = settings.model_dump(include={field.name for field in fields(DeploymentConfig)})
    return DeploymentConfig(tandem.__version__, settings.engine_config().model_dump(), can_resume, placement, **copied)
