"""As much of Ray as Tandem uses: actors, calls that overtake each other, placement groups and the key-value store."""

import inspect
import math
import pickle
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

from ray.exceptions import ActorDiedError, ActorUnavailableError

from tests.simulation.processes import Process

LATENCY = 0.004  # the most seconds that an undisturbed message takes
SLOW_HEAD = 1.0  # and one to or from a head that is slow
START_SECONDS = (0.2, 1.5)


@dataclass(slots=True)
class Trouble:
    """What happens to one call."""

    call_delay: float = 0.0
    reply_delay: float = 0.0
    repeat_after: float | None = None  # it runs a second time, and that reply is dropped
    lost: bool = False
    breaks_connection: bool = False  # all its caller's calls to that actor fail, whether or not they run


NO_TROUBLE = Trouble()


class Actor(Process):
    def __init__(self, ray, kind, name, arguments, group=None, owner=None):
        super().__init__(ray.clock, name)
        self.kind, self.instance = kind, None
        self.group, self.owner = group, owner
        self.node_id = f"node-{self.pid}"
        self.has_raylet = True
        self.death_is_known = False
        self.calls = {}  # the futures of calls that it has not answered
        self.handle = Handle(ray, self)
        self.freeze()  # calls wait until it is constructed
        ray.head.call_later(ray.random.uniform(*START_SECONDS), self._construct, pickle.dumps(arguments))

    def _construct(self, arguments):
        def construct():
            self.instance = self.kind(*pickle.loads(arguments))

        self.call_soon(construct)
        self.thaw()


class Handle:
    def __init__(self, ray, actor):
        self._ray, self._actor = ray, actor

    def __getattr__(self, method):
        return SimpleNamespace(remote=partial(self._ray.call, self._actor, method))


def at_head(method):
    """The calling thread blocks while the head runs it. Once it is sent it takes effect, even if the caller dies."""

    def call(ray, *arguments, **options):
        caller, outcome, waiters = ray.clock.current, Future(), []

        def run():
            try:
                outcome.set_result(method(ray, *arguments, **options))
            except ValueError as error:
                outcome.set_exception(error)
            caller.call_later(ray.head_latency(), lambda: waiters.pop()())

        if caller.alive:
            ray.head.call_later(ray.head_latency(), run)
            caller.block(waiters)
        return outcome.result(0)

    return call


