"""The flags that several commands share: the server, and the request."""

import functools
import json
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

import tandem
from tandem.cluster.cli.flags import flagged, takes_flags_of
from tandem.workers.errors import InvalidRequest, quote
from tandem.workers.request import Request

Client: TypeAlias = "tandem.Client"  # quoted, so that gRPC is imported only when a command connects
AsyncClient: TypeAlias = "tandem.AsyncClient"
System = Annotated[str | None, typer.Option(help="A system message.")]
Color = Annotated[bool, typer.Option("--color", help="Colour each token: accepted green, recovered red, bonus blue.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Leave out the figures on standard error.")]
Model = Annotated[str | None, typer.Option(help="One of the server's models.", metavar="NAME")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _server(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Server", **more)


def connect(
    server: Annotated[
        str, _server("Its gRPC host and port, or several with commas between them.", "--server", envvar="TANDEM_SERVER")
    ] = "127.0.0.1:50051",
    api_key: Annotated[str | None, _server("Its API key.", envvar="TANDEM_API_KEY")] = None,
    timeout: Annotated[float | None, _server("Seconds that one request may take.", min=0.001, max=1e8)] = None,
    tls: Annotated[bool, _server("Connect with TLS.", "--tls")] = False,
    tls_ca: Annotated[Path | None, _server("Connect with TLS, and trust this certificate.")] = None,
) -> Client:
    return tandem.Client(server, api_key=api_key, timeout=timeout, tls=tls_ca or tls)


@functools.wraps(connect)
def connect_async(server: str, tls: bool, tls_ca: Path | None, **others: Any) -> AsyncClient:
    return tandem.AsyncClient(server, tls=tls_ca or tls, **others)


@takes_flags_of(Request)
def request_options(**options: Any) -> dict[str, Any]:
    """The flags that were given, as `Options`. The keys of a batch's results hash this, so its form is fixed."""
    for name, _, flag in flagged(Request):
        if isinstance(options[name], str) and str(flag.metavar).endswith("@FILE"):
            options[name] = _text_or_file(options[name])
    options["processors"] = [_processor(entry) for entry in options["processors"] or ()]
    biases = [_bias(entry) for entry in options["logit_bias"] or ()]
    options["logit_bias"] = dict(biases)
    if twice := [token_id for token_id, bias in biases if repr(options["logit_bias"][token_id]) != repr(bias)]:
        raise InvalidRequest(f"--logit-bias: token {twice[0]} was given two biases: keep one")
    options["tools"] = [tool for entry in options["tools"] or () for tool in _tools(entry)]
    given = {name: value for name, value in options.items() if value not in (None, [], {})}
    return {
        name: value for name, value in given.items() if value is not False or Request.model_fields[name].default is None
    }


def _text_or_file(value: str) -> str:
    if not value.startswith("@"):
        return value
    try:
        return Path(value[1:]).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise InvalidRequest(f"cannot read {quote(value[1:])}: {cause}") from None


def _tools(entry: str) -> list[Any]:
    try:
        tools = json.loads(_text_or_file(entry))
    except (ValueError, RecursionError):
        raise InvalidRequest(
            f'must be JSON, like \'{{"name": "now"}}\', or @FILE (got {quote(entry)})', "--tool"
        ) from None
    return tools if isinstance(tools, list) else [tools]


def _processor(entry: str) -> dict[str, str]:
    name, _, params = entry.partition("=")
    try:
        json.loads(params or "{}")
    except (ValueError, RecursionError):
        raise InvalidRequest(f"--processor: must be NAME or NAME='{{\"key\": value}}' (got {quote(entry)})") from None
    return {"name": name, "params_json": params}


def _bias(entry: str) -> tuple[int, float]:
    token_id, _, bias = entry.partition("=")
    try:
        return int(token_id), float(bias)
    except ValueError:
        raise InvalidRequest(f"--logit-bias: must be ID=BIAS, like 42=-5 (got {quote(entry)})") from None
