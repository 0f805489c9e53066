"""The rates that are compared, and the file that keeps each ratio."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tandem.cluster.cli.bench.report import chip_name
from tandem.cluster.cli.bench.timing import Contender, Prompt, Timing, by_task, summarize

Rate = Callable[[Sequence[Timing]], float]


def decode_rate(timings: Sequence[Timing]) -> float:
    return summarize(timings).decode_rate or 0.0


def throughput(timings: Sequence[Timing]) -> float:
    return summarize(timings).throughput


def prefill_rate(timings: Sequence[Timing]) -> float:
    return sum(timing.prompt_tokens for timing in timings) / sum(t.pieces[0][0] - t.start for t in timings)


def in_turns(prompts: Sequence[Prompt], *contenders: Contender) -> list[list[Timing]]:
    """Each contender's timings. They take turns prompt by prompt, and who goes first changes."""
    timings: list[list[Timing]] = [[] for _ in contenders]
    for number, prompt in enumerate(prompts):
        for own, contender in list(zip(timings, contenders, strict=True))[:: -1 if number % 2 else 1]:
            own.append(contender(prompt))
    return timings


class Results:
    """A run adds to the file, so sections can be run one at a time and the peer is tuned once."""

    def __init__(self, path: Path, threads: int) -> None:
        self.path = path
        self.data: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {"peer": {}, "rows": {}}
        self.data |= {"chip": chip_name(), "threads": threads}

    def record(self, name: str, rate: Rate, ours: list[Timing], against: Mapping[str, list[Timing]]) -> None:
        """Keep a row. Where the peer ran in several settings, its best counts."""
        rates = {setting: rate(timings) for setting, timings in against.items()}
        best = max(rates, key=rates.__getitem__)
        summary, theirs = summarize(ours), by_task(against[best])
        self.data["rows"][name] = row = {
            "ratio": rate(ours) / rates[best],
            "ours": rate(ours),
            "against": rates,
            "requests": summary.requests,
            "output_tokens": summary.output_tokens,
            "acceptance": summary.acceptance,
        }
        if rate is decode_rate and len(theirs) > 1:
            row["by_task"] = {task: own.decode_rate / theirs[task].decode_rate for task, own in by_task(ours).items()}
        print(f"{name}: {row['ours']:.1f} against {rates[best]:.1f} = {row['ratio']:.2f}x", flush=True)
        self.save()

    def save(self) -> None:
        rounded = json.loads(json.dumps(self.data), parse_float=lambda text: round(float(text), 3))
        self.path.write_text(json.dumps(rounded, indent=1) + "\n")
