"""What one request can cost the gateway. No server is started."""

import asyncio
import json
import threading
import tracemalloc
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from pydantic import ValidationError

from tandem.cluster.answer import LARGE_ANSWER, Answer, Choice
from tandem.cluster.api.http.transport import HUGE_REPLY, large_json, write_in_thread
from tandem.cluster.api.http_server import make_app
from tandem.cluster.api.openai.bodies import ChatBody, CompletionBody
from tandem.cluster.api.openai.replies import Prompt, reply_to
from tandem.cluster.gateway.gateway import Gateway
from tandem.cluster.gateway.served_model import ServedModel
from tandem.cluster.request_builder import build_request
from tandem.cluster.settings import Settings
from tandem.workers.errors import InvalidRequest
from tandem.workers.processors.grammar import guard
from tandem.workers.request import Request

BAD, KEYS = [[None]] * 100, {f"k{index}": "x" for index in range(5000)}
HELLO = {"messages": [{"role": "user", "content": "a"}]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}]}


def faults(kind, fields):
    try:
        kind.model_validate(fields)
    except ValidationError as error:
        return error.error_count()
    return 0


@pytest.mark.parametrize(("kind", "sound"), [(Request, HELLO), (ChatBody, HELLO), (CompletionBody, {"prompt": "a"})])
def test_a_field_full_of_faults_costs_only_a_few_errors(kind, sound):
    assert faults(kind, sound) == 0
    assert faults(kind, sound | KEYS) == 1
    for name in kind.model_fields:
        for value in (BAD, [BAD], [1, *BAD], KEYS, [KEYS], [{"role": "assistant", "tool_calls": BAD}]):
            assert faults(kind, sound | {name: value}) < 10, name


def test_an_n_of_thousands_of_digits_is_a_plain_refusal():
    with pytest.raises(InvalidRequest, match=r"n: .*128"):
        CompletionBody.read(b'{"prompt":["a","b"],"n":' + b"9" * 4299 + b"}")


def test_a_large_answer_is_the_same_json():
    payload = {"text": "\u00e9\n", "logprobs": [-0.5, None]}
    assert json.loads(large_json(payload)) == payload


def test_writing_a_large_answer_takes_memory_for_its_bytes_and_not_for_each_value():
    ids = [1000] * 20_000
    tracemalloc.start()
    try:
        size = len(large_json({"tokens": ids}))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * size


def test_huge_replies_are_written_one_at_a_time_and_delay_no_other():
    release, begun = threading.Event(), []

    def write():
        begun.append(1)
        release.wait(30)

    async def scenario():
        huge = [asyncio.create_task(write_in_thread(HUGE_REPLY + 1, write)) for _ in range(40)]
        try:
            while not begun:
                await asyncio.sleep(0.01)
            assert await asyncio.wait_for(write_in_thread(HUGE_REPLY, lambda: len(begun)), 20) == 1
        finally:
            release.set()
            await asyncio.gather(*huge)

    asyncio.run(scenario())


@pytest.mark.parametrize("chat", [False, True])
def test_an_echo_counts_once_for_each_choice(chat):
    text = "é" * 2**17

    def begin(n):
        fields = {"messages": [{"role": "assistant", "content": text}]} if chat else {"prompt": text}
        body = (ChatBody if chat else CompletionBody).model_validate(fields | {"echo": True, "n": n})
        reply = reply_to(body, "model", ())
        reply.begin([Prompt([1], body.known_echo(request)) for request in body.requests({})])
        return reply

    assert begin(64).size(Answer(choices=[Choice()])) > LARGE_ANSWER
    with pytest.raises(InvalidRequest, match=r"^echo: .*at most 16777216 bytes"):
        begin(65)


