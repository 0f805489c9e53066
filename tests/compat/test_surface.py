import json
from dataclasses import dataclass

import pytest
import typer

from tests.compat.surface import (
    SNAPSHOT,
    broken,
    command_surface,
    exposition_of,
    metric_surface,
    proto_file,
    proto_surface,
    python_surface,
    surface,
)

RELEASED = json.loads(SNAPSHOT.read_text())
METRICS = {name: value for name, value in RELEASED.items() if name.startswith("metric ")}


def test_no_released_field_flag_default_or_name_is_changed_or_removed():
    kinds = {"proto", "rpc", "command", "setting", "default", "processor", "http", "python", "module", "metric"}
    assert {name.split()[0] for name in RELEASED} == kinds
    assert broken(RELEASED, surface() | METRICS) == []


def test_every_released_metric_keeps_its_name_type_and_labels(smol_server):
    assert broken(METRICS, dict(metric_surface(exposition_of(smol_server)))) == []


@pytest.mark.parametrize("change", [{"name": "text"}, {"number": 99}, {"type": 12}, {"proto3_optional": False}])
def test_a_changed_proto_field_is_caught(change):
    file = proto_file()
    [request] = [message for message in file.message_type if message.name == "GenerateRequest"]
    [prompt] = [field for field in request.field if field.name == "prompt"]
    for attribute, value in change.items():
        setattr(prompt, attribute, value)
    [fault] = broken(dict(proto_surface(proto_file())), dict(proto_surface(file)))
    assert "GenerateRequest.prompt: was optional string = 2" in fault


def test_a_flag_may_be_added_but_not_removed_required_or_given_another_default():
    def flags(command):
        app = typer.Typer(add_completion=False)
        app.callback()(lambda: None)
        app.command("go")(command)
        return dict(command_surface(app))

    released = flags(lambda port=1: None)
    assert not broken(released, flags(lambda port=1, host="a": None))
    for changed in (lambda: None, lambda port=2: None, lambda host, port=1: None):
        assert broken(released, flags(changed))


def test_a_python_parameter_may_be_appended_but_not_renamed_moved_or_required():
    def names(**fields):
        defaults = {name: value for name, value in fields.items() if value is not ...}
        kind = dataclass(type("Piece", (), {"__annotations__": dict.fromkeys(fields, int), **defaults}))
        return dict(python_surface("Piece", kind))

    released = names(a=..., b=0)
    assert not broken(released, names(a=..., b=0, c=0))
    for changed in (names(a=..., c=0), names(a=..., c=0, b=0), names(a=..., b=...), {}):
        assert broken(released, changed)
