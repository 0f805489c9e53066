"""One model in a gateway: it validates a request before the first output, and holds its stream until the last."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tandem.cluster.answer import JobProgress, Received
from tandem.cluster.engine_class import EngineCapabilities
from tandem.cluster.gateway.metrics import Metrics
from tandem.cluster.gateway.resume import History, TokenWriter, digest
from tandem.cluster.gateway.stream import Stream
from tandem.cluster.model_settings import ModelSettings
from tandem.cluster.system_fingerprint import system_fingerprint
from tandem.cluster.tasks import PacedThread
from tandem.protos import inference_pb2 as pb
from tandem.workers.errors import ModelChanged, Overloaded, RequestError, Unavailable, Unimplemented, quote
from tandem.workers.processors.grammar import guard
from tandem.workers.protocol import Job
from tandem.workers.request import Request

if TYPE_CHECKING:
    from tandem.cluster.gateway.router_link import RouterLink
    from tandem.cluster.gateway.tracing import Tracer
    from tandem.workers.frontend.preprocessor import Preprocessor

log = logging.getLogger(__name__)

T = TypeVar("T")
Given = TypeVar("Given")

# A request with more text than this gets separate threads, so it delays no plain one.
LIGHT_CHARS = 8192
LONG_CHARS = 2**18  # and one with more than this, which takes seconds, delays only others like it
ITEM_CHARS = 16  # what a chat template adds for a message or a call, at the least
LONG_HISTORY = 8192  # tokens of a resumed stream, past which they are read on the thread for long requests


@dataclass(frozen=True, slots=True)
class Shared:
    """What all models of a gateway use together: its metrics and traces, and what bounds its memory."""

    metrics: Metrics = field(default_factory=Metrics)
    parked: dict[Stream, None] = field(default_factory=dict)  # oldest first
    long_executor: PacedThread = field(default_factory=partial(PacedThread, "long-preprocessor"))
    tracer: Tracer | None = None

    def count_refusal(self, error: RequestError, request_id: str = "", model: str | None = None) -> None:
        """The message is not logged: it may quote the client's text."""
        self.metrics.count_end(error.code, model)
        log.info("request %s refused: %s", _loggable(request_id), error.code)


class _Start(NamedTuple):
    """What a stream starts from."""

    progress: JobProgress
    rendered_at: datetime  # the time that the chat template saw
    replaces: str = ""  # an attempt's id, if the stream is resumed


