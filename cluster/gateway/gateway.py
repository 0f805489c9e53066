"""What every API calls. It validates a request before the first output, and holds its stream until the last."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import hashlib
import hmac
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import lru_cache, partial
from typing import TYPE_CHECKING, TypeVar

import tandem
from tandem.cluster.engine_class import EngineCapabilities
from tandem.cluster.gateway.body_budget import BodyBudget
from tandem.cluster.gateway.metrics import Metrics
from tandem.cluster.gateway.stream import Stream
from tandem.cluster.messages import State, WorkerView
from tandem.cluster.settings import Settings
from tandem.cluster.system_fingerprint import system_fingerprint
from tandem.cluster.tasks import PacedThread
from tandem.protos import inference_pb2 as pb
from tandem.workers.config import SELF
from tandem.workers.errors import Overloaded, RequestError, Unauthenticated, Unavailable, quote
from tandem.workers.processors.grammar import guard
from tandem.workers.protocol import Job
from tandem.workers.request import Request

if TYPE_CHECKING:
    from tandem.cluster.gateway.router_link import RouterLink
    from tandem.workers.frontend.preprocessor import Preprocessor

log = logging.getLogger(__name__)

T = TypeVar("T")

# A request with more text than this gets separate threads, so it delays no plain one.
LIGHT_CHARS = 8192
LONG_CHARS = 2**18  # and one with more than this, which takes seconds, delays only others like it
ITEM_CHARS = 16  # what a chat template adds for a message or a call, at the least


class Gateway:
    """Runs on one event loop. It exists before `begin`, so that the APIs can answer probes during start-up."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.model = settings.model
        self.changed = asyncio.Event()  # set when `ready` may have changed
        self.bodies = BodyBudget()
        self._metrics = Metrics()
        key = settings.read_api_key()
        self._key_digest = key and hashlib.sha256(key.encode()).digest()
        self._parts: tuple[Preprocessor, EngineCapabilities, RouterLink] | None = None
        self._fingerprint = lru_cache(64)(lambda arithmetic: system_fingerprint(self.preprocessor.chat, arithmetic))
        self._draining = False
        self._refusing = False
        self._streams: set[Stream] = set()
        self._parked: dict[Stream, None] = {}  # oldest first
        self._arriving = 0  # requests that an API has received and the router has not yet admitted
        self._light_executor = ThreadPoolExecutor(2, "preprocessor")
        self._heavy_executor = ThreadPoolExecutor(2, "heavy-preprocessor")
        self._long_executor = PacedThread("long-preprocessor")
        self._guard_executor = ThreadPoolExecutor(2 * guard.MAX_CHILDREN, "constraint-preprocessor")

    def begin(self, preprocessor: Preprocessor, capabilities: EngineCapabilities, link: RouterLink) -> None:
        self._parts = preprocessor, capabilities, link
        self._guard_executor.submit(preprocessor.chains.warm_guard)
        link.on_change = self.changed.set
        self.changed.set()

    @property
    def ready(self) -> bool:
        return self._parts is not None and self._parts[2].serving and not self._draining

    @property
    def preprocessor(self) -> Preprocessor:
        return self._started()[0]

    def authorize(self, authorization: str | None) -> None:
        """Digests are compared, so the time taken tells neither the key nor its length."""
        if self._key_digest:
            scheme, _, key = (authorization or "").strip().partition(" ")
            digest = hashlib.sha256(key.strip().encode(errors="replace")).digest()
            if not (hmac.compare_digest(digest, self._key_digest) and scheme.lower() == "bearer"):
                self._metrics.requests[Unauthenticated.code] += 1
                raise Unauthenticated("the API key is missing or wrong: send it as 'authorization: Bearer KEY'")

    async def open(self, request: Request, *, has_arrived: bool = False) -> Stream:
        """Returns once the request is queued or running. The caller must close the stream.

        `has_arrived` says that the caller holds an `arrival` for it already.
        """
        arrived = time.monotonic()
        with contextlib.ExitStack() as arrival:
            try:
                preprocessor, capabilities, link = self._started()
                capabilities.check(request)
                if not has_arrived:
                    arrival.enter_context(self.arrival())
                prepare = partial(
                    preprocessor.prepare, constrains_after_thought="thinking_budget" in capabilities.honours
                )
                job = await self._prepare(prepare, request)
            except RequestError as error:
                self.count_refusal(error, request.request_id)
                raise
            stream = Stream(
                job,
                link,
                self._metrics,
                self._closed,
                can_resume=capabilities.can_resume,
                arrived=arrived,
                parked=self._parked,
                parsers=preprocessor.parsers(job),
                fingerprint=self._fingerprint,
            )
            self._streams.add(stream)
            try:
                await stream.start()
            except BaseException:
                stream.close()
                raise
            return stream

    async def tokenize(self, request: Request) -> tuple[int, ...]:
        with self.arrival():
            return await _run(self._executor_for(request), self.preprocessor.tokenize, request)

    def processors(self) -> pb.ListProcessorsResponse:
        preprocessor, capabilities, _ = self._started()
        found = preprocessor.registry.describe() if "processors" in capabilities.honours else []
        return pb.ListProcessorsResponse(processors=[pb.ProcessorInfo(**asdict(info)) for info in found])

    async def status(self) -> pb.GetStatusResponse:
        preprocessor, capabilities, link = self._started()
        overview = await link.overview(self.settings.heartbeat_timeout)
        has_copy = not self.settings.draft_model and any(worker.stats.self_draft for worker in overview.workers)
        draft = SELF if has_copy else self.settings.draft_source
        return pb.GetStatusResponse(
            model=self.model,
            draft=draft if "draft_tokens" in capabilities.honours else "none",
            max_context=preprocessor.max_context,
            queued_requests=overview.queued,
            workers=map(_worker_status, overview.workers),
            router_pid=overview.router_pid,
            version=tandem.__version__,
            engine=capabilities.name,
        )

    async def metrics(self) -> bytes:
        overview, lost = None, 0
        with contextlib.suppress(Unavailable):
            link = self._started()[2]
            lost = link.routers_lost
            overview = await link.overview(2)
        return self._metrics.render(ready=self.ready, streams=len(self._streams), routers_lost=lost, overview=overview)

    def count_refusal(self, error: RequestError, request_id: str = "") -> None:
        """The message is not logged: it may quote the client's text."""
        self._metrics.requests[error.code] += 1
        log.info("request %s refused: %s", _loggable(request_id), error.code)

    @contextlib.contextmanager
    def counting_refusals(self) -> Iterator[None]:
        """Count a request that an API refuses before it reaches `open`."""
        try:
            yield
        except RequestError as error:
            self.count_refusal(error)
            raise

    async def drain(self, delay: float) -> None:
        """Turn not ready, take requests for `delay` seconds more, and return when the last one has ended."""
        self._draining = True
        self.changed.set()
        await asyncio.sleep(delay)
        self._refusing = True
        if self._streams:
            log.info("finishing %d request(s); signal again to stop now", len(self._streams))
        while self._streams or self._arriving:
            await asyncio.sleep(0.05)

    def abandon(self, reason: str) -> None:
        """End every stream with UNAVAILABLE."""
        self._draining = self._refusing = True
        self.changed.set()
        for stream in list(self._streams):
            stream.fail(Unavailable(f"{reason}: ask again"))

    def _started(self) -> tuple[Preprocessor, EngineCapabilities, RouterLink]:
        if self._parts is None:
            raise Unavailable("the server is still starting: try again once it is ready")
        return self._parts

    @contextlib.contextmanager
    def arrival(self) -> Iterator[None]:
        """Count a request while it is preprocessed: their number is bounded, and a drain waits for them."""
        config = self._started()[2].config
        if self._refusing:
            raise Unavailable("this server is shutting down: ask another, or again later")
        if self._arriving >= (most := config.max_queue + config.max_sequences * config.placement.max_workers + 64):
            raise Overloaded(f"{most} requests are already waiting to be taken in: try again later")
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    async def _prepare(self, prepare: Callable[[Request], Job], request: Request) -> Job:
        """A constraint may wait seconds for the guard, so it does that on threads that no plain request needs."""
        chains, executor = self.preprocessor.chains, self._executor_for(request)
        if request.tools or chains.is_constrained(request):
            if _size(request) <= (LONG_CHARS if request.tools else LIGHT_CHARS):
                executor = self._guard_executor
            elif not request.tools:
                await _run(self._guard_executor, chains.check, request)  # `prepare` finds the result in the cache
        return await _run(executor, prepare, request)

    def _executor_for(self, request: Request) -> ThreadPoolExecutor:
        size = _size(request)
        heavy = size > LIGHT_CHARS or request.processors or request.bad_words or request.tools
        return self._long_executor if size > LONG_CHARS else self._heavy_executor if heavy else self._light_executor

    def _closed(self, stream: Stream) -> None:
        self._streams.discard(stream)
        usage, metrics = stream.progress.usage, self._metrics
        metrics.requests[stream.code] += 1
        if stream.progress.started:
            metrics.count_prompt(usage)
        later_tokens = usage.completion_tokens / stream.job.request.n - 1
        if stream.code == "OK" and later_tokens > 0 and stream.last_token_at > stream.first_token_at:
            metrics.time_per_token.observe((stream.last_token_at - stream.first_token_at) / later_tokens)
        log.log(
            logging.WARNING if stream.code == "INTERNAL" else logging.INFO,
            "request %s %s in %.3f s: %d prompt tokens (%d cached), %d generated (%d accepted), %d migration(s)",
            *(_loggable(stream.request_id), stream.code, time.monotonic() - stream.arrived),
            *(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens, usage.accepted_tokens),
            usage.migrations,
        )


