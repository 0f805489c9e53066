"""Failover: how a request goes on after its worker or the router is lost.

The gateway records every token that it receives. Each attempt is the job plus those tokens, so any worker can prefill
them and continue. Outputs of older attempts are dropped by id, so the client sees no gap and no repeat.

A request that crashes workers would take them all down in turn, so each lost worker counts against its requests. After
`CRASHES_TO_ISOLATE`, a request gets a worker to itself. Only crashes there fail it: others may not be its fault.
"""

import pickle
from dataclasses import replace

from tandem.cluster.answer import JobProgress
from tandem.cluster.messages import Attempt, Cause
from tandem.cluster.router.affinity import prefix_hashes
from tandem.workers.errors import RequestError, Unavailable

CRASHES_TO_ISOLATE = 2
ISOLATED_CRASHES_TO_FAIL = 2
RESET_TOKENS = 16  # this many tokens with no crash reset a request's count


def attempt_id(job_id: str, number: int) -> str:
    return f"{job_id}.{number}"


def split_attempt_id(attempt: str) -> tuple[str, int]:
    job_id, _, number = attempt.rpartition(".")
    return job_id, int(number)


class Failover:
    def __init__(self, progress: JobProgress, can_resume: bool, replaces: str = "") -> None:
        """`replaces` is the last attempt that the client of a resumed stream heard from."""
        self._progress, self._can_resume, self._replaces = progress, can_resume, replaces
        self._prefixes = prefix_hashes(progress.job.prompt, progress.job.request.cache_salt)
        self._attempts = self._crashes = self._tokens_at_crash = 0

    def next_attempt(self, resumed: bool) -> Attempt:
        self._attempts += 1
        job = replace(self._progress.remainder(), id=attempt_id(self._progress.job.id, self._attempts))
        choices = job.request.n - sum(progress.finished for progress in job.progress)
        isolated = self._crashes >= CRASHES_TO_ISOLATE
        output = sum(len(progress.token_ids) for progress in job.progress if not progress.finished)
        return Attempt(
            job.id,
            pickle.dumps(job),
            choices,
            len(job.prompt),
            self._prefixes,
            resumed,
            isolated,
            output,
            self._replaces,
        )

    def on_loss(self, cause: Cause, detail: str) -> RequestError | None:
        """The error that ends the request, or None if it is to be resubmitted."""
        if cause == Cause.WORKER_LOST:
            self._crashes, self._tokens_at_crash = self._crashes + 1, self._progress.usage.completion_tokens
        if cause == Cause.OUTAGE:
            return Unavailable(f"no worker can answer: {detail}")
        if self._progress.started and not self._can_resume:
            return Unavailable(f"the answer was cut off ({detail}), and this engine cannot resume it: ask again")
        if self._crashes >= CRASHES_TO_ISOLATE + ISOLATED_CRASHES_TO_FAIL:
            return RequestError(f"this request took down its worker each time, also when run alone: {detail}")
        return None

    def on_progress(self) -> bool:
        """Whether the request's isolation has just ended, so that resubmitting it would free its worker for others."""
        if self._progress.usage.completion_tokens < self._tokens_at_crash + RESET_TOKENS:
            return False
        was_isolated, self._crashes = self._crashes >= CRASHES_TO_ISOLATE, 0
        return was_isolated
