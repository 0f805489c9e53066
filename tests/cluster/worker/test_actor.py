import itertools
from types import SimpleNamespace

import ray

from benchmarks.support import free_engine
from benchmarks.support.server import until
from tandem.cluster.router.placement import make_config, place
from tandem.cluster.settings import Settings
from tandem.cluster.worker.actor import Worker


def test_a_new_router_learns_the_registry_even_if_the_last_ones_poll_is_still_under_way(monkeypatch):
    context = SimpleNamespace(get_node_id=lambda: "node", namespace="tandem")
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    # What a worker sets for its own process must not stay set in this one.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("sys.setswitchinterval", lambda _: None)
    settings = Settings(engine=free_engine.NAME, heartbeat_timeout=1)
    worker = Worker("w", make_config(settings, place(settings, [{"CPU": 1}]), can_resume=True))
    (old, _), (new, _), numbers = worker.attach(), worker.attach(), itertools.count(1)
    until(lambda: worker._loop.ready and worker.poll(old, next(numbers)))
    collect = worker._loop.collect

    def collect_and_be_adopted(session, seconds):
        collected = collect(session, seconds)
        if session == str(old):
            worker.send(new, 1, {})
        return collected

    monkeypatch.setattr(worker._loop, "collect", collect_and_be_adopted)
    assert worker.poll(old, next(numbers))
    assert worker.poll(new, 1).registry is not None
