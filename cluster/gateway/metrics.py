"""What `/metrics` shows. No label ever holds a client's text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tandem.cluster.answer import Usage
from tandem.cluster.messages import Cause, Overview, State
from tandem.workers.errors import RequestError
from tandem.workers.limits import MAX_DRAFT_TOKENS
from tandem.workers.protocol import Origin, Piece

# Every series exists from the start: Prometheus sees no increase in a counter that first appears at 1.
CODES = ("OK", "CANCELLED", RequestError.code, *(kind.code for kind in RequestError.__subclasses__()))
_FIRST_TOKEN = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
_PER_TOKEN = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5)
_WORKER_SERIES = (
    (GaugeMetricFamily, "kv_blocks_used", "used_blocks", "KV blocks that live requests hold."),
    (GaugeMetricFamily, "kv_blocks", "total_blocks", "KV blocks in the pool."),
    (GaugeMetricFamily, "device_memory_bytes", "device_memory_bytes", "Memory of the worker's device."),
    (CounterMetricFamily, "fork_failures", "fork_failures", "Times that the draft went on without a processor."),
    (CounterMetricFamily, "preemptions", "preemptions", "Times that a choice gave up its KV blocks."),
)


class Metrics(Collector):
    """Counts are plain integers, since some of them change with every token."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry(auto_describe=False)
        self.requests = Counter(dict.fromkeys(CODES, 0))
        self.migrations = Counter(dict.fromkeys((Cause.WORKER_LOST, Cause.HANDOVER), 0))
        self.parked = 0
        self._usage = Usage()
        self._verified: Counter[int] = Counter()
        self._accepted: Counter[int] = Counter()
        self._state: list[Metric] = []
        self.time_to_first_token = Histogram(
            "tandem_time_to_first_token_seconds",
            "From a request's arrival to its first piece.",
            buckets=_FIRST_TOKEN,
            registry=self._registry,
        )
        self.time_per_token = Histogram(
            "tandem_time_per_output_token_seconds",
            "Per finished request: the time after its first piece, per token of a choice.",
            buckets=_PER_TOKEN,
            registry=self._registry,
        )
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def count_pieces(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self._usage.completion_tokens += len(piece.token_ids)
            self._usage.drafted_tokens += piece.drafted_tokens
            position = 0
            for origin in piece.origins:
                if origin != Origin.BONUS:
                    self._verified[position] += 1
                    self._accepted[position] += origin == Origin.ACCEPTED
                position = min(position + 1, MAX_DRAFT_TOKENS - 1) if origin == Origin.ACCEPTED else 0

    def count_prompt(self, usage: Usage) -> None:
        self._usage.prompt_tokens += usage.prompt_tokens
        self._usage.cached_tokens += usage.cached_tokens

    def render(self, *, ready: bool, streams: int, routers_lost: int, overview: Overview | None) -> bytes:
        """Without an overview, as while the router is being replaced, the deployment's series are left out."""
        self._state = [
            GaugeMetricFamily("tandem_ready", "Whether this gateway can answer.", int(ready)),
            GaugeMetricFamily("tandem_open_streams", "Requests that this gateway holds.", streams),
            CounterMetricFamily("tandem_routers_lost", "Times that this gateway lost its router.", routers_lost),
            *(_deployment(overview) if overview else ()),
        ]
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        usage = self._usage
        for name, text, value in (
            ("prompt_tokens", "Prompt tokens of the requests that got an answer.", usage.prompt_tokens),
            ("cached_tokens", "Those of them that came from the prefix cache.", usage.cached_tokens),
            ("completion_tokens", "Tokens generated.", usage.completion_tokens),
            ("drafted_tokens", "Tokens proposed.", usage.drafted_tokens),
            ("parked_streams", "Times that a request left its worker because its client lagged.", self.parked),
        ):
            yield CounterMetricFamily(f"tandem_{name}", text, value)
        yield _by("code", "requests", "Requests that have ended, by gRPC status.", self.requests)
        yield _by("cause", "migrations", "Times that a request moved to another worker.", self.migrations)
        yield _by("position", "proposals_verified", "Proposals that verification reached.", self._verified)
        yield _by("position", "proposals_accepted", "Proposals that the target accepted.", self._accepted)
        yield from self._state


def _by(label: str, name: str, text: str, counts: Mapping) -> Metric:
    family = CounterMetricFamily(f"tandem_{name}", text, labels=[label])
    for key, count in counts.items():
        family.add_metric([str(key)], count)
    return family


def _deployment(overview: Overview) -> Iterator[Metric]:
    yield GaugeMetricFamily("tandem_queued_requests", "Requests that wait for a worker.", overview.queued)
    yield CounterMetricFamily("tandem_workers_lost", "Workers that died or hung.", overview.workers_lost)
    states = GaugeMetricFamily("tandem_workers", "Workers, by state.", labels=["state"])
    for state in State:
        states.add_metric([state.value], sum(worker.state == state for worker in overview.workers))
    yield states
    workers = [worker for worker in overview.workers if worker.state != State.STARTING]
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
