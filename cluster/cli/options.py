"""The groups of flags that several commands share: where the server is, and what to ask of it."""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tandem.workers.errors import InvalidRequest, quote

if TYPE_CHECKING:
    from tandem.cluster.client.remote import AsyncClient, Client

Command = Callable[..., None]


def flags(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Give a command the flags of each group, and pass it what the group's function makes of them."""

    def decorate(command: Command) -> Command:
        shared = {name: inspect.signature(group).parameters for name, group in groups.items()}

        @functools.wraps(command)
        def run(**values: Any) -> None:
            made = {name: groups[name](**{flag: values.pop(flag) for flag in shared[name]}) for name in groups}
            command(**values, **made)

        own = [each for each in inspect.signature(command).parameters.values() if each.name not in groups]
        merged = [*own, *(each for group in shared.values() for each in group.values())]
        run.__signature__ = inspect.Signature(merged)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in merged}
        return run

    return decorate


def _option(panel: str) -> Callable[..., Any]:
    return lambda text, *names, **more: typer.Option(*names, help=text, rich_help_panel=panel, **more)


_server, _stops, _sampling, _rules, _speculation = map(
    _option, ("Server", "Where to stop", "Sampling", "Rules", "Speculation")
)


def connect(
    server: Annotated[str, _server("Its gRPC host and port.", "--server", envvar="TANDEM_SERVER")] = "127.0.0.1:50051",
    api_key: Annotated[str | None, _server("Its API key.", envvar="TANDEM_API_KEY")] = None,
    timeout: Annotated[float | None, _server("Seconds that one request may take.", min=0.001, max=1e8)] = None,
    tls: Annotated[bool, _server("Connect with TLS.", "--tls")] = False,
    tls_ca: Annotated[Path | None, _server("Connect with TLS, and trust this certificate.")] = None,
) -> "Client":
    from tandem.cluster.client.remote import Client

    return Client(server, api_key=api_key, timeout=timeout, tls=tls_ca or tls)


@functools.wraps(connect)
def connect_async(server: str, tls: bool, tls_ca: Path | None, **others: Any) -> "AsyncClient":
    from tandem.cluster.client.remote import AsyncClient

    return AsyncClient(server, tls=tls_ca or tls, **others)


def request_options(
    max_tokens: Annotated[int | None, _stops("Most tokens. Unset: until the end token or the context's end.")] = None,
    min_tokens: Annotated[int | None, _stops("Fewest tokens.")] = None,
    stop: Annotated[list[str] | None, _stops("End before this text. Repeatable.")] = None,
    stop_token_id: Annotated[list[int] | None, _stops("A further end token. Repeatable.")] = None,
    ignore_eos: Annotated[bool, _stops("Go on past the end token.", "--ignore-eos")] = False,
    temperature: Annotated[float | None, _sampling("0 is greedy. Unset: the model's.", "--temperature", "-t")] = None,
    top_k: Annotated[int | None, _sampling("Keep this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens up to this mass.")] = None,
    min_p: Annotated[float | None, _sampling("Drop tokens below this share of the likeliest.")] = None,
    seed: Annotated[int | None, _sampling("Fix the answer's tokens.")] = None,
    repetition_penalty: Annotated[float | None, _sampling("Over prompt and answer; 1 is off.")] = None,
    frequency_penalty: Annotated[float | None, _sampling("For each time a token was in the answer.")] = None,
    presence_penalty: Annotated[float | None, _sampling("For a token that was in the answer.")] = None,
    logit_bias: Annotated[list[str] | None, _rules("Add to a token's logit. Repeatable.", metavar="ID=BIAS")] = None,
    bad_word: Annotated[list[str] | None, _rules("Ban a word or a phrase. Repeatable.")] = None,
    allowed_token_id: Annotated[list[int] | None, _rules("Allow only these tokens. Repeatable.")] = None,
    json_schema: Annotated[str | None, _rules("Answer in JSON of this schema.", metavar="JSON|@FILE")] = None,
    regex: Annotated[str | None, _rules("Answer with a match of this expression.")] = None,
    grammar: Annotated[str | None, _rules("Answer in this Lark or GBNF grammar.", metavar="TEXT|@FILE")] = None,
    allowed_text: Annotated[list[str] | None, _rules("Answer with one of these texts. Repeatable.")] = None,
    processor: Annotated[
        list[str] | None, _rules("One of `tandem processors`. Repeatable.", "--processor", "-p", metavar="NAME[=JSON]")
    ] = None,
    draft_tokens: Annotated[int | None, _speculation("Most proposals a step; 0 is off. Unset: adaptive.")] = None,
    prediction: Annotated[str | None, _speculation("What the answer should resemble.", metavar="TEXT|@FILE")] = None,
) -> dict[str, Any]:
    """The flags as `Options`. A repeatable flag is named in the singular."""
    options = dict(locals())
    for name in ("stop_token_id", "bad_word", "allowed_token_id", "allowed_text"):
        options[f"{name}s"] = options.pop(name)
    for name in ("json_schema", "grammar", "prediction"):
        options[name] = options[name] and _text_or_file(options[name])
    options["processors"] = [_processor(entry) for entry in options.pop("processor") or ()]
    options["logit_bias"] = dict(_bias(entry) for entry in logit_bias or ())
    return options


def _text_or_file(value: str) -> str:
    if not value.startswith("@"):
        return value
    try:
        return Path(value[1:]).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise InvalidRequest(f"cannot read {quote(value[1:])}: {cause}") from None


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
