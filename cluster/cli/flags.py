"""Gives a command its flags: from a function's parameters, or from the fields of a pydantic class."""

import functools
from collections.abc import Callable, Iterator
from copy import copy
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer.core import TyperCommand, TyperOption

from tandem.workers.errors import TandemError, quote
from tandem.workers.fields import Flag, plain_type

Command = Callable[..., None]
SECRETS = ("api_key",)  # no message holds their values


class StrictCommand(TyperCommand):
    """Refuses a flag that takes one value and is given two. The parser would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        probe = copy(self)
        probe.params = list(map(copy, self.params))
        singles = [p for p in probe.params if isinstance(p, TyperOption) and not (p.multiple or p.is_flag or p.count)]
        for option in singles:
            option.multiple = True
        given, _, _ = probe.make_parser(ctx).parse_args(list(args))
        for option in singles:
            values = given.get(str(option.name))
            if isinstance(values, list) and len(values := list(dict.fromkeys(values))) > 1:
                shown = "" if option.name in SECRETS else f" ({quote(values[0])} and {quote(values[1])})"
                raise TandemError(f"{max(option.opts, key=len)} takes one value, and was given two{shown}: keep one")
        return super().parse_args(ctx, args)


def flags(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Give a command the flags of each group, and pass it what the group's function makes of them."""

    def decorate(command: Command) -> Command:
        shared = {name: signature(group).parameters for name, group in groups.items()}

        @functools.wraps(command)
        def run(**values: Any) -> None:
            made = {name: groups[name](**{flag: values.pop(flag) for flag in shared[name]}) for name in groups}
            command(**values, **made)

        own = [each for each in signature(command).parameters.values() if each.name not in groups]
        merged = [*own, *(each for group in shared.values() for each in group.values())]
        run.__signature__ = Signature(merged)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in merged}
        return run

    return decorate


def flagged(model: type[BaseModel]) -> Iterator[tuple[str, FieldInfo, Flag]]:
    for name, field in model.model_fields.items():
        yield from ((name, field, flag) for flag in field.metadata if isinstance(flag, Flag))


def takes_flags_of(model: type[BaseModel]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a group of a function of `**values`. It gets each flag by its field's name: None or False if not given."""

    def decorate(group: Any) -> Any:
        group.__signature__ = Signature([_parameter(*each) for each in flagged(model)])
        return group

    return decorate


def _parameter(name: str, field: FieldInfo, flag: Flag) -> Parameter:
    """The parser converts only numbers and paths. The class checks the rest, with one message for every source."""
    kind, long_name, text = plain_type(field.annotation), name.replace("_", "-"), str(field.description)
    if get_origin(kind) in (list, dict):
        long_name = long_name.removesuffix("s") if get_origin(kind) is list else long_name
        kind, text = kind if get_args(kind) in ((int,), (float,)) else list[str], f"{text} Repeatable."
    elif kind not in (int, float, bool, Path):
        kind = str
    if field.default and "Default:" not in text:
        text += f" Default: {str(field.default).removesuffix('.0')}."
    names = flag.names or [f"--{long_name}"]
    option = typer.Option(*names, help=text, metavar=flag.metavar, rich_help_panel=flag.panel, show_default=False)
    default = False if kind is bool and "/" not in names[0] else None  # --x/--no-x has three states
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=Annotated[kind, option])
