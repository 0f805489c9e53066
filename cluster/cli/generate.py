"""`tandem generate` and `tandem chat`."""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tandem.cluster.cli.options import connect, flags, request_options
from tandem.cluster.cli.terminal import as_json, complain, show
from tandem.workers.errors import InvalidRequest, RequestError

if TYPE_CHECKING:
    from tandem.cluster.client.remote import Client

System = Annotated[str | None, typer.Option(help="A system message.")]
Color = Annotated[bool, typer.Option("--color", help="Colour each token: accepted green, recovered red, bonus blue.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Leave out the figures on standard error.")]


@flags(options=request_options, client=connect)
def generate(
    prompt: Annotated[str | None, typer.Argument(help="What to ask. Left out, or -: standard input.")] = None,
    system: System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    n: Annotated[int, typer.Option("--n", "-n", help="How many answers.")] = 1,
    logprobs: Annotated[int | None, typer.Option(help="With --json: alternatives for each token.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON, at the end.")] = False,
    color: Color = False,
    quiet: Quiet = False,
    *,
    options: dict[str, Any],
    client: "Client",
) -> None:
    """Stream one answer from a running server."""
    for clash, message in (
        (raw and system is not None, "--system needs the chat template, which --raw leaves out"),
        (json and color, "--color paints text; --json lists each token's origin already"),
        (logprobs is not None and not json, "--logprobs are only shown by --json"),
    ):
        if clash:
            raise InvalidRequest(message)
    text = _read_prompt(prompt)
    source = text if raw else [*_opening(system), {"role": "user", "content": text}]
    options |= {"n": n, "logprobs": 0 if color else logprobs}  # logprobs bring the bytes of each token
    try:
        if json:
            print(as_json(client.generate(source, **options).to_dict()))
        else:
            show(client.stream(source, **options), color=color, stats=not quiet)
    except InvalidRequest as error:
        raise InvalidRequest(str(error).replace("send a prompt instead", "add --raw")) from None


@flags(options=request_options, client=connect)
def chat(
    system: System = None, color: Color = False, quiet: Quiet = False, *, options: dict[str, Any], client: "Client"
) -> None:
    """Talk with a running server. Ctrl-C stops an answer, /clear starts afresh, /exit or Ctrl-D leaves."""
    model, interactive = client.status().model, sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives input() a history and line editing
        print(f"Talking with {model!r}. /clear starts afresh, /exit leaves.", file=sys.stderr)
    messages = _opening(system)
    options["logprobs"] = 0 if color else None
    while (line := _next_line("> " if interactive else "")) != "/exit":
        if line == "/clear":
            messages = _opening(system)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                answer = show(client.stream(asked, **options), color=color, stats=not quiet)
                messages = [*asked, {"role": "assistant", "content": answer.text}]
            except (KeyboardInterrupt, RequestError) as error:
                if not interactive:
                    raise
                if isinstance(error, RequestError):
                    complain(error)


def _opening(system: str | None) -> list[dict[str, str]]:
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


def _next_line(sign: str) -> str:
    try:
        return input(sign).strip()
    except EOFError:
        return "/exit"
    except UnicodeDecodeError:
        raise InvalidRequest("standard input is not UTF-8") from None