class FakeRay:
    INTERNALS = ("is_alive", "draining_nodes", "kv_get", "kv_put", "kv_delete", "kv_keys")

    def __init__(self, clock, random, trace):
        self.clock, self.random, self._trace = clock, random, trace
        self.head = Process(clock, "head")
        self.actors = {}  # by name, as long as the head lists them
        self.groups = {}  # by name: the actors in each placement group
        self.store = {}
        self.draining = {}
        self.head_is_slow = False
        self.tamper = lambda actor, method, arguments: NO_TROUBLE
        self.util = SimpleNamespace(
            list_named_actors=self._list_named_actors,
            get_node_ip_address=lambda: "127.0.0.1",
            placement_group=self._create_group,
            get_placement_group=self._get_group,
            get_current_placement_group=lambda: clock.current.group,
            remove_placement_group=self._remove_group,
            placement_group_table=self._list_groups,
        )

    def live(self, kind):
        """The actors of that class that have been constructed."""
        return [actor for actor in self.clock.processes if isinstance(getattr(actor, "instance", None), kind)]

    def remote(self, kind=None, **_):
        def options(name=None, get_if_exists=False, scheduling_strategy=None, **_):
            group = getattr(scheduling_strategy, "placement_group", None)
            create = partial(self._create_named, name, get_if_exists) if name else self._create_owned
            return SimpleNamespace(remote=partial(create, kind, group))

        return SimpleNamespace(options=options) if kind else self.remote

    def wait(self, futures, timeout=math.inf):
        """For one future, from a thread."""
        [future], waiters = futures, []
        if not future.done():
            future.add_done_callback(lambda _: waiters and waiters.pop()())
            self.clock.current.block(waiters, timeout)
        return (futures, []) if future.done() else ([], futures)

    def get(self, future):
        self.wait([future])
        return future.result()

    @at_head
    def get_actor(self, name):
        if name not in self.actors:
            raise ValueError(name)
        return self.actors[name].handle

    @at_head
    def kill(self, handle):
        self._end(handle._actor)

    @at_head
    def nodes(self):
        return [{"Alive": True, "NodeID": "head", "Resources": {"CPU": 64}}]

    def get_runtime_context(self):
        actor = self.clock.current
        return SimpleNamespace(namespace="tandem-default", get_node_id=lambda: actor.node_id)

    def is_alive(self, handle):
        return handle._actor.instance is not None and not handle._actor.death_is_known

    @at_head
    def draining_nodes(self):
        return dict(self.draining)

    @at_head
    def kv_get(self, key, namespace):
        return self.store.get(key)

    @at_head
    def kv_put(self, key, value, overwrite, namespace):
        if overwrite or key not in self.store:
            self.store[key] = value.encode()

    @at_head
    def kv_delete(self, key, namespace):
        self.store.pop(key, None)

    @at_head
    def kv_keys(self, prefix, namespace):
        return [name.encode() for name in self.store if name.startswith(prefix)]

    def call(self, actor, method, *arguments):
        caller = self.clock.current
        future = caller.create_future()
        if not caller.alive:
            return future
        self._trace(caller.name, actor.name, method)
        if not actor.alive:
            self._fail(future, actor)
            return future
        actor.calls[future] = None
        trouble = self.tamper(actor, method, arguments)
        run = partial(self._run, actor, method, pickle.dumps(arguments))
        delay = self._latency() + trouble.call_delay
        if not trouble.lost:
            actor.call_later(delay, run, future, trouble.reply_delay)
        if trouble.repeat_after is not None:
            actor.call_later(delay + trouble.repeat_after, run, None, 0)
        if trouble.breaks_connection:
            for broken in [call for call in actor.calls if call.get_loop() is caller]:
                self._fail(broken, actor)
        return future

    def _run(self, actor, method, arguments, future, reply_delay):
        call = partial(getattr(actor.instance, method), *pickle.loads(arguments))

        def reply(result):
            if actor.alive and future in actor.calls:
                del actor.calls[future]
                copy = pickle.loads(pickle.dumps(result))
                future.get_loop().call_later(self._latency() + reply_delay, _settle, future, future.set_result, copy)

        async def run_async():
            try:
                reply(await call())
            except Exception as error:
                self.clock.errors.append(error)

        if inspect.iscoroutinefunction(call.func):
            actor.create_task(run_async())
        else:
            actor.start_thread(lambda: reply(call()))

    def _fail(self, future, actor):
        actor.calls.pop(future, None)
        error = ActorDiedError() if actor.death_is_known else ActorUnavailableError("the connection broke", None)
        future.get_loop().call_later(self._latency(), _settle, future, future.set_exception, error)

    @at_head
    def _create_named(self, name, get_if_exists, kind, group, *arguments):
        if name not in self.actors:
            self.actors[name] = self._place(Actor(self, kind, name, arguments, group))
        elif not get_if_exists:
            raise ValueError(f"the name {name} is taken")
        return self.actors[name].handle

    def _create_owned(self, kind, group, *arguments):
        owner = self.clock.current
        actor = self._place(Actor(self, kind, f"{owner.name}/{kind.__name__}", arguments, group, owner))
        owner.on_death.append(partial(self._end, actor))
        return actor.handle

    def _place(self, actor):
        actor.on_death.append(partial(self._on_death, actor))
        if actor.group in self.groups:
            self.groups[actor.group].append(actor)
        elif actor.group:
            self._end(actor)
        return actor

    def _end(self, actor):
        self.head.call_later(self.head_latency(), actor.kill)

    @at_head
    def _create_group(self, bundles, strategy, name, lifetime):
        self.groups[name] = []
        return name

    @at_head
    def _get_group(self, name):
        if name not in self.groups:
            raise ValueError(name)
        return name

    @at_head
    def _remove_group(self, name):
        for actor in self.groups.pop(name, ()):
            self._end(actor)

    @at_head
    def _list_groups(self):
        return {name: {"name": name, "state": "CREATED"} for name in self.groups}

    def _on_death(self, actor):
        """Callers learn of it in a moment, and the head lists the actor for a moment longer."""
        for future in list(actor.calls):
            self._fail(future, actor)
        known = self.random.choice((0.01, 0.1, 1.0)) * self.random.random()
        self.head.call_later(known, setattr, actor, "death_is_known", True)
        self.head.call_later(known + 0.1 * self.random.random(), self.actors.pop, actor.name, None)
        self.draining.pop(actor.node_id, None)

    @at_head
    def _list_named_actors(self):
        return list(self.actors)

    def head_latency(self):
        return (SLOW_HEAD if self.head_is_slow else LATENCY) * self.random.random()

    def _latency(self):
        return LATENCY * self.random.random()


def _settle(future, settle, outcome):
    if not future.done():
        settle(outcome)
        future.exception()  # a call's result need not be awaited