def test_a_list_of_prompts_shares_its_other_fields_and_counts_them_once_for_each():
    prompts, fields = ["a", [1, 2], "b"], {"allowed_token_ids": [*range(1000)], "request_id": "r"}
    requests = CompletionBody.model_validate({"prompt": prompts, **fields}).requests({})
    alone = [CompletionBody.model_validate({"prompt": prompt, **fields}).requests({})[0] for prompt in prompts]
    assert [request.model_dump() for request in requests] == [request.model_dump() for request in alone]
    assert len({id(request.allowed_token_ids) for request in requests}) == 1
    with pytest.raises(InvalidRequest, match=r"^prompt: must hold at least 1"):
        CompletionBody.model_validate({"prompt": ["a", ""]}).requests({})
    with pytest.raises(InvalidRequest, match=r"^prompt: .*at most 16777216 bytes"):
        CompletionBody.model_validate({"prompt": ["a"] * 128, "prediction": "a" * 2**17}).requests({})


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"name": "f", "description": "a" * 2**18}]},
        {"tools": [{"name": "f", "parameters": {"description": "a" * 2**18}}]},
        {"chat_template_kwargs": {"documents": "a" * (2**18 - 20)}},
        {"messages": [{"role": "user", "content": "", "name": "a" * 256}] * 1024},
        {"messages": [{"role": "assistant", "tool_calls": [{"name": "f"}] * 128}] * 128},
    ],
    ids=["description", "parameters", "variables", "names", "calls"],
)
def test_whatever_makes_a_conversation_long_keeps_it_off_the_threads_of_short_ones(fields):
    async def scenario():
        gateway, _ = gateway_with_capacity(1)
        gateway.model().preprocessor.tokenize = lambda _: threading.current_thread().name
        options = HELLO | fields
        return await gateway.tokenize(build_request(options.pop("messages"), options))

    assert asyncio.run(scenario()).startswith("long-")


def gateway_with_capacity(capacity):
    gateway = Gateway(Settings())
    config = SimpleNamespace(max_queue=capacity - 64, max_sequences=0, placement=SimpleNamespace(max_workers=1))
    gateway.serve([ServedModel("m", Settings(), Mock(), Mock(honours=()), Mock(config=config), gateway.shared)])
    app = make_app(gateway)

    async def post(body):
        incoming, sent = asyncio.Queue(), asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "query_string": b""}
        await app(scope | {"headers": [(b"content-type", b"application/json")]}, incoming.get, sent.put)
        return SimpleNamespace(status_code=sent.get_nowait()["status"], body=json.loads(sent.get_nowait()["body"]))

    return gateway, lambda body: asyncio.create_task(post(body))


def test_an_unforeseen_error_has_openais_shape_and_is_counted(monkeypatch):
    monkeypatch.setattr(ChatBody, "requests", lambda *_: 1 / 0)

    async def scenario():
        gateway, post = gateway_with_capacity(1)
        response = await post(HELLO)
        assert (response.status_code, response.body["error"]["type"]) == (500, "server_error")
        assert gateway.shared.metrics.requests["INTERNAL"] == 1

    asyncio.run(scenario())


def test_work_on_tools_is_bounded_awaited_by_a_drain_and_dropped_with_its_client(monkeypatch):
    release, begun = threading.Event(), []
    monkeypatch.setattr(guard, "MAX_CHILDREN", 1)  # which gives two threads

    def prepare(*_, **__):
        begun.append(1)
        release.wait(30)
        raise InvalidRequest("prepared")

    async def scenario():
        gateway, post = gateway_with_capacity(3)
        gateway.model().preprocessor.prepare = prepare
        running = [post(HELLO | TOOLS), post(HELLO | TOOLS)]
        while len(begun) < 2:
            await asyncio.sleep(0.01)
        queued = post(HELLO | TOOLS)
        while gateway.model().arriving < 3:
            await asyncio.sleep(0.01)
        assert (await post(HELLO | TOOLS)).status_code == 429
        queued.cancel()
        draining = asyncio.create_task(gateway.drain(0))
        await asyncio.sleep(0.1)
        assert not draining.done()
        release.set()
        assert [response.status_code for response in await asyncio.gather(*running)] == [400, 400]
        await draining
        assert len(begun) == 2

    asyncio.run(asyncio.wait_for(scenario(), 30))
