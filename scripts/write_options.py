"""Prints `tandem.Options`, as it follows from `Request`. A type checker cannot read a class built at run time."""

from typing import get_origin

from tandem.workers.fields import plain_type
from tandem.workers.request import INPUTS, Request

HEAD = '''"""Generated from `Request` by `make protos`. Do not edit."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from pydantic import BaseModel

from tandem.workers.request import Tool


class Options(TypedDict, total=False):
    """The fields of a request, as `inference.proto` defines them. `None` leaves a field unset."""

'''
# The fields of which `parse_request` takes further forms.
WIDER = {
    "stop": "str | Sequence[str]",
    "tools": "Sequence[Tool | Mapping[str, Any]]",
    "chat_template_kwargs": "str | Mapping[str, Any]",
    "json_schema": "str | Mapping[str, Any]",
    "processors": "Mapping[str, Mapping[str, Any] | BaseModel] | Sequence[str | Mapping[str, Any]]",
}


def type_text(annotation: object) -> str:
    kind = plain_type(annotation)
    return str(kind).replace("list[", "Sequence[").replace("dict[", "Mapping[") if get_origin(kind) else kind.__name__


def source() -> str:
    types = {name: WIDER.get(name) or type_text(field.annotation) for name, field in Request.model_fields.items()}
    return HEAD + "".join(f"    {name}: {text} | None\n" for name, text in types.items() if name not in INPUTS)


if __name__ == "__main__":
    print(source(), end="")
