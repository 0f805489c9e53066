"""The faults. Each is a method, which returns something false if there is nothing for it to hit just now."""

import asyncio
import pickle
from collections import Counter

from tandem.cluster.router.actor import Router
from tandem.cluster.worker.actor import Worker
from tandem.cluster.worker.stages import StageActor
from tests.simulation.changes import HEARTBEAT_TIMEOUT, OPTIONAL
from tests.simulation.fake_ray import NO_TROUBLE, Trouble
from tests.simulation.model import POISON

MEAN_GAPS = (0.2, 0.5, 1, 3)  # seconds between faults: they come in storms, and with time to recover
SHARES = {
    "kill_worker": 8,
    "kill_all_workers": 1,
    "lose_raylet": 1,
    "freeze_worker": 4,
    "kill_stage": 2,
    "freeze_stage": 2,
    "hang_step": 1,
    "send_poison": 1,
    "run_out_of_memory": 1,
    "drain_node": 3,
    "kill_router": 5,
    "kill_standby": 1,
    "kill_all_routers": 2,
    "freeze_router": 3,
    "kill_gateway": 3,
    "freeze_gateway": 3,
    "drain_gateway": 2,
    "send_burst": 1,
    "slow_head": 3,
    "delay_call": 5,
    "delay_reply": 5,
    "repeat_call": 8,
    "break_connection": 6,
    "replace_model": 2,
    "add_or_remove_model": 1,
    "resize_model": 1,
    "apply_broken_model": 1,
    "kill_apply": 1,
}


