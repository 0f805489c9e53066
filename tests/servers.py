"""Fixtures for tests of the APIs, the clients and the docs: SmolLM2-135M, served and in this process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import tandem
from benchmarks.support.server import ROOT, Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLUGINS = {"say": "tests.cluster.plugins:Say", "fail_after": "tests.cluster.plugins:FailAfter"}
CONTEXT = 1024
KEY = "open-sesame"


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="session")
def smol_server():
    plugins = [f"--plugin={name}={path}" for name, path in PLUGINS.items()]
    # Without a copy, proposals come only from the text, so a test can tell which will be rejected.
    sizes = ["--max-context", str(CONTEXT), "--kv-cache-tokens", "8192", "--threads", "1", "--self-draft", "off"]
    with Server("--model", MODEL, *sizes, *plugins, env={"PYTHONPATH": str(ROOT)}) as server:
        yield server


@pytest.fixture(scope="module")
def engine_server():
    engine = ["--engine", "transformers_engine:TransformersEngine", "--threads", "1"]
    with Server(
        "--model", MODEL, *engine, "--api-key", KEY, env={"PYTHONPATH": str(ROOT / "examples/engine")}
    ) as server:
        yield server


@pytest.fixture(scope="session")
def client(smol_server):
    with tandem.Client(smol_server.grpc, timeout=120) as client:
        yield client


@pytest.fixture(scope="session")
def api(smol_server):
    import openai

    with openai.OpenAI(base_url=f"{smol_server.http}/v1", api_key="none", max_retries=0, timeout=120) as api:
        yield api


@pytest.fixture(scope="session")
def anthropic_api(smol_server):
    import anthropic

    with anthropic.Anthropic(base_url=smol_server.http, api_key="none", max_retries=0, timeout=120) as api:
        yield api


@pytest.fixture(scope="session")
def llm():
    with tandem.LLM(MODEL, draft="none", max_context=CONTEXT, kv_cache_tokens=2048, threads=1, plugins=PLUGINS) as llm:
        yield llm


@pytest.fixture(scope="session")
def shell_env(smol_server):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, "TANDEM_SERVER": smol_server.grpc}


@pytest.fixture(scope="session")
def run(shell_env):
    """Runs the installed command against the shared server."""

    def run(*arguments, stdin=""):
        command = ["tandem", *map(str, arguments)]
        return subprocess.run(command, input=stdin, env=shell_env, capture_output=True, text=True, timeout=120)

    return run
