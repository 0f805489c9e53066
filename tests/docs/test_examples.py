"""The example engine behind a server that asks for a key, and the Node client."""

import json
import runpy
import shutil
import subprocess

import openai
import pytest
import requests
from tokenizers import Tokenizer

import tandem
from benchmarks.support.server import ROOT
from tandem.workers.config import EngineConfig
from tandem.workers.protocol import Job
from tandem.workers.request import Request
from tests.servers import KEY, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK, of /v1/completions


@pytest.fixture(scope="module")
def keyed(engine_server):
    with tandem.Client(engine_server.grpc, api_key=KEY, timeout=120) as client:
        yield client


def test_the_example_engine_has_at_most_forty_lines():
    assert len((ROOT / "examples/engine/transformers_engine.py").read_text().splitlines()) <= 40


def test_the_example_engine_streams_the_greedy_answers_of_tandems_own(keyed, client):
    for prompt, reason in (("1, 2, 3,", "length"), (user("Say only: yes"), "stop")):
        asked = {"temperature": 0, "max_tokens": 12}
        stream, expected = keyed.stream(prompt, **asked), client.generate(prompt, **asked)
        assert len(list(stream)) > 1 or len(expected.token_ids) < 4
        answer = stream.result()
        assert (answer.text, answer.token_ids, answer.finish_reason) == (expected.text, expected.token_ids, reason)


def test_the_example_engine_samples(keyed):
    assert len({keyed.generate("Once", temperature=50, max_tokens=4).text for _ in range(2)}) == 2


def test_the_example_engine_decodes_as_tokenizer_json_says_whatever_class_the_model_names(tiny_model, tmp_path):
    config = shutil.copytree(tiny_model, tmp_path / "model") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}))
    engine = runpy.run_path(ROOT / "examples/engine/transformers_engine.py")["TransformersEngine"]()
    engine.setup(EngineConfig(model=str(config.parent)))
    ids = Tokenizer.from_file(str(config.parent / "tokenizer.json")).encode("Hello big world").ids
    assert engine.tokenizer.decode(ids) == "Hello big world"


def test_the_example_engine_drops_a_cancelled_job(tiny_model):
    engine = runpy.run_path(ROOT / "examples/engine/transformers_engine.py")["TransformersEngine"]()
    engine.setup(EngineConfig(model=tiny_model))
    for name in ("kept", "cancelled"):
        engine.add(Job(name, Request(prompt_token_ids=[5], temperature=0), (5,), 9))
    assert [output.job_id for output in engine.step()] == ["kept", "cancelled"]
    engine.abort("cancelled")
    assert [output.job_id for output in engine.step()] == ["kept"]


def test_a_field_that_the_engine_does_not_honour_is_refused_through_both_apis(engine_server, keyed):
    with pytest.raises(tandem.Unimplemented, match="seed"):
        keyed.generate("a", seed=1)
    api = openai.OpenAI(base_url=f"{engine_server.http}/v1", api_key=KEY)
    asked = {"model": keyed.status().model, "messages": user("Hi"), "max_tokens": 1}
    assert api.chat.completions.create(**asked, n=1, top_p=openai.omit, frequency_penalty=0).choices
    with pytest.raises(openai.BadRequestError) as caught:
        api.chat.completions.create(**asked, tools=[{"type": "function", "function": {"name": "f"}}])
    assert (caught.value.code, caught.value.param) == ("unsupported_parameter", "tools")


def test_every_route_of_the_api_and_every_client_needs_the_key(engine_server, run):
    api = openai.OpenAI(base_url=f"{engine_server.http}/v1", api_key="wrong")
    for call in (
        api.models.list,
        lambda: api.models.retrieve("any"),
        lambda: api.completions.create(model="any", prompt="a"),
        lambda: api.chat.completions.create(model="any", messages=[]),
    ):
        with pytest.raises(openai.AuthenticationError) as caught:
            call()
        assert caught.value.code == "invalid_api_key"
    assert requests.get(f"{engine_server.http}/health").status_code == 200
    with pytest.raises(tandem.Unauthenticated):
        tandem.Client(engine_server.grpc).generate("a")
    assert run("status", "--server", engine_server.grpc, "--api-key", KEY).returncode == 0


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node")
def test_the_node_client_needs_only_the_proto_file(tmp_path, shell_env, client):
    folder = shutil.copytree(ROOT / "examples/node", tmp_path / "examples/node", ignore=lambda *_: ["node_modules"])
    (tmp_path / "protos").mkdir()
    shutil.copy(ROOT / "protos/inference.proto", tmp_path / "protos")
    subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts"], cwd=folder, check=True)
    printed = subprocess.check_output(["node", "generate.js", "Name a fruit."], cwd=folder, env=shell_env, text=True)
    rules = {"max_tokens": 64, "temperature": 0, "processors": {"no_repeat_ngram": {"size": 4}}}
    assert printed == client.chat("Name a fruit.", **rules).text != ""
