"""One model in a gateway: it validates a request before the first output, and holds its stream until the last."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import lru_cache, partial
from typing import TYPE_CHECKING, TypeVar

from tandem.cluster.engine_class import EngineCapabilities
from tandem.cluster.gateway.metrics import Metrics
from tandem.cluster.gateway.stream import Stream
from tandem.cluster.model_settings import ModelSettings
from tandem.cluster.system_fingerprint import system_fingerprint
from tandem.cluster.tasks import PacedThread
from tandem.protos import inference_pb2 as pb
from tandem.workers.errors import Overloaded, RequestError, quote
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


@dataclass(frozen=True, slots=True)
class Shared:
    """What all models of a gateway use together: its metrics, and what bounds its memory."""

    metrics: Metrics = field(default_factory=Metrics)
    parked: dict[Stream, None] = field(default_factory=dict)  # oldest first
    long_executor: PacedThread = field(default_factory=partial(PacedThread, "long-preprocessor"))

    def count_refusal(self, error: RequestError, request_id: str = "") -> None:
        """The message is not logged: it may quote the client's text."""
        self.metrics.requests[error.code] += 1
        log.info("request %s refused: %s", _loggable(request_id), error.code)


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
        self._light_executor = ThreadPoolExecutor(2, "preprocessor")
        self._heavy_executor = ThreadPoolExecutor(2, "heavy-preprocessor")
        self._guard_executor = ThreadPoolExecutor(2 * guard.MAX_CHILDREN, "constraint-preprocessor")
        self._guard_executor.submit(preprocessor.chains.warm_guard)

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

    async def open(self, request: Request, *, has_arrived: bool = False) -> Stream:
        """Returns once the request is queued or running. The caller must close the stream.

        `has_arrived` says that the caller holds an `arrival` for it already.
        """
        arrived = time.monotonic()
        preprocessor, capabilities = self.preprocessor, self.capabilities
        with contextlib.ExitStack() as arrival:
            try:
                capabilities.check(request)
                if not has_arrived:
                    arrival.enter_context(self.arrival())
                prepare = partial(
                    preprocessor.prepare, constrains_after_thought="thinking_budget" in capabilities.honours
                )
                job = await self._prepare(prepare, request)
            except RequestError as error:
                self._shared.count_refusal(error, request.request_id)
                raise
            stream = Stream(
                job,
                self.link,
                self._shared.metrics,
                self._closed,
                can_resume=capabilities.can_resume,
                arrived=arrived,
                parked=self._shared.parked,
                parsers=preprocessor.parsers(job),
                fingerprint=self._fingerprint,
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
        for executor in (self._light_executor, self._heavy_executor, self._guard_executor):
            executor.shutdown(wait=False)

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
        if (size := _size(request)) > LONG_CHARS:
            return self._shared.long_executor
        heavy = size > LIGHT_CHARS or request.processors or request.bad_words or request.tools
        return self._heavy_executor if heavy else self._light_executor

    def _closed(self, stream: Stream) -> None:
        del self.streams[stream]
        usage, metrics = stream.progress.usage, self._shared.metrics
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
