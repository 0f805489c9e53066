"""`tandem generate`."""

import sys
from typing import Annotated, Any

import typer

from tandem.cluster.cli.flags import flags
from tandem.cluster.cli.options import Client, Color, Quiet, System, connect, request_options
from tandem.cluster.cli.terminal import as_json, show
from tandem.workers.errors import InvalidRequest


@flags(options=request_options, client=connect)
def generate(
    prompt: Annotated[str | None, typer.Argument(help="What to ask. Left out, or -: standard input.")] = None,
    system: System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    n: Annotated[int, typer.Option("--n", "-n", help="How many answers.")] = 1,
    logprobs: Annotated[int | None, typer.Option(help="With --json: alternatives for each token.")] = None,
    prompt_logprobs: Annotated[int | None, typer.Option(help="With --json: the same for the prompt.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON, at the end.")] = False,
    color: Color = False,
    quiet: Quiet = False,
    *,
    options: dict[str, Any],
    client: Client,
) -> None:
    """Stream one answer from a running server."""
    for clash, message in (
        (raw and system is not None, "--system needs the chat template, which --raw leaves out"),
        (json and color, "--color paints text; --json lists each token's origin already"),
        (logprobs is not None and not json, "--logprobs are only shown by --json"),
        (prompt_logprobs is not None and not json, "--prompt-logprobs are only shown by --json"),
    ):
        if clash:
            raise InvalidRequest(message)
    text = _read_prompt(prompt)
    source = text if raw else [*system_messages(system), {"role": "user", "content": text}]
    options |= {"n": n, "logprobs": 0 if color else logprobs}  # logprobs bring the bytes of each token
    options["prompt_logprobs"] = prompt_logprobs
    try:
        if json:
            print(as_json(client.generate(source, **options).to_dict()))
        else:
            show(client.stream(source, **options), color=color, stats=not quiet)
    except InvalidRequest as error:
        raise InvalidRequest(str(error).replace("send a prompt instead", "add --raw")) from None


def system_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _read_prompt(prompt: str | None) -> str:
    if prompt is None and sys.stdin.isatty():
        raise InvalidRequest('give a prompt, as in: tandem generate "Why is the sky blue?"')
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if prompt is None or prompt == "-" else prompt
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"standard input is not UTF-8 (at byte {error.start})") from None
    if not text:
        raise InvalidRequest("the prompt is empty")
    return text
