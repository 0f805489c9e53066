"""The manual's examples. `python` and `sh` blocks run as written, but against the shared server and its model."""

import re
import shlex
import subprocess
from dataclasses import replace

import pytest
from typer.main import get_command

import tandem
from benchmarks.support.server import ROOT
from tandem.cluster.api.anthropic.bodies import MessageBody
from tandem.cluster.api.openai import dialects
from tandem.cluster.api.openai.bodies import ChatBody, CompletionBody
from tandem.cluster.api.openai.responses.bodies import ResponseBody
from tandem.cluster.api.openai.tokens import TokenizeBody
from tandem.cluster.cli import app
from tandem.cluster.engine_class import _missing
from tandem.workers.config import DEFAULT_MODEL
from tests.servers import MODEL

PAGES = [
    "../README",
    "getting-started",
    "openai",
    "responses",
    "anthropic",
    "tokenize",
    "chat",
    "python",
    "command-line",
    "engines",
]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def blocks(text, *languages):
    return re.findall(rf"^```({'|'.join(languages)})\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", PAGES[:-1])
def test_a_pages_examples_run(name, smol_server, shell_env, tmp_path, monkeypatch):
    text = page(name).replace("http://127.0.0.1:8000", smol_server.http).replace("127.0.0.1:50051", smol_server.grpc)
    monkeypatch.setenv("TANDEM_SERVER", smol_server.grpc)
    names, examples = {"__name__": "example"}, blocks(text.replace(DEFAULT_MODEL, MODEL), "python", "sh")
    assert examples
    for language, code in examples:
        if language == "python":
            exec(code, names)
        else:
            subprocess.run(["bash", "-euo", "pipefail", "-c", code], cwd=tmp_path, env=shell_env, check=True)


def test_the_serve_commands_have_only_flags_that_exist():
    text = "".join(code for name in PAGES for _, code in blocks(page(name), "console"))
    commands = re.findall(r"tandem serve(.*)", text)
    assert commands
    for arguments in commands:
        get_command(app).commands["serve"].make_context("serve", shlex.split(arguments, comments=True))


def test_the_mirror_engine_follows_the_protocol_and_resumes(tiny_model):
    names = {}
    exec(blocks(page("engines"), "python")[0][1], names)
    assert _missing(names["Mirror"]) == []
    engine = names["Mirror"]()
    engine.setup(tandem.EngineConfig(model=tiny_model))
    job = tandem.Job("a", tandem.Request(prompt="x"), (70, 71, 72), max_tokens=9)
    engine.add(job)
    engine.add(replace(job, id="b", progress=(tandem.Progress((72,), 1),)))
    outputs = [(out.job_id, *out.token_ids, type(out).__name__) for _ in range(3) for out in engine.step()]
    assert [each[1:] for each in outputs if each[0] == "a"] == [(72, "Piece"), (71, "Piece"), (70, "Finished")]
    assert [each[1:] for each in outputs if each[0] == "b"] == [(71, "Piece"), (70, "Finished")]


def test_the_openai_and_migrating_pages_name_every_parameter_that_is_no_field_of_a_request():
    known = {*ChatBody.model_fields, *CompletionBody.model_fields, *ChatBody.harmless, *dialects.NEUTRAL}
    known -= tandem.Request.model_fields.keys()
    assert [name for name in sorted(known) if f"`{name}`" not in page("openai") + page("migrating")] == []


def test_the_migrating_page_has_only_flags_of_ours_that_exist():
    ours = re.findall(r"(?m)^\| (`(?:--|tandem serve).*?) \|", page("migrating"))
    known = {flag for each in get_command(app).commands["serve"].params for flag in each.opts}
    assert set() < set(re.findall(r"--[\w-]+", " ".join(ours))) <= known


@pytest.mark.parametrize(
    ("name", "kind"), [("responses", ResponseBody), ("anthropic", MessageBody), ("tokenize", TokenizeBody)]
)
def test_an_apis_page_names_every_parameter_that_is_no_field_of_a_request(name, kind):
    known = {*kind.model_fields, *kind.harmless, *kind.neutral} - tandem.Request.model_fields.keys()
    assert [field for field in sorted(known) if f"`{field}`" not in page(name)] == []
