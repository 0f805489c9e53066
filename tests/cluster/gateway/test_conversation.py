"""One seeded answer with a thought and a call: the same through every way in, and after its worker is killed."""

import json
import os
import signal

import anthropic
import openai
import pytest
from typer.testing import CliRunner

import tandem
from benchmarks import chaos
from tandem.cluster.cli import app
from tandem.testing.tiny_model import write_tiny_model
from tests.workers.frontend.chat.rig import ASK, TOOLS, Rig
from tests.workers.frontend.chat.templates import OPENS_THOUGHT

FIELDS = {"tools": TOOLS, "tool_choice": "weather", "thinking_budget": 12, "seed": 3, "max_tokens": 300}
FLAGS = ["--tool", json.dumps(TOOLS), "--tool-choice", "weather", "--thinking-budget", "12", "--seed", "3"]
FUNCTIONS = [tool["function"] for tool in TOOLS]
RESPONSE = {
    "input": ASK,
    "tools": [{"type": "function", **function} for function in FUNCTIONS],
    "tool_choice": {"type": "function", "name": "weather"},
}
MESSAGE = {
    "messages": ASK,
    "tools": [{"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in FUNCTIONS],
    "tool_choice": {"type": "tool", "name": "weather"},
    "thinking": {"type": "enabled", "budget_tokens": 12},
    "max_tokens": 300,
}
OWN = {"seed": 3, "return_token_ids": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("thinker"), tokenizer=Rig(OPENS_THOUGHT).tokenizer))


@pytest.fixture(scope="module")
def server(model):
    with chaos.start_server(model, "ngram", heartbeat_timeout=120) as running:
        yield running


@pytest.fixture(scope="module")
def truth(model):
    with tandem.LLM(model, draft="none", threads=1, kv_cache_tokens=1024) as llm:
        answer = llm.chat(ASK, **FIELDS)
    assert answer.reasoning_content and answer.usage.reasoning_tokens == 12 and answer.finish_reason == "tool_calls"
    return answer


def test_the_format_is_named_at_start_up(server):
    assert "chat format: hermes, with reasoning" in server.log()


def test_grpc_gives_it_whole_and_streamed_and_takes_it_back(server, truth):
    with tandem.Client(server.grpc) as client:
        assert client.chat(ASK, **FIELDS).message == client.stream(ASK, **FIELDS).result().message == truth.message
        assert len(client.tokenize(ASK, tools=TOOLS)) == truth.usage.prompt_tokens
        assert len(client.tokenize([*ASK, truth.message], tools=TOOLS)) > truth.usage.prompt_tokens + 12


def test_an_error_keeps_its_field_and_its_class_over_grpc(server):
    with tandem.Client(server.grpc) as client, pytest.raises(tandem.ContextLengthExceeded) as refusal:
        client.chat("é" * 2000)
    assert refusal.value.field == "messages"


def test_http_gives_it_whole_and_streamed(server, model, truth):
    api = openai.OpenAI(base_url=f"{server.http}/v1", api_key="none", max_retries=0)
    named = {"type": "function", "function": {"name": "weather"}}
    asked = {"model": model, "messages": ASK, "tools": TOOLS, "tool_choice": named, "seed": 3}
    reply = api.chat.completions.create(**asked, extra_body={"thinking_budget": 12, "return_token_ids": True})
    assert reply.choices[0].token_ids == truth.token_ids
    message, [call] = reply.choices[0].message, truth.tool_calls
    assert (message.reasoning_content, message.content) == (truth.reasoning_content, None)
    assert (message.tool_calls[0].id, message.tool_calls[0].function.arguments) == (call.id, call.arguments)
    assert reply.usage.completion_tokens_details.reasoning_tokens == 12
    chunks = api.chat.completions.create(**asked, extra_body={"thinking_budget": 12}, stream=True)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == truth.reasoning_content
    assert "".join(part.function.arguments for delta in deltas for part in delta.tool_calls or ()) == call.arguments


def tokens_with_the_answer(server, truth):
    result = {"role": "tool", "tool_call_id": truth.tool_calls[0].id, "content": "21"}
    with tandem.Client(server.grpc) as client:
        return len(client.tokenize([*ASK, truth.message, result], tools=TOOLS))


def test_responses_give_it_whole_and_streamed_and_take_it_back(server, model, truth):
    api = openai.OpenAI(base_url=f"{server.http}/v1", api_key="none", max_retries=0)
    asked = {"include": ["reasoning.encrypted_content"], "extra_body": OWN | {"thinking_budget": 12}}
    with api.responses.stream(model=model, **RESPONSE, **asked) as stream:
        streamed = stream.get_final_response()
    [call] = truth.tool_calls
    for response in (streamed, api.responses.create(model=model, **RESPONSE, **asked)):
        thought, made = response.output
        assert (response.token_ids, thought.content[0].text) == (truth.token_ids, truth.reasoning_content)
        assert (made.call_id, made.arguments) == (call.id, call.arguments)
        assert response.usage.output_tokens_details.reasoning_tokens == 12
    result = {"type": "function_call_output", "call_id": call.id, "output": "21"}
    for kept in (thought, thought.model_copy(update={"content": None})):
        count = api.responses.input_tokens.count(**RESPONSE | {"input": [*ASK, kept, made, result]})
        assert count.input_tokens == tokens_with_the_answer(server, truth)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_messages_give_it_whole_and_streamed_and_take_it_back(server, model, truth, display):
    api = anthropic.Anthropic(base_url=server.http, api_key="none", max_retries=0)
    asked = MESSAGE | {"model": model, "thinking": MESSAGE["thinking"] | {"display": display}}
    message, [call] = api.messages.create(**asked, extra_body=OWN), truth.tool_calls
    thought, made = message.content
    assert (message.token_ids, message.stop_reason) == (truth.token_ids, "tool_use")
    assert thought.thinking == ("" if display == "omitted" else truth.reasoning_content)
    assert (made.id, made.input) == (call.id, json.loads(call.arguments))
    with api.messages.stream(**asked, extra_body=OWN) as stream:
        assert [block.to_dict() for block in stream.get_final_message().content] == [thought.to_dict(), made.to_dict()]
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "21"}]}
    messages = [*ASK, {"role": "assistant", "content": message.content}, result]
    count = api.messages.count_tokens(model=model, messages=messages, tools=MESSAGE["tools"])
    assert count.input_tokens == tokens_with_the_answer(server, truth)


