import json

import pytest
import torch
from pydantic import BaseModel, ConfigDict

from tandem.workers.errors import StartupError
from tandem.workers.processors.base import LogitsProcessor
from tandem.workers.processors.registry import BUILT_INS, GROUP, Registry


class Fine(LogitsProcessor):
    """Does nothing."""

    class Params(BaseModel):
        size: int = 1

    def __call__(self, tokens, logits):
        return logits


class Opaque(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    weights: torch.Tensor


async def awaited(self, tokens, logits):
    return logits


def variant(base=Fine, **members):
    return type("Variant", (base,), members)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a package with one entry point on the path, as pip would."""

    def write(entry, source="", version="1.0"):
        (tmp_path / f"{tmp_path.name}.py").write_text(source)
        info = tmp_path / "mine-1.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: mine\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(f"[{GROUP}]\n{entry.format(module=tmp_path.name)}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return write


@pytest.mark.parametrize(
    ("cls", "fix"),
    [
        (object, "derive from that"),
        (variant(LogitsProcessor, __call__=Fine.__call__), "class Params"),
        (variant(Params=dict), "class Params"),
        (variant(LogitsProcessor, Params=Fine.Params), "add `def __call__(self, tokens, logits)`"),
        (variant(__call__=lambda self, logits: logits), "def __call__(self, tokens, logits)"),
        (variant(__call__=awaited), "def __call__(self, tokens, logits)"),
        (variant(__init__=lambda self, params: None), "def __init__(self, tokenizer, params)"),
        (variant(fork=lambda self, how: None), "def fork(self)"),
        (variant(batch=lambda instances, tokens, logits: None), "@classmethod"),
        (variant(Params=Opaque), "JSON type"),
        ({"logits_processor_class": Fine}, "parameters_model"),
        ({"logits_processor_class": lambda only: None, "parameters_model": Fine.Params}, "tokenizer, parameters"),
    ],
)
def test_a_faulty_plugin_is_refused_at_start_up_in_one_line_with_the_fix(cls, fix):
    with pytest.raises(StartupError) as refusal:
        Registry().add("mine", cls)
    assert "'mine'" in str(refusal.value) and fix in str(refusal.value) and "\n" not in str(refusal.value)


@pytest.mark.parametrize(("name", "fix"), [("dry", "taken by Tandem itself"), ("two\nlines", "rename it")])
def test_a_name_that_is_taken_or_malformed_is_refused(name, fix):
    with pytest.raises(StartupError, match=fix):
        Registry().add(name, Fine)


@pytest.mark.parametrize(
    ("path", "fix"),
    [("no_such_module:A", "install it"), ("json:Missing", "AttributeError"), ("json.loads", "module:Class")],
)
def test_a_path_in_the_config_that_cannot_be_imported_is_refused(path, fix):
    with pytest.raises(StartupError, match=fix):
        Registry.load({"mine": path})


def test_plugins_come_from_entry_points_and_from_the_config():
    registry = Registry.load({"mine": "tandem_example_plugin:Boost", "boost": "tandem_example_plugin:Boost"})
    assert registry.get("mine") is registry.get("boost")
    assert {*BUILT_INS, "thinking_budget"} < {info.name for info in registry.describe()}


def test_a_package_that_exits_on_import_is_named(install):
    install("mine = {module}:A", "raise SystemExit('no licence')")
    with pytest.raises(StartupError, match=r"package mine.*no licence"):
        Registry.load()


def test_two_packages_cannot_take_one_name(install):
    install("boost = tandem_example_plugin:ThinkingBudget")
    with pytest.raises(StartupError, match="taken by") as refusal:
        Registry.load()
    assert "package mine" in str(refusal.value) and "package tandem-example-plugin" in str(refusal.value)


def test_a_new_release_of_a_package_changes_its_fingerprint(install):
    fingerprints = []
    for version in ("1.0", "1.0", "1.1"):
        install("mine = tandem_example_plugin:Boost", version=version)
        fingerprints.append(Registry.load().fingerprints())
    assert fingerprints[0] == fingerprints[1]
    assert [name for name in fingerprints[0] if fingerprints[0][name] != fingerprints[2][name]] == ["mine"]


def test_a_fingerprint_follows_the_version_and_the_schema():
    class Wider(Fine.Params):
        more: int = 0

    registry = Registry()
    for name, cls in {"a": Fine, "b": variant(), "c": variant(version="2"), "d": variant(Params=Wider)}.items():
        registry.add(name, cls)
    a, b, c, d = (registry.fingerprints()[name] for name in "abcd")
    assert a == b and len({a, c, d}) == 3


def test_every_processor_is_described_with_a_schema_that_refuses_unknown_parameters():
    for info in Registry.load().describe():
        schema = json.loads(info.params_schema_json)
        assert info.description and schema["properties"] and schema["additionalProperties"] is False