class ServedModel:
    """One generation of a model. A request stays with the generation that took it in, whatever replaces that."""

    def __init__(
        self,
        name: str,
        settings: ModelSettings,
        preprocessor: Preprocessor,
        capabilities: EngineCapabilities,
        link: RouterLink,
        shared: Shared,
    ) -> None:
        self.name, self.settings = name, settings
        self.preprocessor, self.capabilities, self.link = preprocessor, capabilities, link
        self.created = int(time.time())
        self.streams: dict[Stream, None] = {}
        self.arriving = 0  # requests that an API has received and the router has not yet admitted
        self._shared = shared
        self._fingerprint = lru_cache(64)(lambda arithmetic: system_fingerprint(preprocessor.chat, arithmetic))
        self._digest_for = lru_cache(2)(self._make_digest)
        shared.metrics.of(name)
        self._light_executor = ThreadPoolExecutor(2, "preprocessor")
        self._heavy_executor = ThreadPoolExecutor(2, "heavy-preprocessor")
        self._guard_executor = ThreadPoolExecutor(2 * guard.MAX_CHILDREN, "constraint-preprocessor")
        self._warming = self._guard_executor.submit(preprocessor.chains.warm_guard)

    @property
    def is_idle(self) -> bool:
        return not (self.streams or self.arriving)

    @property
    def most_arriving(self) -> int:
        config = self.link.config
        return config.max_queue + config.max_sequences * config.placement.max_workers + 64

    @contextlib.contextmanager
    def arrival(self) -> Iterator[None]:
        """Count a request while it is preprocessed: their number is bounded, and a drain waits for them."""
        if self.arriving >= (most := self.most_arriving):
            raise Overloaded(f"{most} requests are already waiting to be taken in: try again later")
        self.arriving += 1
        try:
            yield
        finally:
            self.arriving -= 1

    async def open(
        self,
        request: Request,
        *,
        has_arrived: bool = False,
        headers: Mapping[str, Any] = {},
        resumable: bool = False,
        received: Received | None = None,
    ) -> Stream:
        """Returns once the request is queued or running. The caller must close the stream.

        `has_arrived` says that the caller holds an `arrival` for it already. `headers` may name a trace. If it is
        `resumable`, its parts have resume tokens, and with `received` it goes on after those of an earlier stream.
        """
        arrived, can_resume = time.monotonic(), self.capabilities.can_resume
        with contextlib.ExitStack() as arrival:
            try:
                self.capabilities.check(request)
                if not has_arrived:
                    arrival.enter_context(self.arrival())
                start = await (self._resume(request, received) if received else self._begin(request))
            except RequestError as error:
                self._shared.count_refusal(error, request.request_id, self.name)
                if self._shared.tracer:
                    self._shared.tracer.refused(self.name, request, headers, arrived, error.code)
                raise
            job = start.progress.job
            stream = Stream(
                job,
                self.link,
                self._shared.metrics,
                partial(self._closed, headers),
                can_resume=can_resume,
                arrived=arrived,
                parked=self._shared.parked,
                model=self.name,
                progress=start.progress,
                fingerprint=self._fingerprint,
                resume_token=TokenWriter(job, self._digest, start.rendered_at) if resumable and can_resume else None,
                replaces=start.replaces,
            )
            self.streams[stream] = None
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
        found = self.preprocessor.registry.describe() if "processors" in self.capabilities.honours else []
        infos = [pb.ProcessorInfo(**asdict(info)) for info in found]
        return pb.ListProcessorsResponse(processors=infos, model=self.name)

    def close(self) -> None:
        """For a model that is idle, and that no request can name any more."""
        self._guard_executor.submit(self._stop_guard)
        for executor in (self._light_executor, self._heavy_executor, self._guard_executor):
            executor.shutdown(wait=False)

    def _stop_guard(self) -> None:
        self._warming.exception()  # waits, or the process could start after this
        self.preprocessor.chains.stop_guard()

    async def _begin(self, request: Request) -> _Start:
        job = await self._prepare(request, now := datetime.now())
        return _Start(JobProgress(job, self.preprocessor.parsers(job)), now)

    async def _resume(self, request: Request, received: Received) -> _Start:
        if not self.capabilities.can_resume:
            raise Unimplemented(f"this server's engine, {self.capabilities.name}, cannot resume a stream")
        history = History.read(received, request)
        if history.model_digest != self._digest():
            if not (self.link.weights or self.link.serving):  # it has no files of its own to tell the weights by
                raise Unavailable("the model has no ready worker yet: try again")
            changed = "has other weights or settings than those that this stream began with"
            raise ModelChanged(f"{self.name!r} {changed}: send the request anew", "model")
        request = request.model_copy(update={"request_id": request.request_id or history.first_id})
        job = await self._prepare(request, history.rendered_at)
        is_long = history.usage.completion_tokens > LONG_HISTORY
        executor = self._shared.long_executor if is_long else self._heavy_executor
        progress = await _run(executor, partial(history.restore, self.preprocessor), job)
        return _Start(progress, history.rendered_at, history.last_attempt)

    def _digest(self) -> bytes:
        return self._digest_for(self.link.weights)

    def _make_digest(self, weights: str) -> bytes:
        """Of what decides an answer and is the same on all workers. The context can end one; the draft cannot."""
        config = self.link.config
        source = weights or config.engine_config["model"]
        names = "revision", "quantize", "kv_cache_dtype", "deterministic", "max_context"
        settings = [config.placement.device, *(config.engine_config[name] for name in names)]
        facts = config.engine, source, settings, self.preprocessor.registry.fingerprints()
        return digest(system_fingerprint(self.preprocessor.chat, repr(facts)).encode())

    async def _prepare(self, request: Request, now: datetime) -> Job:
        """A constraint may wait seconds for the guard, so it does that on threads that no plain request needs."""
        after_thought = "thinking_budget" in self.capabilities.honours
        prepare = partial(self.preprocessor.prepare, constrains_after_thought=after_thought, now=now)
        chains, executor = self.preprocessor.chains, self._executor_for(request)
        if request.tools or chains.is_constrained(request):
            if _size(request) <= (LONG_CHARS if request.tools else LIGHT_CHARS):
                executor = self._guard_executor
            elif not request.tools:
                await _run(self._guard_executor, chains.check, request)  # `prepare` finds the result in the cache
        return await _run(executor, prepare, request)

    def _executor_for(self, request: Request) -> ThreadPoolExecutor:
        if (size := _size(request)) > LONG_CHARS:
            return self._shared.long_executor
        heavy = size > LIGHT_CHARS or request.processors or request.bad_words or request.tools
        return self._heavy_executor if heavy else self._light_executor

    def _closed(self, headers: Mapping[str, Any], stream: Stream) -> None:
        del self.streams[stream]
        usage = stream.progress.usage
        if self._shared.tracer:
            self._shared.tracer.closed(self.name, stream, headers)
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


async def _run(executor: ThreadPoolExecutor, work: Callable[[Given], T], given: Given) -> T:
    """If this is cancelled, as when the client leaves, so is whatever `work` does under the guard."""
    context, left = contextvars.Context(), threading.Event()
    context.run(guard.client_left.set, left)
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, context.run, work, given)
    finally:
        left.set()


def _loggable(request_id: str) -> str:
    """Whole, so that it can be searched for, and escaped, so that it cannot forge a line."""
    return repr(request_id) if len(request_id) <= 256 else quote(request_id)