def test_the_commands_give_it(server, truth, tmp_path):
    def run(*arguments, stdin=None):
        result = CliRunner().invoke(app, [*arguments, "--server", server.grpc], input=stdin)
        assert result.exit_code == 0, result.output
        return result

    question, expected = ASK[0]["content"], truth.to_dict()["choices"][0]
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": ASK, **FIELDS}))
    run("batch", str(tmp_path / "in.jsonl"))
    batched = json.loads((tmp_path / "in.results.jsonl").read_text())["result"]
    for result in (batched, json.loads(run("generate", question, *FLAGS, "--json").stdout)):
        for part in ("reasoning_content", "tool_calls", "finish_reason"):
            assert result["choices"][0][part] == expected[part]
    talk = run("chat", *FLAGS, "--quiet", stdin=f"{question}\n21 degrees\n")
    assert [line[:9] for line in talk.stdout.split("\n")] == ["weather({", "weather({", ""] and talk.stderr.strip()


def test_it_goes_on_from_inside_its_thought_when_its_worker_is_killed(server, truth):
    pids = {worker.worker_id: worker.pid for worker in server.ready_workers(2)}
    with tandem.Client(server.grpc) as client:
        stream = client.stream(ASK, **FIELDS, draft_tokens=0, processors={"faulty": {"seconds": 0.05}})
        os.kill(pids[next(stream).worker_id], signal.SIGKILL)
        answer = stream.result()
    assert (answer.message, answer.token_ids, answer.usage.migrations) == (truth.message, truth.token_ids, 1)
