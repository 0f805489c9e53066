"""The YAML file of settings. Values stay text, so each is read by its setting's type and not by YAML's rules."""

import os
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_origin

import yaml
from pydantic.fields import FieldInfo

from tandem.cluster.model_settings import ModelSettings
from tandem.workers.errors import StartupError, quote
from tandem.workers.fields import plain_type

_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


class _Fault(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def read_settings(path: Path, known: Mapping[str, FieldInfo]) -> dict[str, Any]:
    """The file's settings by name. A key may have hyphens, as its flag has; one with no value is left out."""
    try:
        content = Path(os.path.expanduser(path)).read_bytes()
        if not content.strip():
            raise StartupError(f"config file {path} is empty: write at least a comment in it, or leave it out")
        root = yaml.compose(content, yaml.SafeLoader)
        values = {} if root is None or root.tag == _NULL else _settings(root, known)
        return {name: value for name, value in values.items() if value is not None}
    except OSError as error:
        raise StartupError(f"config file {path} cannot be read: {error.strerror}") from None
    except _Fault as fault:
        raise StartupError(f"{path}, {fault}") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold the API key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "\N{NO-BREAK SPACE}".encode() in content:
            problem += " (the file holds a no-break space: type a plain one)"
        elif error.context == "while scanning an alias":
            problem += " (write a * in quotes)"
        raise StartupError(f"{path}, line {line}: not valid YAML: {problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise StartupError(f"{path} is not YAML text: save it as UTF-8") from None


def _settings(root: yaml.Node, known: Mapping[str, FieldInfo], outer: Collection[str] = ()) -> dict[str, Any]:
    """`outer` are the settings of the whole file, when `root` is one of its models."""
    values: dict[str, Any] = {}
    for key, value in _entries(root):
        name = key.value.strip().lower().replace("-", "_")
        if name in outer and name not in known:
            raise _Fault(key, f"{name} is not a setting of one model: move it to the top level")
        if name not in known:
            [nearest] = get_close_matches(name, known, n=1, cutoff=0)
            raise _Fault(key, f"{quote(key.value)} is not a setting: did you mean {nearest!r}?")
        if name in values:
            raise _Fault(key, f"{name} is set twice: keep one")
        if name == "api_key" and not value.value:  # as a template leaves it when its secret is missing
            raise _Fault(key, "api_key has no value: give it one, or remove the line to serve without a key")
        if name == "models":
            values[name] = _models(key, value, known)
        elif value.tag == _NULL:
            values[name] = None
        elif get_origin(known[name].annotation) is dict:
            values[name] = {entry.value: _text(entry, text) for entry, text in _entries(value)}
        elif isinstance(value, yaml.SequenceNode) and get_origin(plain_type(known[name].annotation)) is list:
            values[name] = [_text(key, item) for item in value.value]
        else:
            values[name] = _text(key, value)
    return values


def _models(key: yaml.Node, node: yaml.Node, outer: Collection[str]) -> dict[str, dict[str, Any]]:
    """Each model's own settings. One with no value is kept, as None: it sets the top level's value aside."""
    if not (isinstance(node, yaml.MappingNode) and node.value):
        raise _Fault(key, "models takes an indented line for each model, like 'chat: {model: ID_OR_PATH}'")
    models: dict[str, dict[str, Any]] = {}
    for name, entry in _entries(node):
        if entry.tag == _NULL:
            raise _Fault(name, f"{quote(name.value)} has no settings: indent them below it, starting with 'model:'")
        if not isinstance(entry, yaml.ScalarNode):
            models[name.value] = _settings(entry, ModelSettings.model_fields, outer)
        elif name.value.lower().replace("-", "_") in outer:  # a line that lacks its indentation
            raise _Fault(name, f"{name.value} is a setting: indent it below the name of its model")
        else:
            models[name.value] = {"model": _text(name, entry)}
    return models


def _entries(node: yaml.Node) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    """A mapping's own, and then those that `<<: *anchor` adds."""
    if not isinstance(node, yaml.MappingNode):
        raise _Fault(node, "expected lines of the form 'name: value'")
    seen: set[str] = set()
    merged: list[yaml.Node] = []
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _Fault(key, "expected a plain name before the colon")
        if key.value in seen:
            raise _Fault(key, f"{quote(key.value)} is set twice: keep one")
        seen.add(key.value)
        if key.tag == _MERGE:
            merged = value.value if isinstance(value, yaml.SequenceNode) else [value]
        else:
            yield key, value
    for key, value in (entry for source in merged for entry in _entries(source)):
        if key.value not in seen:
            seen.add(key.value)
            yield key, value


def _text(key: yaml.Node, value: yaml.Node) -> str:
    if not isinstance(value, yaml.ScalarNode):
        raise _Fault(key, f"{quote(key.value)} takes one value, not a list or a mapping")
    return str(value.value).strip()
