"""`tandem processors`."""

import textwrap
from collections.abc import Iterable
from dataclasses import asdict
from json import dumps
from typing import Annotated, Any

import typer

from tandem.cluster.cli.flags import flags
from tandem.cluster.cli.options import Client, Json, Model, connect
from tandem.cluster.cli.terminal import as_json, as_text
from tandem.workers.errors import InvalidRequest, quote


@flags(client=connect)
def processors(
    name: Annotated[str | None, typer.Argument(help="Show this one's whole JSON schema.")] = None,
    json: Json = False,
    model: Model = None,
    *,
    client: Client,
) -> None:
    """List the logits processors that a request may name, with their parameters."""
    known = client.processors(model)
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
