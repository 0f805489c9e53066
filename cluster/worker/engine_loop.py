"""The thread that drives one engine. It blocks when idle, and never waits for its outputs to be collected."""

import logging
import pickle
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from tandem.cluster.messages import Attempt, Commands, WorkerStats
from tandem.workers import errors
from tandem.workers.errors import RequestError, StartupError, quote
from tandem.workers.processors.base import LogitsProcessor
from tandem.workers.protocol import Engine, Failed, Finished, Job, Output, Piece

log = logging.getLogger(__name__)


class WorkerFault(Exception):
    """The worker must be replaced, and the message says all that there is to say."""


class EngineLoop:
    """`start_engine` runs in the loop's own thread, as every other call to the engine does."""

    def __init__(self, start_engine: Callable[[], Engine]) -> None:
        self.ready = False
        self.fault = ""
        self.stats = WorkerStats()
        self.registry: dict[str, str] = {}
        self.arithmetic = ""
        self._start_engine = start_engine
        self._lock = threading.Lock()
        self._has_commands = threading.Condition(self._lock)
        self._updated = threading.Condition(self._lock)
        self._session = ""
        self._commands: Commands = {}
        self._outputs: dict[str, list[Output]] = {}
        self._ended: set[str] = set()
        self._has_update = False
        self._live: set[str] = set()  # attempts sent since the router last attached, that have not ended
        self._open: dict[str, set[int]] = {}  # each job's unfinished choices; only the engine's thread uses it
        self._busy_since: float | None = None
        self._processor_call: tuple[FrameType | None, float] = (None, 0.0)
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def begin(self, session: str) -> None:
        """Serve a new session, and drop all that the last one left."""
        with self._lock:
            self._session = session
            self._commands |= dict.fromkeys(self._live)
            self._live, self._outputs, self._ended, self._has_update = set(), {}, set(), True
            self._has_commands.notify()
            self._updated.notify_all()

    def send(self, session: str, commands: Commands) -> None:
        with self._lock:
            if session != self._session:
                return
            for attempt_id, attempt in commands.items():
                (self._live.add if attempt else self._live.discard)(attempt_id)
            self._commands |= commands
            self._has_commands.notify()

    def collect(self, session: str, seconds: float) -> tuple[dict[str, list[Output]], set[str]] | None:
        """Wait for an update. The outputs by job and the jobs that have ended, or None if the session is over."""
        with self._lock:
            self._updated.wait_for(lambda: self._has_update or session != self._session, seconds)
            if session != self._session:
                return None
            collected = self._outputs, self._ended
            self._outputs, self._ended, self._has_update = {}, set(), False
            return collected

    def fail(self, fault: str) -> None:
        """From any thread, whatever the engine is doing."""
        self.fault = self.fault or fault
        self._publish([], urgent=True)

    def hang(self, step_timeout: float, processor_timeout: float) -> str:
        """What the engine is stuck in, if anything. A processor's call is known by its frame, at no cost to a step."""
        since, now = self._busy_since, time.monotonic()
        if since is None or now - since < 0.5:
            self._processor_call = (None, now)
            return ""
        frame, name = _processor_call(sys._current_frames().get(self._thread.ident or 0))
        if frame is None or frame is not self._processor_call[0]:
            self._processor_call = (frame, now)
        elif now - self._processor_call[1] > processor_timeout:
            return f"processor {name} has not returned for {processor_timeout:g} s"
        return f"a step has not returned for {step_timeout:g} s" if now - since > step_timeout else ""

    def _run(self) -> None:
        try:
            engine = self._start_engine()
            self._read_stats(engine)
            self.ready = True
            self._publish([], urgent=True)
            while True:
                self._step(engine)
        except (StartupError, WorkerFault) as error:
            self.fault = str(error)
        except BaseException as error:  # a plugin may even call sys.exit
            log.exception("the engine failed")
            self.fault = " ".join(f"the engine raised {type(error).__name__}: {error}".split())[:400]
        self._publish([], urgent=True)

    def _step(self, engine: Engine) -> None:
        self._busy_since = None
        with self._lock:
            self._has_commands.wait_for(lambda: self._commands or self._open)
            commands, self._commands = self._commands, {}
        self._busy_since = time.monotonic()
        outputs: list[Output] = []
        for attempt_id, attempt in commands.items():
            if attempt:
                outputs += self._add(engine, attempt)
            elif self._open.pop(attempt_id, None) is not None:
                engine.abort(attempt_id)
        outputs = self._track(engine, outputs)
        if self._open:
            outputs += self._track(engine, engine.step())
        self._read_stats(engine)
        self._publish(outputs, urgent=not self._open)

    def _add(self, engine: Engine, attempt: Attempt) -> list[Output]:
        job: Job = pickle.loads(attempt.job)
        done = {index for index, progress in enumerate(job.progress) if progress.finished}
        self._open[job.id] = set(range(job.request.n)) - done
        try:
            engine.add(job)
        except RequestError as error:
            return [Failed(job.id, error)]
        return []

    def _track(self, engine: Engine, outputs: list[Output]) -> list[Output]:
        """Keep the outputs of open jobs, and close the jobs that they end."""
        kept: list[Output] = []
        for output in outputs:
            if not isinstance(output, Piece | Failed):
                raise TypeError(f"step() must return a list of Piece, Finished or Failed (got {quote(type(output))})")
            if (choices := self._open.get(output.job_id)) is None:
                continue
            if isinstance(output, Failed):
                output = Failed(output.job_id, _portable(output.error))
            elif output.index not in choices:
                engine.abort(output.job_id)
                output = Failed(output.job_id, RequestError(f"the engine went on with choice {output.index}, not open"))
            elif isinstance(output, Finished):
                choices.remove(output.index)
            if isinstance(output, Failed) or not choices:
                del self._open[output.job_id]
            kept.append(output)
        return kept

    def _read_stats(self, engine: Engine) -> None:
        if read := getattr(engine, "stats", None):
            stats = read()
            plain = (type(default)(getattr(stats, name)) for name, default in WorkerStats._field_defaults.items())
            self.stats = WorkerStats(*plain)
            self.registry, self.arithmetic = stats.registry, str(stats.arithmetic)

    def _publish(self, outputs: list[Output], urgent: bool) -> None:
        if not (outputs or urgent):
            return
        with self._lock:
            for output in outputs:
                if output.job_id in self._live:
                    self._outputs.setdefault(output.job_id, []).append(output)
            ended = {output.job_id for output in outputs if output.job_id not in self._open} & self._live
            self._ended |= ended
            self._live -= ended
            self._has_update = True
            self._updated.notify_all()


def _portable(error: BaseException) -> RequestError:
    """The error as one of Tandem's own, which any process can rebuild, and without its traceback's tensors."""
    kinds = (kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return next((kind for kind in kinds if issubclass(kind, RequestError)), RequestError)(str(error))


def _processor_call(frame: FrameType | None) -> tuple[FrameType | None, str]:
    """The innermost call on this stack that the engine made to a processor for a row, a batch or a fork."""
    while frame:
        if frame.f_code.co_name in ("__call__", "batch", "fork") and frame.f_code.co_argcount:
            owner = frame.f_locals.get(frame.f_code.co_varnames[0])
            kind = owner if isinstance(owner, type) else type(owner)
            if issubclass(kind, LogitsProcessor):
                return frame, kind.__name__
        frame = frame.f_back
    return None, ""
