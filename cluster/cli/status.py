"""`tandem status` and `tandem processors`."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tandem.cluster.cli.options import connect, flags
from tandem.cluster.cli.terminal import as_json, as_text
from tandem.workers.errors import InvalidRequest, quote

if TYPE_CHECKING:
    from tandem.cluster.client.remote import Client

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@flags(client=connect)
def status(json: Json = False, *, client: "Client") -> None:
    """Show a running server's model, queue and workers."""
    from google.protobuf.json_format import MessageToDict

    reply = client.status()
    if json:
        fields = MessageToDict(reply, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        print(as_json(fields))
        return
    print(as_text(f"model {reply.model}, draft {reply.draft or 'none'}, context {reply.max_context}"))
    ready = sum(worker.ready for worker in reply.workers)
    print(f"{ready} of {len(reply.workers)} workers ready, {reply.queued_requests} requests queued\n")
    rows = [
        (w.worker_id, w.state, w.host, w.pid, w.device, w.running_requests, f"{w.used_blocks}/{w.total_blocks}")
        for w in reply.workers
    ]
    _print_table(("WORKER", "STATE", "HOST", "PID", "DEVICE", "RUNNING", "KV BLOCKS"), rows)
    for worker in reply.workers:
        if worker.detail:
            print(as_text(f"{worker.worker_id}: {worker.detail}"))


@flags(client=connect)
def processors(
    name: Annotated[str | None, typer.Argument(help="Show this one's whole JSON schema.")] = None,
    json: Json = False,
    *,
    client: "Client",
) -> None:
    """List the logits processors that a request may name, with their parameters."""
    from json import dumps

    known = client.processors()
    chosen = [info for info in known if name in (None, info.name)]
    if name is not None and not chosen:
        raise InvalidRequest(f"no processor is named {quote(name)}; there are {', '.join(p.name for p in known)}")
    if json:
        print(as_json([asdict(info) for info in chosen]))
        return
    for info in chosen:
        print(as_text(info.name), as_text(textwrap.indent(info.description, "  ")), sep="\n")
        body = dumps(info.params_schema, indent=2) if name else "\n".join(_parameters(info.params_schema))
        print(as_text(textwrap.indent(body, "    ")), end="\n\n")


def _parameters(schema: dict[str, Any]) -> Iterable[str]:
    for name, field in schema.get("properties", {}).items():
        default = f" = {as_json(field['default'])}" if "default" in field else ""
        note = " (required)" if name in schema.get("required", ()) else default
        yield f"{name}: {_type(field)}{note}  {field.get('description', '')}".rstrip()


def _type(field: dict[str, Any]) -> str:
    if "enum" in field:
        return " | ".join(map(as_json, field["enum"]))
    if "anyOf" in field:
        return " | ".join(map(_type, field["anyOf"]))
    if isinstance(field.get("items"), dict):
        return f"list[{_type(field['items'])}]"
    return str(field.get("type") or field.get("$ref", "any").rpartition("/")[2])


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns that are never cut or wrapped, so that `grep` and `awk` can read them too."""
    lines = [header, *([as_text(str(cell)) or "-" for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
