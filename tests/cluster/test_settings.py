import inspect
import os
import re

import pytest

from tandem.cluster.cli.serve import setting_flags
from tandem.cluster.model_settings import FleetSettings
from tandem.cluster.settings import Settings
from tandem.workers.errors import StartupError


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TANDEM_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def from_file(tmp_path):
    def load(content, **flags):
        path = tmp_path / "tandem.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Settings.load(flags, path)

    return load


def test_a_flag_beats_a_variable_and_a_variable_beats_the_file(from_file, monkeypatch):
    monkeypatch.setenv("TANDEM_PORT", "2")
    monkeypatch.setenv("TANDEM_WORKERS", "2")
    monkeypatch.setenv("TANDEM_THREADS", "")
    settings = from_file("port: 1\nworkers: 1\nthreads: 1\n", port=3, workers=None)
    assert (settings.port, settings.workers, settings.threads) == (3, 2, 1)


def test_a_variable_may_name_the_file(tmp_path, monkeypatch):
    (tmp_path / "tandem.yaml").write_text("plugins:\n  boost: my_plugin:Boost\n")
    monkeypatch.setenv("TANDEM_CONFIG", str(tmp_path / "tandem.yaml"))
    assert Settings.load({}).engine_config().plugins == {"boost": "my_plugin:Boost"}


def test_every_setting_has_a_flag():
    assert inspect.signature(setting_flags).parameters.keys() == Settings.model_fields.keys() - {"models"}


def test_a_flag_that_is_not_given_leaves_the_file_and_the_variable_their_say():
    assert {each.default for each in inspect.signature(setting_flags).parameters.values()} == {None}


@pytest.mark.parametrize("plugins", [["a"], ["=m:C"], ["a=m:C", "a=m:D"]])
def test_a_plugin_flag_needs_a_name_of_its_own_and_a_class(plugins):
    assert setting_flags(plugins=["a=m:C"]) == {"plugins": {"a": "m:C"}}
    with pytest.raises(StartupError, match="NAME=MODULE:CLASS"):
        setting_flags(plugins=plugins)


@pytest.mark.parametrize(
    "content",
    [
        "max_context: 2048\ndraft: none\n",
        "\ufeffmax_context: 2048\r\ndraft: none\r\n",
        "max_context: 2048\ndraft: none\n".encode("utf-16"),
        "---\n# a comment\nmax-context: '2048'\nDraft: none  \nworkers:\nthreads: null\n",
        '{"max_context": 2048, "draft": "none"}',
    ],
)
def test_the_file_is_read_as_people_save_it(from_file, content):
    assert from_file(content) == Settings(max_context=2048, draft="none")


