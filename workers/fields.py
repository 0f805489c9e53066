"""How a field of a request or a setting is declared once, so that its flag and its JSON form follow from it."""

from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import Field


@dataclass(frozen=True, slots=True)
class Flag:
    """Marks a field that is also a flag of the command line."""

    panel: str  # its heading in `--help`
    metavar: str | None  # one that ends in @FILE also lets the value be read from a file
    names: tuple[str, ...]  # empty: the field's name, in the singular for a list


@dataclass(frozen=True, slots=True)
class FlagGroup:
    """Call it in place of pydantic's `Field`, to declare a field together with its flag."""

    panel: str

    def __call__(self, default: Any, description: str, *names: str, metavar: str | None = None, **rules: Any) -> Any:
        field = Field(default, description=description, **rules)
        field.metadata.append(Flag(self.panel, metavar, names))
        return field


def plain_type(annotation: Any) -> Any:
    """A field's type without its limits and without `None`, and with a list for a tuple."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        return plain_type(next(each for each in arguments if each is not NoneType))
    if origin in (tuple, dict):
        return (list if origin is tuple else dict)[tuple(plain_type(each) for each in arguments if each is not ...)]
    return annotation
