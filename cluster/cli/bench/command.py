"""`tandem bench`."""

import sys
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import typer

from tandem.cluster.cli.flags import flags
from tandem.cluster.cli.options import Client, connect, request_options
from tandem.cluster.cli.terminal import as_json
from tandem.workers.errors import TandemError, quote

DEFAULT_TOKENS = 64
PLOT_TYPES = (".png", ".svg", ".pdf")


@flags(client=connect, given=request_options)
def bench(
    prompts: Annotated[
        Path | None, typer.Argument(help='JSON Lines of {"prompt": ..., "task": ...}. Unset: six of our own.')
    ] = None,
    streams: Annotated[int, typer.Option(min=1, max=1024, help="Requests open at once.")] = 1,
    count: Annotated[
        int | None,
        typer.Option(min=1, max=10**6, help="Requests; the prompts repeat. Unset: each once, or one a stream."),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Send prompts without the chat template.")] = False,
    transformers: Annotated[
        bool, typer.Option("--transformers", help="Take turns with transformers' generate, run on this machine.")
    ] = False,
    json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the figures in this .png, .svg or .pdf file.")] = None,
    *,
    client: Client,
    given: dict[str, Any],
) -> None:
    """Measure a running server's latency and throughput. Answers are greedy and 64 tokens at most, unless set."""
    from tandem.cluster.cli.bench import timing as timer
    from tandem.cluster.cli.bench.prompts import load_prompts
    from tandem.cluster.cli.bench.report import Report

    _check(plot, transformers, streams, given)
    options = {"temperature": 0, "max_tokens": DEFAULT_TOKENS, **given}
    listed = load_prompts(prompts, raw=raw)
    work = list(islice(cycle(listed), count or max(len(listed), streams)))
    model = given.get("model")
    status, ours = client.status(model), timer.timed(client, **options)
    client.generate("Hello", model=model, max_tokens=4)  # so that no timed request includes the connection
    print(f"Timing {len(work)} requests...", file=sys.stderr)
    peers = {}
    if transformers:
        from tandem.cluster.cli.bench.transformers_peer import Transformers

        peer = Transformers(status.models[0].source, options["max_tokens"])
        turns = [(ours(prompt), peer(prompt)) for prompt in work]
        timings, peers = [turn[0] for turn in turns], {peer.name: timer.summarize([turn[1] for turn in turns])}
    else:
        timings = timer.run(ours, work, streams)
    report = Report(status.model, status.draft, streams, timer.by_task(timings), timer.summarize(timings), peers)
    if json:
        print(as_json(report.to_dict()))
    else:
        report.print()
    if plot:
        try:
            report.plot(plot)
        except OSError as error:
            raise TandemError(f"cannot write {quote(str(plot))}: {error.strerror}") from None


def _check(plot: Path | None, transformers: bool, streams: int, given: dict[str, Any]) -> None:
    """Refuse before the run what would otherwise fail only after it."""
    if plot and (plot.suffix.lower() not in PLOT_TYPES or not plot.parent.is_dir()):
        raise TandemError(
            f"--plot: must be a {', '.join(PLOT_TYPES)} file in a folder that exists (got {quote(str(plot))})"
        )
    if plot and not find_spec("matplotlib"):
        raise TandemError("--plot needs matplotlib: pip install matplotlib")
    unmatched = sorted(
        name
        for name in given.keys() - {"model", "max_tokens", "draft_tokens"}
        if (name, given[name]) != ("temperature", 0)
    )
    if transformers and (streams > 1 or unmatched):
        raise TandemError(
            f"--transformers compares one plain greedy stream: leave out {', '.join(unmatched) or 'streams'}"
        )