def test_values_are_read_by_their_settings_type_and_not_by_yamls_guess(from_file):
    settings = from_file("api_key: 0123\nname: no\nport: 0100\nmodel: 1.10\n")
    assert (settings.read_api_key(), settings.name, settings.port, settings.model) == ("0123", "no", 100, "1.10")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\nmax_contxt: 5\n", "line 2: 'max_contxt' is not a setting: did you mean 'max_context'?"),
        ("workers: 1\nworkers: 2\n", "line 2: 'workers' is set twice"),
        ("max-queue: 1\nmax_queue: 2\n", "line 2: max_queue is set twice"),
        ("workers: [1, 2]\n", "line 1: 'workers' takes one value"),
        ("- workers: 1\n", "line 1: expected lines of the form"),
        ("port: 1\n\tworkers: 2\n", "line 2: not valid YAML"),
        ("model: caf\xe9\n".encode("latin-1"), "save it as UTF-8"),
        ("port:\xa01\nworkers: 2\n", "no-break space"),
        ("\n", "is empty"),
        ("api_key:\n", "line 1: api_key has no value"),
        ("workers: 0\n", "workers: Input should be greater than or equal to 1 (got '0')"),
        ("heartbeat_timeout: nan\n", "heartbeat_timeout: "),
        ("workers: 3\nmax_workers: 2\n", "max_workers: must be at least workers, 3 (got 2)"),
        ("tls_cert: a.pem\n", "set both of tls_cert and tls_key"),
        ("port: 8000\n", "http_port: must differ from port"),
        ("address: ray://head:10001\n", "address: must be 'auto' or the HOST:PORT"),
    ],
)
def test_a_fault_in_the_file_is_named(from_file, content, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        from_file(content)


@pytest.mark.parametrize("content", ['api_key: "hunter2\n', "api_key: hunter2: x\n", "api_key: hunter2é\n"])
def test_no_error_quotes_the_api_key(from_file, content):
    with pytest.raises(StartupError) as raised:
        from_file(content).read_api_key()
    assert "hunter2" not in str(raised.value)


def test_an_empty_key_is_refused_rather_than_taken_for_none(tmp_path):
    (tmp_path / "key").write_text("\n")
    for settings in (Settings(api_key=""), Settings(api_key_file=tmp_path / "key")):
        with pytest.raises(StartupError, match="not empty"):
            settings.read_api_key()


def test_listening_beyond_loopback_with_no_key_is_warned_of():
    assert Settings().warnings() == Settings(host="::1").warnings() == []
    assert "NO API KEY AND NO TLS" in Settings(host="0.0.0.0").warnings()[0]
    assert Settings(host="0.0.0.0", api_key="k", tls_cert="c", tls_key="k").warnings() == []


def test_a_misspelt_variable_is_warned_of(monkeypatch):
    monkeypatch.setenv("TANDEM_WORKER", "2")
    monkeypatch.setenv("TANDEM_SERVER", "elsewhere:1")
    [warning] = Settings().warnings()
    assert "did you mean TANDEM_WORKERS?" in warning


def test_gateways_may_differ_in_their_ports_and_in_nothing_else():
    assert Settings(port=1, api_key="k", drain_delay=5).specs() == Settings().specs()
    assert Settings(max_context=99).specs() != Settings().specs()


@pytest.mark.parametrize("name", ["TANDEM_API_KEY", "TANDEM_API_KEY_FILE"])
def test_an_empty_variable_for_the_key_never_means_no_key(name, monkeypatch):
    monkeypatch.setenv(name, "")
    with pytest.raises(StartupError, match=f"{name} is empty"):
        Settings.load({}).read_api_key()
    assert Settings.load({"api_key": "k"}).read_api_key() == "k"


def test_origins_are_read_from_every_source_as_a_browser_writes_them(from_file, monkeypatch):
    expected = ("https://app.example", "http://localhost:3000")
    assert Settings.load({}).cors_origins is None
    assert Settings.load({"cors_origins": ["https://App.example:443/", expected[1]]}).cors_origins == expected
    assert from_file("cors_origins:\n  - https://app.example\n  - http://localhost:3000\n").cors_origins == expected
    assert from_file("cors_origins: https://app.example").cors_origins == expected[:1]
    monkeypatch.setenv("TANDEM_CORS_ORIGINS", ", ".join(expected))
    assert Settings.load({}).cors_origins == expected


@pytest.mark.parametrize("origin", ["app.example", "https://app.example/chat", "https://*.example", "null"])
def test_an_origin_that_no_page_should_match_is_refused(origin):
    with pytest.raises(StartupError, match=f"cors_origins: each must be .*{re.escape(origin)}"):
        Settings.load({"cors_origins": [origin]})


def test_any_origin_without_a_key_gets_a_warning():
    assert "any web page" in Settings.load({"cors_origins": ["*"]}).warnings()[0]
    assert Settings.load({"cors_origins": ["*"], "api_key": "k"}).warnings() == []


TWO_MODELS = """
max_context: 64
quantize: int8
models:
  chat: {model: hub/large, Max-Workers: 4}
  1.10:
    model: hub/small
    max_context: 32
    quantize:
  short: hub/third
"""


def test_top_level_settings_are_each_models_defaults_wherever_they_come_from(from_file, monkeypatch):
    monkeypatch.setenv("TANDEM_THREADS", "3")
    served = from_file(TWO_MODELS, max_context=128).served()
    assert {name: (m.model, m.max_context, m.quantize, m.max_workers, m.threads) for name, m in served.items()} == {
        "chat": ("hub/large", 128, "int8", 4, 3),
        "1.10": ("hub/small", 32, None, None, 3),
        "short": ("hub/third", 128, "int8", None, 3),
    }


def test_a_model_may_take_the_settings_of_another_through_a_merge_key(from_file):
    text = "models:\n  a: &a {model: x, threads: 2}\n  b: &b {model: y, <<: *a}\n  c: {<<: [*b, *a], threads: 3}\n"
    served = {name: (model.model, model.threads) for name, model in from_file(text).served().items()}
    assert served == {"a": ("x", 2), "b": ("y", 2), "c": ("y", 3)}


def test_one_model_is_named_as_it_was_typed_unless_it_is_given_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    assert {name: spec["model"] for name, spec in Settings(model=tmp_path.name).specs().items()} == {
        tmp_path.name: str(tmp_path)
    }
    assert list(Settings(served_model_name="chat").served()) == ["chat"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("models:\n", "line 1: models takes an indented line for each model"),
        ("models:\n  - model: a\n", "line 1: models takes an indented line for each model"),
        ("models:\n  chat:\n  model: a\n", "line 2: 'chat' has no settings"),
        ("models:\n  chat: a\n  workers: 2\n", "line 3: workers is a setting: indent it"),
        ("models:\n  chat: a\n  chat: b\n", "line 3: 'chat' is set twice"),
        ("models:\n  chat: {model: a, port: 1}\n", "line 2: port is not a setting of one model"),
        ("models:\n  chat: {model: a, wrokers: 1}\n", "did you mean 'workers'?"),
        (
            "models:\n  chat: {model: a, workers: 0}\n",
            "models.chat.workers: Input should be greater than or equal to 1",
        ),
        ("workers: 3\nmodels:\n  chat: {model: a, max_workers: 2}\n", "models.chat: max_workers: must be at least"),
        ("models:\n  chat: a\ncors_origins: [*]\n", "(write a * in quotes)"),
        ("models:\n  chat: {workers: 1}\n", "models.chat: needs a model"),
        ("model: b\nmodels:\n  chat: a\n", "model: 'b' would not be served"),
        ("served_model_name: b\nmodels:\n  chat: a\n", "served_model_name: each key under models is a name"),
        ('models:\n  "a\\nb": a\n', r"printable characters, with no space at an end (got 'a\nb')"),
        ("models:\n" + "".join(f"  m{n}: a\n" for n in range(65)), "must hold 1 to 64 models (got 65)"),
    ],
)
def test_a_fault_under_models_is_named(from_file, content, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        from_file(content)


def test_an_applied_file_beats_the_gateways_flags_which_fill_in_the_rest(monkeypatch):
    flags = {"model": "hub/a", "revision": "v1", "served_model_name": "chat", "threads": 2, "workers": 1, "port": 1}
    kept = Settings.load(flags).outside_file(flags)
    monkeypatch.setenv("TANDEM_THREADS", "5")  # in the shell of whoever applies it

    def served(**from_file):
        models = FleetSettings.for_change(from_file, kept).served()
        return {name: (model.model, model.revision, model.threads, model.workers) for name, model in models.items()}

    assert served(workers=3) == {"chat": ("hub/a", "v1", 2, 3)}
    assert served(model="hub/b", port=2) == {"chat": ("hub/b", None, 2, 1)}
    assert served(models={"x": {"model": "hub/b"}}) == {"x": ("hub/b", None, 2, 1)}
