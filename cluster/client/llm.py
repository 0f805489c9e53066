"""`LLM`: the client's calls on an engine in this process, with no server and no Ray."""

import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike, fspath
from typing import Any, Unpack

from pydantic import BaseModel, ValidationError

from tandem.cluster.answer import Answer, JobProgress, join
from tandem.cluster.client.calls import Calls, Model
from tandem.cluster.client.options import Options
from tandem.cluster.client.results import Completion, ProcessorInfo, Stream, completion_of, processor_infos
from tandem.cluster.request_builder import Input, Messages, build_request
from tandem.cluster.system_fingerprint import system_fingerprint
from tandem.workers.config import DEFAULT_MODEL, EngineConfig
from tandem.workers.errors import InvalidRequest, RequestError, StartupError, Unavailable, explain, quote
from tandem.workers.protocol import Engine, Failed, Job, Piece
from tandem.workers.request import Request


@dataclass(slots=True)
class _PendingAnswer:
    progress: JobProgress
    waiting: deque[Answer | RequestError] = field(default_factory=deque)


class LLM(Calls):
    """A model in this process. `settings` are the further fields of `EngineConfig`.

    The engine runs only while some caller waits for an answer. Open streams, and calls from several threads,
    share its batches.
    """

    def __init__(
        self, model: str | PathLike[str] = DEFAULT_MODEL, *, draft: str | PathLike[str] | None = None, **settings: Any
    ) -> None:
        try:
            self.config = EngineConfig(model=fspath(model), draft=None if draft is None else fspath(draft), **settings)
        except ValidationError as error:
            raise StartupError(explain(error)) from None
        from tandem.workers.engine import SpeculativeEngine

        engine = SpeculativeEngine()
        engine.setup(self.config)
        self._preprocessor = engine.preprocessor
        self.chat_format = self._preprocessor.chat.format.name
        self._fingerprint = system_fingerprint(self._preprocessor.chat, engine.stats().arithmetic)
        self._engine: Engine | None = engine
        self._lock = threading.Lock()
        self._running: dict[str, _PendingAnswer] = {}
        self._abandoned: deque[str] = deque()  # a finalizer may add to it at any moment, so it takes no lock

    def generate_many(
        self, prompts: Sequence[Input], *, schema: type[Model] | None = None, **options: Unpack[Options]
    ) -> list[Completion[Model]]:
        """Answer all of `prompts` in shared batches, in their order. Each is checked before any runs."""
        if isinstance(prompts, str):
            raise InvalidRequest("prompts: must be a list (got one text)")
        jobs = []
        for index, prompt in enumerate(prompts):
            try:
                jobs.append(self._prepare(build_request(prompt, options, schema)))
            except InvalidRequest as error:
                raise InvalidRequest(f"prompts[{index}]: {error}") from None
        return [completion_of(whole, schema) for whole in self._run(jobs)]

    def tokenize(self, prompt: str | Messages, **options: Unpack[Options]) -> list[int]:
        """The ids that the model would see, with the chat template's for a list of messages."""
        return list(self._preprocessor.tokenize(self._own(build_request(prompt, options))))

    def processors(self) -> list[ProcessorInfo]:
        """The processors that a request may name."""
        return processor_infos(self._preprocessor.registry.describe())

    def close(self) -> None:
        """Free the models. Open streams end with `Unavailable`."""
        with self._lock:
            self._engine = None
            while self._running:
                self._running.popitem()[1].waiting.append(Unavailable("this LLM is closed"))

    def _own(self, request: Request) -> Request:
        if request.model and request.model != self.config.model:
            raise InvalidRequest(f"this LLM has only {self.config.model!r} (got {quote(request.model)})", "model")
        return request

    def _prepare(self, request: Request) -> Job:
        return self._preprocessor.prepare(self._own(request))

    def _answer(self, request: Request) -> Answer:
        [whole] = self._run([self._prepare(request)])
        return whole

    def _open(self, request: Request, schema: type[BaseModel] | None) -> Stream[Any]:
        job = self._prepare(request)
        return Stream(self._parts(self._add(job)), lambda: self._abandoned.append(job.id), schema)

    def _run(self, jobs: Sequence[Job]) -> list[Answer]:
        try:
            return [join(self._parts(pending)) for pending in list(map(self._add, jobs))]
        finally:
            self._abandoned.extend(job.id for job in jobs)

    def _add(self, job: Job) -> _PendingAnswer:
        with self._lock:
            if self._engine is None:
                raise Unavailable("this LLM is closed")
            self._engine.add(job)
            self._running[job.id] = pending = _PendingAnswer(JobProgress(job, self._preprocessor.parsers(job)))
            return pending

    def _parts(self, pending: _PendingAnswer) -> Iterator[Answer]:
        while True:
            while not pending.waiting:
                with self._lock:
                    if not pending.waiting:
                        self._step()
            part = pending.waiting.popleft()
            if isinstance(part, RequestError):
                raise part
            yield part
            if part.usage:
                return

    def _step(self) -> None:
        assert self._engine is not None  # `close` fails every pending answer, so no caller steps after it
        while self._abandoned:
            if pending := self._running.pop(job_id := self._abandoned.popleft(), None):
                self._engine.abort(job_id)
                pending.waiting.append(Unavailable("the stream was closed"))
        if not self._running:
            return
        with _uninterrupted():
            pieces: dict[str, list[Piece]] = {}
            failures = []
            for output in self._engine.step():
                if isinstance(output, Failed):
                    failures.append(output)
                else:
                    pieces.setdefault(output.job_id, []).append(output)
            for job_id, own in pieces.items():
                pending = self._running[job_id]
                pending.waiting.append(pending.progress.record(own, fingerprint=self._fingerprint))
                if pending.progress.finished:
                    del self._running[job_id]
            for failure in failures:
                self._running.pop(failure.job_id).waiting.append(failure.error)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back to the end of a step: in a notebook, the engine must be usable after an interrupt."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    caught = []
    usual = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if caught:
        signal.raise_signal(signal.SIGINT)