def _size(request: Request) -> int:
    """About the characters that are rendered and tokenized."""
    size = len(request.prompt or "") + len(request.prediction) + len(request.chat_template_kwargs or "")
    size += sum(len(tool.description) + len(tool.parameters_json) for tool in request.tools)
    for message in request.messages:
        size += (
            message.size + len(message.name) + len(message.tool_call_id) + ITEM_CHARS * (1 + len(message.tool_calls))
        )
    return size


async def _run(executor: ThreadPoolExecutor, work: Callable[[Request], T], request: Request) -> T:
    """If this is cancelled, as when the client leaves, so is whatever `work` does under the guard."""
    context, left = contextvars.Context(), threading.Event()
    context.run(guard.client_left.set, left)
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, context.run, work, request)
    finally:
        left.set()


def _loggable(request_id: str) -> str:
    """Whole, so that it can be searched for, and escaped, so that it cannot forge a line."""
    return repr(request_id) if len(request_id) <= 256 else quote(request_id)


def _worker_status(worker: WorkerView) -> pb.WorkerStatus:
    return pb.WorkerStatus(
        worker_id=worker.id,
        host=worker.identity.host,
        node_ip=worker.identity.node_ip,
        pid=worker.identity.pid,
        ready=worker.state == State.READY,
        state=worker.state.value,
        detail=worker.detail,
        running_requests=worker.requests,
        **worker.stats._asdict(),
    )
