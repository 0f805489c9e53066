"""The plot of `benchmarks.compare`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

PEERS = {"-m ": "llama-server", "transformers": "transformers", "OpenVINO": "OpenVINO"}


def plot_ratios(results: dict[str, Any], path: Path) -> None:
    """Tokens a second, for each row that has another engine on its other side."""
    rows = [
        (f"{name}\n{row['ratio']:.2f}× {peer}", row["ours"], max(row["against"].values()))
        for name, row in results["rows"].items()
        for start, peer in PEERS.items()
        if next(iter(row["against"])).startswith(start)
    ]
    if not rows:
        return
    names, ours, theirs = zip(*rows, strict=True)
    figure = Figure(figsize=(8.5, 1.2 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for shift, values, label, color in (
        (-0.2, ours, "Tandem", "tab:blue"),
        (0.2, theirs, "the peer at its best", "silver"),
    ):
        bars = axes.barh([place + shift for place in range(len(rows))], values, 0.38, label=label, color=color)
        axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set_yticks(range(len(rows)), names)
    axes.invert_yaxis()
    axes.set(xlabel="tokens a second", xmargin=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.suptitle(f"{results['threads']} threads of {results['chip']}")
    figure.savefig(path, dpi=110)
