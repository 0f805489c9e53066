"""What one request can cost the gateway. No server is started."""

import asyncio
import json
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from pydantic import ValidationError

from tandem.cluster.api.http.transport import large_json
from tandem.cluster.api.http_server import make_app
from tandem.cluster.api.openai.bodies import ChatBody, CompletionBody
from tandem.cluster.gateway.gateway import Gateway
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


def gateway_with_capacity(capacity):
    gateway = Gateway(Settings())
    config = SimpleNamespace(max_queue=capacity - 64, max_sequences=0, placement=SimpleNamespace(max_workers=1))
    gateway.begin(Mock(), Mock(honours=()), Mock(config=config))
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
        assert gateway._metrics.requests["INTERNAL"] == 1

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
        gateway.preprocessor.prepare = prepare
        running = [post(HELLO | TOOLS), post(HELLO | TOOLS)]
        while len(begun) < 2:
            await asyncio.sleep(0.01)
        queued = post(HELLO | TOOLS)
        while gateway._arriving < 3:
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
