"""All that users may depend on, as a flat table. `python -m tests.compat.surface` adds what is new to the snapshot.

An entry of the snapshot is a promise. The command never changes or removes one.
"""

import enum
import inspect
import json
import sys
import tempfile
import urllib.request
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel
from typer.main import get_command

import tandem
from tandem.protos import inference_pb2

SNAPSHOT = Path(__file__).with_name("released.json")
NEVER_BUILT_BY_USERS = (tandem.Engine, tandem.Stream, tandem.AsyncStream)
# The names that deployment files, scripts and the manual take from each module.
MODULES = {
    "tandem.protos.inference_pb2": ["GenerateRequest"],
    "tandem.protos.inference_pb2_grpc": ["InferenceStub"],
    "tandem.cluster.cli": ["app", "main"],
    "tandem.cluster.private_ray": ["PrivateRay"],
    "tandem.workers.engine": ["SpeculativeEngine"],
}


def proto_surface(file):
    for message in file.message_type:
        yield f"proto {file.package}.{message.name}", "message"
        for field in message.field:
            label = "repeated " if field.label == field.LABEL_REPEATED else "optional " * field.proto3_optional
            yield f"proto {file.package}.{message.name}.{field.name}", f"{label}{_type(field)} = {field.number}"
        for entry in message.nested_type:
            yield f"proto {file.package}.{message.name}.{entry.name}", ", ".join(map(_type, entry.field))
    for kind in file.enum_type:
        for value in kind.value:
            yield f"proto {file.package}.{kind.name}.{value.name}", str(value.number)
    for service in file.service:
        for rpc in service.method:
            ends = (
                "stream " * rpc.client_streaming + rpc.input_type,
                "stream " * rpc.server_streaming + rpc.output_type,
            )
            yield f"rpc {file.package}.{service.name}.{rpc.name}", " -> ".join(ends)


def _type(field):
    return field.type_name or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()


def command_surface(app):
    root = get_command(app)
    for name, command in {"": root, **root.commands}.items():
        title = f"command tandem {name}".strip()
        yield title, f"requires {[each.name for each in command.params if each.required]}"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for place in range(len(arguments)):
            yield f"{title} argument {place}", arguments[place].name
        for option in command.params:
            if option not in arguments:
                kind = "switch" if option.is_flag else "repeatable" if option.multiple else "value"
                for flag in (*option.opts, *option.secondary_opts):
                    yield f"{title} {flag}", f"{kind}, default {option.default!r}"
                if option.envvar:
                    yield f"{title} ${option.envvar}", option.opts[0]


def python_surface(title, thing):
    if inspect.isfunction(thing):
        yield from _signature(title, thing)
    elif not inspect.isclass(thing):
        yield title, "value"
    elif issubclass(thing, enum.Enum):
        yield from ((f"{title}.{member.name}", repr(member.value)) for member in thing)
    elif issubclass(thing, BaseModel | dict):
        names = thing.model_fields if issubclass(thing, BaseModel) else thing.__annotations__
        yield from ((f"{title}.{name}", "field") for name in names)
    else:
        yield title, "class"
        ours = [
            base for base in thing.__mro__ if base.__module__.partition(".")[0] == thing.__module__.partition(".")[0]
        ]
        yield from ((f"{title} is a {base.__name__}", "base") for base in ours if base.__name__ in tandem.__all__)
        if thing not in NEVER_BUILT_BY_USERS and any("__init__" in vars(base) for base in ours):
            yield from _signature(title, thing)
        members = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
        for name in sorted(name for name in members if not name.startswith("_") or name == "__call__"):
            member = getattr(thing, name, None)
            if inspect.isroutine(member):
                yield from _signature(f"{title}.{name}", member)
            else:
                yield f"{title}.{name}", repr(member) if name == "code" else "attribute"


def _signature(title, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    awaited = "async, " * inspect.iscoroutinefunction(function)
    yield f"{title}()", f"{awaited}requires {[each.name for each in named if each.default is each.empty]}"
    for place, each in enumerate(named):
        yield f"{title}({each.name})", "keyword" if each.kind is each.KEYWORD_ONLY else f"position {place}"


def server_surface():
    from tandem.cluster.api.http_server import make_app
    from tandem.cluster.settings import Settings
    from tandem.workers.processors.registry import Registry

    yield from ((f"setting {name}", "key") for name in Settings.model_fields)
    yield from default_surface("setting", Settings)
    yield from default_surface("request", tandem.Request)
    for info in Registry().describe():
        schema = json.loads(info.params_schema_json)
        yield f"processor {info.name}", f"requires {schema.get('required', [])}"
        yield from ((f"processor {info.name}.{name}", "parameter") for name in schema["properties"])
    for path, operations in make_app(SimpleNamespace(models=["any"], bodies=None)).openapi()["paths"].items():
        for method, operation in operations.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            yield f"http {method.upper()} {path}", f"requires {body.get('required', [])}"
            yield from ((f"http {method.upper()} {path} {name}", "field") for name in body.get("properties", ()))


def default_surface(kind, model):
    for name, field in model.model_fields.items():
        yield f"default {kind} {name}", repr(field.default)


def module_surface():
    for path, names in MODULES.items():
        yield from ((f"module {path}:{name}", "name") for name in names if hasattr(import_module(path), name))
    limits = vars(import_module("tandem.workers.limits"))
    yield from ((f"module tandem.workers.limits:{name}", "name") for name in limits if name.startswith("MAX_"))


def metric_surface(exposition):
    for family in text_string_to_metric_families(exposition):
        if family.name.startswith("tandem_") and not family.name.endswith("_created"):
            labels = sorted({label for sample in family.samples for label in sample.labels})
            yield f"metric {family.name}", f"{family.type}, labels {labels}"


def exposition_of(server):
    """Its `/metrics`, after a request with proposals: a series by position has no labels until then."""
    with tandem.Client(server.grpc) as client:
        client.generate("1, 2,", max_tokens=8, regex="(1, 2, )+", prediction="1, 2, 1, 2, ", draft_tokens=4)
    with urllib.request.urlopen(f"{server.http}/metrics") as reply:
        return reply.read().decode()


def proto_file():
    return FileDescriptorProto.FromString(inference_pb2.DESCRIPTOR.serialized_pb)


def surface():
    from tandem.cluster.cli import app

    table = dict((*proto_surface(proto_file()), *command_surface(app), *server_surface(), *module_surface()))
    for module in map(import_module, ("tandem", "tandem.adapters", "tandem.testing")):
        for name in module.__all__:
            table.update(python_surface(f"python {module.__name__}.{name}", getattr(module, name)))
    return table


def broken(released, current):
    """One line for each promise that no longer holds."""
    changed = (name for name in released if current.get(name) != released[name])
    return [f"{name}: was {released[name]}, is {current.get(name, 'gone')}" for name in changed]


if __name__ == "__main__":
    from benchmarks.support.server import Server
    from tandem.testing.tiny_model import write_tiny_model

    with tempfile.TemporaryDirectory() as folder, Server("--model", write_tiny_model(Path(folder))) as server:
        released, current = json.loads(SNAPSHOT.read_text()), surface() | dict(metric_surface(exposition_of(server)))
    if faults := broken(released, current):
        sys.exit("\n".join(["These were released, and must stay as they are:", *faults]))
    SNAPSHOT.write_text(json.dumps(current, indent=0, sort_keys=True) + "\n")
    print(f"added {len(current) - len(released)} entries to {SNAPSHOT.name}")
