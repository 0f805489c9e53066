"""What `/metrics` shows. No label ever holds a client's text.

A series named `tandem_model_*` has the label `model`. The others cover all models together.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import INF, floatToGoString

from tandem.cluster.answer import Usage
from tandem.cluster.messages import Cause, Overview, State, WorkerView
from tandem.workers.errors import RequestError
from tandem.workers.limits import MAX_DRAFT_TOKENS
from tandem.workers.protocol import Origin, Piece

# Every series exists from the start: Prometheus sees no increase in a counter that first appears at 1.
CODES = ("OK", "CANCELLED", RequestError.code, *(kind.code for kind in RequestError.__subclasses__()))
_FIRST_TOKEN = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
_PER_TOKEN = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5)
_TOKEN_SERIES = {  # by field of `Usage`
    "prompt_tokens": "Prompt tokens of the requests that got an answer.",
    "cached_tokens": "Prompt tokens that came from the prefix cache.",
    "completion_tokens": "Tokens generated.",
    "drafted_tokens": "Tokens proposed.",
}
_WORKER_SERIES = (
    (GaugeMetricFamily, "kv_blocks_used", "used_blocks", "KV blocks that live requests hold."),
    (GaugeMetricFamily, "kv_blocks", "total_blocks", "KV blocks in the pool."),
    (GaugeMetricFamily, "device_memory_bytes", "device_memory_bytes", "Memory of the worker's device."),
    (CounterMetricFamily, "fork_failures", "fork_failures", "Times that the draft went on without a processor."),
    (CounterMetricFamily, "preemptions", "preemptions", "Times that a choice gave up its KV blocks."),
)
_BY_MODEL = {
    "queue_time": ("From a request's submission to the router until a worker has room.", (0.001, *_FIRST_TOKEN)),
    "time_to_first_token": ("From a request's arrival to its first piece.", _FIRST_TOKEN),
    "inter_token_latency": ("From each piece of a stream to its next.", (*_PER_TOKEN, 10, 20, 40)),
    "time_per_output_token": ("Per finished request: the time after its first piece, per token.", _PER_TOKEN),
}
_ACCEPTED, _BONUS = Origin.ACCEPTED, Origin.BONUS


class Generation(NamedTuple):
    """One generation of a model, at a scrape. A model has two while it is being replaced."""

    key: Hashable
    name: str
    ready: bool
    streams: int
    routers_lost: int
    overview: Overview | None  # None while its router is being replaced


class Latencies:
    """A histogram for one thread. The library's takes two locks for each value: 4% of a busy gateway's time."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts = (*bounds, INF), [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self.total += seconds

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True))


