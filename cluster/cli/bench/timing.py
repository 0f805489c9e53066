"""Timing answers as a client sees them: time to first token (TTFT), inter-token latency and throughput."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from tandem.cluster.client.calls import Calls
from tandem.cluster.request_builder import Input


@dataclass(frozen=True, slots=True)
class Prompt:
    task: str
    input: Input
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Timing:
    """One answer. Times are seconds on `time.perf_counter`."""

    task: str
    start: float = field(default_factory=time.perf_counter)
    pieces: list[tuple[float, int]] = field(default_factory=list)  # when each came, with how many tokens
    prompt_tokens: int = 0
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0

    def mark(self, tokens: int) -> None:
        if tokens:
            self.pieces.append((time.perf_counter(), tokens))


@dataclass(frozen=True, slots=True)
class Summary:
    """Seconds and tokens a second. `None` where there was nothing to measure."""

    requests: int
    prompt_tokens: int
    cached_share: float  # of the prompt tokens: a repeated prompt's first token comes sooner
    output_tokens: int
    first_token_median: float
    first_token_p99: float
    time_per_token: float | None  # after each answer's first piece
    inter_token_median: float | None  # between pieces: a step's accepted tokens arrive together
    inter_token_p99: float | None
    decode_rate: float | None  # of one stream: 1 / time_per_token
    throughput: float  # output tokens over the time in which any of these requests was open
    acceptance: float | None


Contender = Callable[[Prompt], Timing]


def timed(client: Calls, **options: Any) -> Contender:
    """Times a `Client` or an `LLM`. A prompt's own options win over `options`."""

    def answer(prompt: Prompt) -> Timing:
        timing = Timing(prompt.task)
        with client.stream(prompt.input, **{**options, **prompt.options}) as stream:
            for piece in stream:
                timing.mark(sum(len(choice.token_ids) for choice in piece.choices))
            usage = stream.result().usage
        timing.prompt_tokens, timing.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        timing.drafted, timing.accepted = usage.drafted_tokens, usage.accepted_tokens
        return timing

    return answer


def run(contender: Contender, prompts: Sequence[Prompt], streams: int = 1) -> list[Timing]:
    """Keep `streams` requests open until all are answered."""
    pool = ThreadPoolExecutor(streams)
    try:
        return list(pool.map(contender, prompts))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def summarize(timings: Sequence[Timing]) -> Summary:
    waits = [timing.pieces[0][0] - timing.start for timing in timings]
    gaps = [later[0] - earlier[0] for timing in timings for earlier, later in pairwise(timing.pieces)]
    decoded = sum(count for timing in timings for _, count in timing.pieces[1:])
    tokens = decoded + sum(timing.pieces[0][1] for timing in timings)
    drafted = sum(timing.drafted for timing in timings)
    prompt_tokens = sum(timing.prompt_tokens for timing in timings)
    return Summary(
        requests=len(timings),
        prompt_tokens=prompt_tokens,
        cached_share=sum(timing.cached_tokens for timing in timings) / max(1, prompt_tokens),
        output_tokens=tokens,
        first_token_median=float(np.median(waits)),
        first_token_p99=float(np.percentile(waits, 99)),
        time_per_token=sum(gaps) / decoded if gaps else None,
        inter_token_median=float(np.median(gaps)) if gaps else None,
        inter_token_p99=float(np.percentile(gaps, 99)) if gaps else None,
        decode_rate=decoded / sum(gaps) if gaps else None,
        throughput=tokens / _open_seconds(timings),
        acceptance=sum(timing.accepted for timing in timings) / drafted if drafted else None,
    )


def by_task(timings: Sequence[Timing]) -> dict[str, Summary]:
    tasks: dict[str, list[Timing]] = {}
    for timing in timings:
        tasks.setdefault(timing.task, []).append(timing)
    return {task: summarize(own) for task, own in tasks.items()}


def _open_seconds(timings: Sequence[Timing]) -> float:
    total, reached = 0.0, -np.inf
    for timing in sorted(timings, key=lambda timing: timing.start):
        end = timing.pieces[-1][0]
        total += max(0.0, end - max(timing.start, reached))
        reached = max(reached, end)
    return total
