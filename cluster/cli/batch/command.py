"""`tandem batch`: a file of requests, run many at a time, and resumed where it stopped."""

import asyncio
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import tandem
from tandem.cluster.cli.batch.files import Line, Results, read_keys, read_lines
from tandem.cluster.cli.flags import flags
from tandem.cluster.cli.options import AsyncClient, connect_async, request_options
from tandem.cluster.cli.terminal import as_text, complain
from tandem.cluster.request_builder import build_request, parse_request
from tandem.workers.errors import InvalidRequest, Overloaded, RequestError, TandemError, Unauthenticated, Unavailable
from tandem.workers.request import Request

PAUSES = (0.5, 1, 2, 4, 8, 15)  # seconds before each new try while the server is unavailable
SHOWN_ERRORS = 5


@flags(defaults=request_options, client=connect_async)
def batch(
    file: Annotated[Path, typer.Argument(help='JSON Lines: requests like {"prompt": "Once"}, or OpenAI batch lines.')],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where results are added. Unset: FILE.results.jsonl.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="Requests in flight at once.")] = 32,
    retry_errors: Annotated[bool, typer.Option("--retry-errors", help="Run the lines that failed again.")] = False,
    *,
    defaults: dict[str, Any],
    client: AsyncClient,
) -> None:
    """Run a file of requests. Run it again to go on where it stopped. The other flags are defaults for each line."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    build_request("any", defaults)  # a fault in a flag is reported here, and not once for each line
    keys = read_keys(file, defaults)
    output = output or file.with_suffix(".results.jsonl")
    console = Console(stderr=True)
    bar = Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=console, disable=not console.is_terminal
    )
    with Results(output) as results, bar:
        had = {key for key in keys if key in results.failed and not (retry_errors and results.failed[key])}
        task, shown = bar.add_task("requests", total=len(keys), completed=len(had)), iter(range(SHOWN_ERRORS))

        def record(line: Line, outcome: dict[str, Any]) -> None:
            results.add(line, outcome)
            bar.advance(task)
            if outcome.get("error") and next(shown, None) is not None:
                complain(f"line {line.number}: {outcome['error']['message']}")

        if len(had) < len(keys):
            lines = (line for line in read_lines(file, defaults) if line.key not in had)
            has_openai = any(line.is_openai for line in read_lines(file, defaults))
            asyncio.run(
                _run(client, lines, concurrency, record, defaults.get("model"), defaults if has_openai else None)
            )
    failed = sum(results.failed.get(key, False) for key in keys)
    summary = f"{len(keys) - failed} answered, {failed} failed ({len(had)} from an earlier run): see {output}"
    print(as_text(summary), file=sys.stderr)
    raise typer.Exit(1 if failed else 0)


async def _run(
    client: AsyncClient,
    lines: Iterator[Line],
    concurrency: int,
    record: Callable[[Line, dict[str, Any]], None],
    model: str | None = None,
    openai_defaults: dict[str, Any] | None = None,
) -> None:
    """`openai_defaults` is None unless the file has OpenAI's lines. Then a line that cannot be read counts as one."""

    async def work() -> None:
        for line in lines:
            if openai_defaults is not None and (line.is_openai or line.fault):
                from tandem.cluster.cli.batch import openai_lines  # imported late: it loads the HTTP API

                record(line, await openai_lines.outcome(line, openai_defaults, default_model, partial(_send, client)))
            else:
                record(line, await _outcome(client, line))

    async with client:
        await client.processors(model)  # an absent server, a wrong key or a wrong --model is no error of a line's
        default_model = "" if openai_defaults is None else (await client.status(model)).model
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(work())
        except* TandemError as errors:
            raise errors.exceptions[0] from None


async def _outcome(client: AsyncClient, line: Line) -> dict[str, Any]:
    try:
        if line.fault:
            raise InvalidRequest(line.fault)
        return {"result": (await _send(client, parse_request(line.fields))).to_dict()}
    except (Unavailable, Unauthenticated):
        raise
    except RequestError as error:
        return {"error": {"code": error.code, "message": str(error)}}


async def _send(client: AsyncClient, request: Request) -> "tandem.Completion[None]":
    pauses = iter(PAUSES)
    while True:
        try:
            return await client.send(request)
        except Overloaded:
            await asyncio.sleep(1)
        except Unavailable as error:
            if (pause := next(pauses, None)) is None:
                raise Unavailable(f"{error}; the results so far are saved, so run this again to go on") from None
            await asyncio.sleep(pause)
