"""From a job to its sequences. Slow processors, such as grammars, are built off the step loop."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

from tandem.workers.checkpoint.model_info import ModelInfo
from tandem.workers.errors import InvalidRequest, ProcessorError, RequestError
from tandem.workers.processors.builder import ChainBuilder
from tandem.workers.processors.faults import describe
from tandem.workers.protocol import Job
from tandem.workers.scheduling.block_pool import extend_hashes
from tandem.workers.scheduling.sequence import Sequence

BUILD_SECONDS = 60.0
IDLE_WAIT_SECONDS = 0.01
# Up to these sizes a job's sequences are made between two steps, in a few milliseconds.
QUICK_PROMPT_TOKENS = 2**17  # counted once for each choice
QUICK_RESUMED_TOKENS = 2048

Built = list[Sequence] | RequestError


class Admission:
    def __init__(self, model_info: ModelInfo, chains: ChainBuilder) -> None:
        self._model_info = model_info
        self._chains = chains
        self._building: dict[str, tuple[Future[Built], float]] = {}  # with its deadline

    def add(self, job: Job) -> None:
        # A client's history was checked against its gateway's context, which may be longer while workers load.
        longest = max((len(progress.token_ids) for progress in job.progress if not progress.finished), default=0)
        if longest and longest >= job.max_tokens:
            raise InvalidRequest(f"must have fewer than {job.max_tokens} token ids each (got {longest})", "choices")
        future: Future[Built] = Future()
        self._building[job.id] = future, time.monotonic() + BUILD_SECONDS
        if self._chains.is_slow(job.request) or _is_large(job):
            # A thread of its own, so that a constructor that never returns holds up no other job.
            threading.Thread(target=self._build, args=(job, future), name="tandem-build", daemon=True).start()
        else:
            self._build(job, future)

    def drop(self, job_id: str) -> None:
        self._building.pop(job_id, None)

    def collect(self, *, idle: bool) -> Iterator[tuple[str, Built]]:
        """The jobs that are built, or have failed. An idle engine waits a moment for one."""
        if idle and self._building:
            wait([future for future, _ in self._building.values()], IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        for job_id, (future, deadline) in list(self._building.items()):
            if future.done():
                del self._building[job_id]
                yield job_id, future.result()
            elif time.monotonic() > deadline:
                del self._building[job_id]
                yield job_id, ProcessorError(f"its processors were not built within {BUILD_SECONDS:.0f} s")

    def _build(self, job: Job, future: Future[Built]) -> None:
        choices = [index for index in range(job.request.n) if not (job.progress and job.progress[index].finished)]
        sequences: list[Sequence] = []
        hashes: list[bytes] = []
        try:
            extend_hashes(hashes, list(job.prompt), job.request.cache_salt)
            for index in choices:
                if job.id not in self._building:  # cancelled, or given up on
                    return
                chain = self._chains.build(
                    job.request, sequences[0].chain if sequences else None, job.layout, job.grammar
                )
                chain.share = sequences[0].chain.share if sequences else chain.share
                sequences.append(Sequence(job, index, chain, self._model_info))
                sequences[-1].hashes = hashes.copy()
        except RequestError as error:
            future.set_result(error)
        except Exception as error:
            future.set_result(RequestError(f"the request could not be set up: {describe(error)}"))
        else:
            future.set_result(sequences)


def _is_large(job: Job) -> bool:
    resumed = sum(len(progress.token_ids) for progress in job.progress)
    return job.request.n * len(job.prompt) > QUICK_PROMPT_TOKENS or resumed > QUICK_RESUMED_TOKENS
