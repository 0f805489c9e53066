"""Streams of every kind through the real gateways of one deployment, which are killed, frozen and drained in turn."""

import asyncio
import contextlib
import json
import signal
from dataclasses import replace

import pytest

import tandem
from benchmarks.support import plugins
from benchmarks.support.server import Server, until
from tandem.cluster.runtime.private_ray import PrivateRay
from tandem.testing.tiny_model import write_tiny_model
from tests.workers.frontend.chat.rig import ASK, Rig
from tests.workers.frontend.chat.templates import OPENS_THOUGHT

FAULTS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)
RIG = Rig("{% if clock %}{{ strftime_now('%d %B %Y, %H:%M:%S.%f') }}{% endif %}" + OPENS_THOUGHT)
DIGITS = {"type": "object", "properties": {"to": {"type": "string", "pattern": "^[0-9]{150}$"}}, "required": ["to"]}
TOOLS = [{"type": "function", "function": {"name": "dial", "parameters": DIGITS}}]
SLOW = {"processors": {"faulty": {"seconds": 0.005}}, "draft_tokens": 0}
LONG = {"max_tokens": 200, "ignore_eos": True}
REPEATABLE = {
    "greedy": ("the red fox", LONG | {"temperature": 0, "repetition_penalty": 1.5}),
    "logprobs": ("the red fox", LONG | {"seed": 1, "logprobs": 2, "prompt_logprobs": 1}),
    "constrained, two choices": ("a", {"seed": 2, "n": 2, "regex": r"(\d{3}é-){40}", "max_tokens": 400}),
    "stop string": ("a", {"seed": 3, "allowed_token_ids": RIG.spelled("xyz"), "stop": ["xy"], "min_tokens": 180}),
    "thought and call": (ASK, {"seed": 4, "tools": TOOLS, "tool_choice": "dial", "thinking_budget": 12}),
}
REQUESTS = REPEATABLE | {
    "unseeded": ("the red fox", LONG | {"temperature": 1, "logprobs": 0}),
    "dated": (ASK, LONG | {"seed": 5, "prompt_logprobs": 0, "chat_template_kwargs": {"clock": True}}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    write_tiny_model(folder / "old", tokenizer=RIG.tokenizer)
    write_tiny_model(folder / "new", tokenizer=RIG.tokenizer, noise=0.1)
    configure(folder, "old")
    return folder


def configure(folder, weights):
    """The worker has room for each stream only once, and the router does not give a gateway up while they last."""
    sizes = {"threads": 1, "kv_cache_tokens": 8192, "max_sequences": len(REQUESTS) + 1, "self_draft": "off"}
    times = {"heartbeat_timeout": 40, "drain_timeout": 0}
    models = {"models": {"tiny": {"model": str(folder / weights)}}}
    (folder / "tandem.yaml").write_text(json.dumps(sizes | times | models))


@pytest.fixture(scope="module")
def gateways(folder):
    with contextlib.ExitStack() as stack:
        stack.callback((ray := PrivateRay(num_cpus=2)).stop)
        flags = ("--config", folder / "tandem.yaml", "--address", ray.address(), *plugins.FLAGS)
        gateways = [Server(*flags, env=ray.environment) for _ in range(len(FAULTS) + 1)]
        for gateway in gateways:
            stack.enter_context(gateway)
        stack.callback(gateways[1].process.send_signal, signal.SIGCONT)
        yield gateways


@pytest.fixture(scope="module")
def answers(gateways):
    async def scenario():
        async with tandem.AsyncClient([gateway.grpc for gateway in gateways], heartbeat_timeout=6) as client:
            streams = [client.stream(prompt, **fields, **SLOW) for prompt, fields in REQUESTS.values()]
            for gateway, fault in zip(gateways, FAULTS, strict=False):
                while gateway.metric("tandem_open_streams") < len(streams):
                    await asyncio.gather(*map(anext, streams))
                for _ in range(10):
                    await asyncio.gather(*map(anext, streams))
                gateway.process.send_signal(fault)
            return dict(zip(REQUESTS, await asyncio.gather(*(stream.result() for stream in streams)), strict=True))

    answers = asyncio.run(scenario())
    assert {name: answer.usage.resumes for name, answer in answers.items()} == dict.fromkeys(REQUESTS, len(FAULTS))
    return answers


@pytest.fixture
def client(gateways):
    with tandem.Client(gateways[-1].grpc) as client:
        yield client


def content(answer):
    return [replace(choice, origins=[]) for choice in answer.choices]


@pytest.mark.parametrize("name", REPEATABLE)
def test_a_seeded_or_greedy_answer_is_the_undisturbed_one(answers, client, name):
    prompt, fields = REPEATABLE[name]
    assert content(answers[name]) == content(client.generate(prompt, **fields))


def test_the_streams_did_what_they_are_named_for(answers):
    assert answers["stop string"].choices[0].matched_stop == "xy"
    assert answers["thought and call"].reasoning_content
    assert len(json.loads(answers["thought and call"].tool_calls[0].arguments)["to"]) == 150


def test_each_token_of_an_unseeded_answer_follows_from_all_those_before_it(answers, client):
    [choice] = answers["unseeded"].choices
    scored = client.generate(client.tokenize("the red fox") + choice.token_ids, max_tokens=0, prompt_logprobs=0)
    expected = [entry.logprob for entry in scored.prompt_logprobs[-LONG["max_tokens"] :]]
    assert [entry.logprob for entry in choice.logprobs] == pytest.approx(expected, abs=1e-5)
    assert choice.text.rstrip("\ufffd") == RIG.tokenizer.decode(choice.token_ids, True).rstrip("\ufffd")


def test_a_template_that_prints_the_time_gave_every_gateway_one_prompt(answers, client):
    prompt = [entry.token_id for entry in answers["dated"].prompt_logprobs]
    assert prompt != client.tokenize(ASK, chat_template_kwargs={"clock": True})
    assert answers["dated"].token_ids == client.generate(prompt, seed=5, **LONG).token_ids


def test_after_a_live_change_a_resume_is_refused_by_name(answers, gateways, folder):
    frozen, last = gateways[1], gateways[-1]
    frozen.process.send_signal(signal.SIGCONT)
    with tandem.Client([frozen.grpc, last.grpc]) as client:
        next(stream := client.stream("a", **LONG, processors={"faulty": {"seconds": 1}}, draft_tokens=0))
        configure(folder, "new")
        last.process.send_signal(signal.SIGHUP)
        until(lambda: last.status().models[0].source == str(folder / "new"))
        frozen.process.kill()
        with pytest.raises(tandem.ModelChanged, match="'tiny' has other weights"):
            stream.result()