class ModelMetrics:
    """Those of one name, whichever generation serves it. Counts are plain integers: some change with every token."""

    def __init__(self) -> None:
        self.requests = Counter(dict.fromkeys(CODES, 0))
        self.usage = Usage()
        self.verified: Counter[int] = Counter()  # by position
        self.accepted: Counter[int] = Counter()
        self.latencies = {name: Latencies(bounds) for name, (_, bounds) in _BY_MODEL.items()}
        self.queue_time = self.latencies["queue_time"]
        self.time_to_first_token = self.latencies["time_to_first_token"]
        self.inter_token_latency = self.latencies["inter_token_latency"]
        self.time_per_token = self.latencies["time_per_output_token"]

    def count_pieces(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self.usage.completion_tokens += len(piece.token_ids)
            self.usage.drafted_tokens += piece.drafted_tokens
            position = 0
            for origin in piece.origins:
                if origin != _BONUS:
                    self.verified[position] += 1
                    self.accepted[position] += origin == _ACCEPTED
                position = min(position + 1, MAX_DRAFT_TOKENS - 1) if origin == _ACCEPTED else 0


class _Total:
    """The sum of counts that each generation keeps. It never falls, though generations end and routers restart."""

    def __init__(self) -> None:
        self._total = 0
        self._last: dict[Hashable, int] = {}

    def update(self, counts: Mapping[Hashable, int | None]) -> int:
        last = {key: self._last.get(key, 0) for key in counts}
        self._last = {key: last[key] if count is None else count for key, count in counts.items()}
        self._total += sum(count - last[key] * (count >= last[key]) for key, count in self._last.items())
        return self._total


class Metrics(Collector):
    def __init__(self) -> None:
        self._registry = CollectorRegistry(auto_describe=False)
        self.requests = Counter(dict.fromkeys(CODES, 0))  # with those that were refused before their model was known
        self.migrations = Counter(dict.fromkeys((Cause.WORKER_LOST, Cause.HANDOVER), 0))
        self.parked = 0
        self._models: dict[str, ModelMetrics] = {}
        self._routers_lost, self._workers_lost = _Total(), _Total()
        self._state: list[Metric] = []
        self.time_to_first_token, self.time_per_token = (
            Histogram(f"tandem_{name}_seconds", _BY_MODEL[name][0], buckets=_BY_MODEL[name][1], registry=self._registry)
            for name in ("time_to_first_token", "time_per_output_token")
        )
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def of(self, model: str) -> ModelMetrics:
        """`model` must be a served name, and never one that only a client gave."""
        if model not in self._models:
            self._models[model] = ModelMetrics()
        return self._models[model]

    def count_end(self, code: str, model: str | None = None) -> None:
        self.requests[code] += 1
        if model is not None:
            self.of(model).requests[code] += 1

    def render(self, *, ready: bool, generations: Sequence[Generation]) -> bytes:
        """Without an overview, the series that come from a router are left out."""
        routers_lost = self._routers_lost.update({each.key: each.routers_lost for each in generations})
        workers_lost = self._workers_lost.update(
            {each.key: each.overview.workers_lost if each.overview else None for each in generations}
        )
        streams = sum(each.streams for each in generations)
        overviews = [each.overview for each in generations if each.overview]
        self._state = [
            GaugeMetricFamily("tandem_ready", "Whether this gateway can answer.", int(ready)),
            GaugeMetricFamily("tandem_open_streams", "Requests that this gateway holds.", streams),
            CounterMetricFamily("tandem_routers_lost", "Times that this gateway lost a router.", routers_lost),
            *(_deployment(overviews, workers_lost) if overviews else ()),
            *_model_gauges(generations),
        ]
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        models = self._models
        for series, (text, _) in _BY_MODEL.items():
            family = HistogramMetricFamily(f"tandem_model_{series}_seconds", text, labels=["model"])
            for name, model in models.items():
                family.add_metric([name], model.latencies[series].buckets(), model.latencies[series].total)
            yield family
        for field, text in _TOKEN_SERIES.items():
            counts = {name: getattr(model.usage, field) for name, model in models.items()}
            yield CounterMetricFamily(f"tandem_{field}", text, sum(counts.values()))
            yield _by("model", f"model_{field}", text, counts)
        accepted = {name: model.accepted.total() for name, model in models.items()}
        yield _by("model", "model_accepted_tokens", "Proposals that the target accepted.", accepted)
        resumes = {name: model.usage.resumes for name, model in models.items()}
        yield _by("model", "model_resumed_streams", "Streams that clients resumed in this gateway.", resumes)
        parked = "Times that a request left its worker because its client lagged."
        yield CounterMetricFamily("tandem_parked_streams", parked, self.parked)
        ended = "Requests that have ended, by gRPC status."
        yield _by("code", "requests", ended, self.requests)
        requests = CounterMetricFamily("tandem_model_requests", ended, labels=["model", "code"])
        for name, model in models.items():
            for code, count in model.requests.items():
                requests.add_metric([name, code], count)
        yield requests
        yield _by("cause", "migrations", "Times that a request moved to another worker.", self.migrations)
        verified_at: Counter[int] = Counter()
        accepted_at: Counter[int] = Counter()
        for model in models.values():
            verified_at.update(model.verified)
            accepted_at.update(model.accepted)
        yield _by("position", "proposals_verified", "Proposals that verification reached.", verified_at)
        yield _by("position", "proposals_accepted", "Proposals that the target accepted.", accepted_at)
        yield from self._state


def _by(label: str, name: str, text: str, counts: Mapping) -> Metric:
    family = CounterMetricFamily(f"tandem_{name}", text, labels=[label])
    for key, count in counts.items():
        family.add_metric([str(key)], count)
    return family


def _deployment(overviews: Sequence[Overview], workers_lost: int) -> Iterator[Metric]:
    queued = sum(overview.queued for overview in overviews)
    yield GaugeMetricFamily("tandem_queued_requests", "Requests that wait for a worker.", queued)
    yield CounterMetricFamily("tandem_workers_lost", "Workers that died or hung.", workers_lost)
    workers = _workers(overviews)
    states = GaugeMetricFamily("tandem_workers", "Workers, by state.", labels=["state"])
    for state in State:
        states.add_metric([state.value], sum(worker.state == state for worker in workers))
    yield states
    workers = [worker for worker in workers if worker.state != State.STARTING]
    info = GaugeMetricFamily("tandem_worker_info", "Where a worker runs.", labels=["worker", "host", "device"])
    running = GaugeMetricFamily("tandem_worker_requests", "Requests on a worker.", labels=["worker"])
    for worker in workers:
        info.add_metric([worker.id, worker.identity.host, worker.stats.device], 1)
        running.add_metric([worker.id], worker.requests)
    yield from (info, running)
    for kind, name, field, text in _WORKER_SERIES:
        family = kind(f"tandem_worker_{name}", text, labels=["worker"])
        for worker in workers:
            family.add_metric([worker.id], getattr(worker.stats, field))
        yield family


def _model_gauges(generations: Sequence[Generation]) -> Sequence[Metric]:
    def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"tandem_model_{name}", text, labels=["model", *labels])

    ready, queued, running, used, blocks, states = families = (
        gauge("ready", "Whether this gateway can answer for the model."),
        gauge("queued_requests", "Requests that wait for a worker."),
        gauge("running_requests", "Requests on a worker."),
        gauge("kv_blocks_used", "KV blocks that live requests hold."),
        gauge("kv_blocks", "KV blocks of all the model's workers."),
        gauge("workers", "Workers, by state.", "state"),
    )
    for name in dict.fromkeys(each.name for each in generations):
        own = [each for each in generations if each.name == name]
        ready.add_metric([name], any(each.ready for each in own))
        if overviews := [each.overview for each in own if each.overview]:
            workers = _workers(overviews)
            queued.add_metric([name], sum(overview.queued for overview in overviews))
            running.add_metric([name], sum(worker.requests for worker in workers))
            used.add_metric([name], sum(worker.stats.used_blocks for worker in workers))
            blocks.add_metric([name], sum(worker.stats.total_blocks for worker in workers))
            for state in State:
                states.add_metric([name, state.value], sum(worker.state == state for worker in workers))
    return families


def _workers(overviews: Sequence[Overview]) -> list[WorkerView]:
    return [worker for overview in overviews for worker in overview.workers]
