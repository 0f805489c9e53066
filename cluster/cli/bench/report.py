"""A benchmark's figures as a table, as JSON and as a plot."""

import platform
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tandem.cluster.cli.bench.timing import Summary
from tandem.cluster.cli.terminal import as_text

_COLUMNS = (  # heading, field, scale, format
    ("requests", "requests", 1, "d"),
    ("prompt\ncached", "cached_share", 1, ".0%"),
    ("first token\nmedian ms", "first_token_median", 1000, ".0f"),
    ("\np99", "first_token_p99", 1000, ".0f"),
    ("per token\nms", "time_per_token", 1000, ".1f"),
    ("inter-token\nmedian ms", "inter_token_median", 1000, ".0f"),
    ("\np99", "inter_token_p99", 1000, ".0f"),
    ("tokens/s\ndecode", "decode_rate", 1, ".1f"),
    ("\nin all", "throughput", 1, ".1f"),
    ("accepted", "acceptance", 1, ".0%"),
)


def chip_name() -> str:
    """This machine's processor, with its widest vectors."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = (facts.get("flags") or facts.get("Features") or "").split()
    vectors = next((name for name in ("avx512f", "avx2", "asimd") if name in flags), platform.machine())
    return f"{facts.get('model name') or platform.processor() or platform.machine()} ({vectors})"


@dataclass(frozen=True, slots=True)
class Report:
    model: str
    draft: str
    streams: int
    tasks: dict[str, Summary]
    overall: Summary
    peers: dict[str, Summary]  # the same prompts, answered by something else

    @property
    def title(self) -> str:
        return as_text(f"{self.model}, draft {self.draft or 'none'}, {self.streams} at a time")

    @property
    def rows(self) -> list[tuple[str, Summary]]:
        rows = [*self.tasks.items(), ("all tasks", self.overall), *self.peers.items()]
        return [(as_text(name), summary) for name, summary in rows]

    def to_dict(self) -> dict[str, Any]:
        return {"client_chip": chip_name(), **asdict(self)}

    def print(self) -> None:
        table = Table("task", box=None, pad_edge=False)
        for heading, *_ in _COLUMNS:
            table.add_column(heading, justify="right")
        for name, summary in self.rows:
            values = ((getattr(summary, key), scale, form) for _, key, scale, form in _COLUMNS)
            table.add_row(Text(name), *("-" if v is None else format(v * scale, form) for v, scale, form in values))
        print(self.title)
        Console(width=200).print(table)
        for name, peer in self.peers.items():
            if self.overall.decode_rate and peer.decode_rate:
                print(f"Tandem decodes {self.overall.decode_rate / peer.decode_rate:.2f}x as fast as {name}.")

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        names, summaries = zip(*self.rows, strict=True)
        figure = Figure(figsize=(11, 1.5 + 0.4 * len(names)), layout="constrained")
        panels = {
            "decode, tokens/s of one stream": [summary.decode_rate or 0 for summary in summaries],
            "first token, median seconds": [summary.first_token_median for summary in summaries],
            "inter-token latency, p99 ms": [1000 * (summary.inter_token_p99 or 0) for summary in summaries],
        }
        colors = ["tab:blue"] * (len(self.tasks) + 1) + ["tab:gray"] * len(self.peers)
        for axes, (label, values) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
            axes.bar_label(axes.barh(range(len(names)), values, color=colors), fmt="%.3g", padding=2)
            axes.set(xlabel=label, xmargin=0.2, ylim=(len(names) - 0.4, -0.6))
            axes.set_yticks(range(len(names)), names, parse_math=False)
        figure.suptitle(self.title, parse_math=False)
        figure.savefig(path, dpi=110)