class Faults:
    def __init__(self, simulation):
        self.counts = Counter()  # of those that took effect
        self.isolated = {}  # by a request's seed: the workers that it was sent to in isolation
        self._simulation, self._random, self._ray = simulation, simulation.random, simulation.ray
        self._changes = simulation.changes
        self._hit = set()
        self._methods = {}  # every (class, method) that has been called
        self._armed = {}  # by those: the fault that waits for the next such call, and what it does
        self._ray.tamper = self._tamper

    async def inject(self, total):
        """Return when that many have taken effect since the simulation began.

        Each call draws only some of the kinds, so that combinations which need the same few again and again occur.
        """
        kinds = self._random.choices(list(SHARES), list(SHARES.values()), k=self._random.choice((3, 6, 40)))
        gap = self._random.choice(MEAN_GAPS)
        while self.counts.total() < total:
            rarest = sorted(SHARES, key=self.counts.__getitem__)[:4]
            kind = self._random.choice(kinds if self._random.random() < 0.9 else rarest)
            if getattr(self, kind)():
                self._count(kind)
            await asyncio.sleep(self._random.expovariate(1 / gap))
        self._armed.clear()

    def has_hit(self, process):
        return process.pid in self._hit

    def kill_worker(self):
        return self._kill(self._some(self._workers()))

    def kill_all_workers(self):
        return self._kill(self._workers())

    def lose_raylet(self):
        for worker in (hit := self._some(self._workers())):
            worker.has_raylet = False
            self._later(1, worker.kill)
        return self._mark(hit)

    def freeze_worker(self):
        return self._freeze(self._some(self._workers()))

    def kill_stage(self):
        return self._kill(self._some(self._ray.live(StageActor)))

    def freeze_stage(self):
        return self._freeze(self._some(self._ray.live(StageActor)))

    def hang_step(self):
        for worker in (hit := self._some([worker for worker in self._workers() if worker.engine.jobs])):
            worker.engine.hangs = True
            self._later(2 * HEARTBEAT_TIMEOUT, setattr, worker.engine, "hangs", False)
        return self._mark(hit)

    def send_poison(self):
        return self._simulation.clients.ask(top_k=POISON)

    def run_out_of_memory(self):
        for worker in (hit := self._some(self._workers())):
            worker.engine.max_sequences = 1
            self._later(self._seconds(), setattr, worker.engine, "max_sequences", 0)
        return hit

    def drain_node(self):
        for worker in (hit := self._some(self._workers())):
            self._ray.draining[worker.node_id] = 0
            self._later(3 * self._seconds(), self._kill, [worker])
        return hit

    def kill_router(self):
        return self._kill(self._some(self._active_routers()))

    def kill_standby(self):
        return self._kill(self._some([router for router in self._ray.live(Router) if not router.calls]))

    def kill_all_routers(self):
        return self._kill(self._ray.live(Router))

    def freeze_router(self):
        return self._freeze(self._some(self._active_routers()))

    def kill_gateway(self):
        return self._kill(self._some(self._gateways()))

    def freeze_gateway(self):
        return self._freeze(self._some(self._gateways()))

    def drain_gateway(self):
        for gateway in (hit := self._some(self._gateways())):
            gateway.terminated.set_result(None)
        return hit

    def send_burst(self):
        return [self._simulation.clients.ask() for _ in range(30)]

    def slow_head(self):
        self._ray.head_is_slow = True
        self._later(2 * self._seconds(), setattr, self._ray, "head_is_slow", False)
        return self._mark(self._gateways())

    def delay_call(self):
        self._arm("delay_call", Trouble(call_delay=self._seconds()))

    def delay_reply(self):
        self._arm("delay_reply", Trouble(reply_delay=self._seconds()))

    def repeat_call(self):
        self._arm("repeat_call", Trouble(repeat_after=self._random.choice((0, 0.1, 1)) * self._seconds()))

    def break_connection(self):
        delay = self._random.choice((0, self._seconds()))
        self._arm("break_connection", Trouble(delay, lost=self._random.random() < 0.3, breaks_connection=True))

    def replace_model(self):
        return self._apply(self._changes.with_weights(self._random.choice(list(self._changes.models))))

    def add_or_remove_model(self):
        others = {name: own for name, own in self._changes.models.items() if name != OPTIONAL}
        return self._apply(others if OPTIONAL in self._changes.models else self._changes.with_weights(OPTIONAL))

    def resize_model(self):
        models, workers = self._changes.models, self._random.randint(1, 3)
        name = self._random.choice(list(models))
        return self._apply(models | {name: models[name] | {"workers": workers, "max_workers": workers}})

    def apply_broken_model(self):
        return self._apply(self._changes.with_weights("chat", broken=True))

    def kill_apply(self):
        return self._kill(self._some(self._changes.running))

    def _apply(self, models):
        return len(self._changes.running) < 2 and self._changes.start(models)

    def _arm(self, kind, trouble):
        """Each method is as likely as any other, however seldom it is called."""
        for method in self._some([method for method in self._methods if method not in self._armed]):
            self._armed[method] = kind, trouble

    def _tamper(self, actor, method, arguments):
        self._methods[actor.kind, method] = None
        if (actor.kind, method) == (Worker, "send"):
            for attempt in arguments[-1].values():
                if attempt and attempt.isolated:
                    self.isolated.setdefault(pickle.loads(attempt.job).request.seed, []).append(actor)
        kind, trouble = self._armed.pop((actor.kind, method), ("", NO_TROUBLE))
        if kind:
            self._count(kind, actor.name, method, trouble)
            self._mark([actor])
        return trouble

    def _count(self, kind, *details):
        self.counts[kind] += 1
        self._simulation.note("FAULT", kind, *details)

    def _workers(self):
        return [worker for worker in self._ray.live(Worker) if hasattr(worker, "engine")]

    def _active_routers(self):
        return [router for router in self._ray.live(Router) if router.calls]

    def _gateways(self):
        return [gateway for gateway in self._simulation.gateways if gateway.alive and not gateway.terminated.done()]

    def _kill(self, processes):
        for process in processes:
            process.kill()
        return self._mark(processes)

    def _freeze(self, processes):
        for process in processes:
            process.freeze()
            self._later(self._seconds(), process.thaw)
        return self._mark(processes)

    def _mark(self, processes):
        for process in processes:
            self._hit.add((getattr(process, "owner", None) or process).pid)
            self._simulation.note("hit", process.name)
        return processes

    def _some(self, candidates):
        """One of them, if there is any."""
        return self._random.sample(candidates, min(1, len(candidates)))

    def _seconds(self):
        """As often shorter than the heartbeat's timeout as longer."""
        return self._random.uniform(0, 2 * HEARTBEAT_TIMEOUT)

    def _later(self, seconds, function, *arguments):
        asyncio.get_running_loop().call_later(seconds, function, *arguments)
