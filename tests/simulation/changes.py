"""Live changes, each from a `tandem apply` process of its own, and which weights a client may get because of them."""

import asyncio
import itertools
from collections import Counter

import tandem
from tandem.cluster.fleet.apply import Applier, ChangeFailed
from tandem.cluster.fleet.change_log import ChangeLog
from tandem.cluster.model_settings import FleetSettings
from tandem.cluster.runtime.deployment import Deployment
from tandem.cluster.tasks import in_thread
from tests.simulation.model import BROKEN, ENGINE
from tests.simulation.processes import Process

HEARTBEAT_TIMEOUT = 4
TIMEOUT = 40  # seconds for a change's workers to be ready
DEFAULTS = {
    "engine": ENGINE,
    "threads": 1,
    "memory_share": 0.1,
    "max_sequences": 6,
    "max_queue": 12,
    "heartbeat_timeout": HEARTBEAT_TIMEOUT,
    "step_timeout": 1.5 * HEARTBEAT_TIMEOUT,
    "scale_up_after": 2,
    "scale_down_after": 10,
}
SIZES = {"chat": {"workers": 2, "max_workers": 3}, "small": {"workers": 1, "pipeline_parallel_size": 2}}
FIRST_MODELS = {name: {"model": f"{name}-0", **size} for name, size in SIZES.items()}
OPTIONAL = "third"  # a model that comes and goes


class Changes:
    def __init__(self, simulation):
        self.counts = Counter()
        self.models = FIRST_MODELS  # as last applied
        self.possible = {name: [own["model"]] for name, own in FIRST_MODELS.items()}  # weights for a new request
        self.asked = [_weights(FIRST_MODELS)]  # those of every change so far that could succeed
        self.running = []  # processes
        self._simulation = simulation
        self._versions = itertools.count(1)
        self._is_first = True  # nothing has been applied since the last `restore`

    def with_weights(self, name, broken=False):
        weights = f"{name}-{next(self._versions)}{BROKEN * broken}"
        return self.models | {name: self.models.get(name, {}) | {"model": weights}}

    def start(self, models):
        """The process that applies them."""
        self._is_first = False
        self.running.append(process := Process(self._simulation.clock, "apply"))
        process.on_death.append(lambda: self.running.remove(process))
        process.create_task(self._apply(models)).add_done_callback(lambda task: (task.result(), process.kill()))
        return process

    async def restore(self):
        """Go back to the first models and sizes, with whichever weights they have now."""
        while self.running or not self._is_first:
            if not self.running:
                wanted = {name: {"model": self.models[name]["model"], **size} for name, size in SIZES.items()}
                self.start(wanted).on_death.append(lambda wanted=wanted: self._set_restored(wanted))
            await asyncio.sleep(1)

    def _set_restored(self, wanted):
        self._is_first = self.models is wanted

    async def _apply(self, models):
        alone, asked_before = len(self.running) == 1, len(self.asked)
        loads = not any(BROKEN in own["model"] for own in models.values())
        if loads:
            self.asked.append(_weights(models))
            for name, weights in self.asked[-1].items():
                self.possible[name] = [*self.possible.get(name, ()), weights]
        deployment = Deployment("default")
        await in_thread(deployment.find, tandem.__version__)
        try:
            lines = await Applier(ChangeLog(deployment), self._simulation.note).apply(
                FleetSettings(**DEFAULTS, models=models), TIMEOUT
            )
        except ChangeFailed as failure:
            self._simulation.note(failure)
            self.counts["changes that failed on a fault" if loads else "changes that failed to load"] += 1
            return
        assert loads, "a change was applied whose model does not load"
        self._simulation.note("applied", lines)
        self.counts["changes applied"] += 1
        self.models = models
        if alone and len(self.asked) == asked_before + 1:
            self.possible |= {name: [own["model"]] for name, own in models.items()}


def _weights(models):
    return {name: own["model"] for name, own in models.items()}
