"""How a gateway creates its deployment, or joins it."""

import logging
from collections.abc import Mapping
from typing import Any

import ray

import tandem
from tandem.cluster.fleet.change_log import ChangeLog
from tandem.cluster.fleet.model_files import ModelFiles
from tandem.cluster.fleet.plan import Plan, Planner
from tandem.cluster.model_settings import Spec
from tandem.cluster.runtime.deployment import Deployment, differences
from tandem.cluster.settings import Settings
from tandem.cluster.tasks import in_thread
from tandem.workers.errors import StartupError, quote
from tandem.workers.models.machine import usable_cores

log = logging.getLogger(__name__)


async def join(settings: Settings, flags: Mapping[str, Any], deployment: Deployment, files: ModelFiles) -> bool:
    """Returns whether the deployment was created here.

    A gateway may restart with a file from before a change, or with one that failed. So it is let in if the deployment
    was ever given its models, and then serves the current ones like the others.
    """
    changes, specs = ChangeLog(deployment), settings.specs()
    await in_thread(deployment.join, tandem.__version__)
    if await changes.plan(0) and not await changes.has_been_given(specs) and not await in_thread(deployment.has_actors):
        await in_thread(deployment.stop)  # with no actors left, the records are stale
        await in_thread(deployment.join, tandem.__version__)
    created = False
    if await changes.plan(0) is None:
        plan = await make_plan(settings, deployment, files, 0, specs, None, {})
        if created := (await changes.agree(plan)).specs == specs:
            await in_thread(deployment.write, "flags", dict(flags))
    _, current = await changes.catch_up()
    if current is None:
        raise StartupError(f"deployment {deployment.name!r} was stopped while this gateway joined it: start it again")
    if current.specs != specs:
        found = _differences(specs, current.specs)
        if not await changes.has_been_given(specs):
            raise StartupError(
                f"deployment {deployment.name!r} is running with other settings ({found}): "
                "match them, change it with `tandem apply`, take it down with `tandem stop`, or choose another --name"
            )
        log.warning("serving the deployment's models, which differ: %s", found)
    return created


async def make_plan(
    settings: Settings,
    deployment: Deployment,
    files: ModelFiles,
    number: int,
    specs: Mapping[str, Spec],
    current: Plan | None,
    sizes: Mapping[str, int],
) -> Plan:
    nodes = [node["Resources"] for node in await in_thread(ray.nodes) if node["Alive"]]
    if not settings.address:
        nodes = [nodes[0] | {"CPU": usable_cores()}]
    return await in_thread(Planner(settings, deployment.id, nodes, files).plan, number, specs, current, sizes)


def warn_of_shared_cores(plan: Plan) -> None:
    placements = [generation.config.placement for generation in plan.generations]
    threads = sum(placement.threads * placement.stages * placement.max_workers for placement in placements)
    if placements[0].is_private and threads > usable_cores():
        workers = sum(placement.max_workers for placement in placements)
        log.warning(
            "%d worker(s) with %d thread(s) in all share %d core(s), which slows each of them",
            *(workers, threads, usable_cores()),
        )


def _differences(here: Mapping[str, Spec], there: Mapping[str, Spec]) -> str:
    if len(here) == len(there) == 1 and (found := differences(*here.values(), *there.values())):
        return found
    if here.keys() != there.keys():
        return f"the models are {quote(list(here))} here and {quote(list(there))} in the deployment"
    return "; ".join(f"{name}: {differences(here[name], there[name])}" for name in here if here[name] != there[name])
