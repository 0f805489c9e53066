"""The key, the limits, cancelling, failover and CORS, on each route. The server has room for one request."""

import contextlib
import json
import os
import signal
import socket
from urllib.parse import urlsplit

import anthropic
import openai
import pytest
import requests
from anthropic.types import ErrorResponse
from openai.types import ErrorObject

import tandem
from benchmarks.support import free_engine
from benchmarks.support.server import Server, until
from tandem.workers import limits
from tests.cluster.api import sdk_types
from tests.servers import KEY, user

PAGE = "https://app.example"
BEARER = {"authorization": f"Bearer {KEY}"}
BODIES = {
    "/v1/responses": {"input": "a", "max_output_tokens": 8},
    "/v1/messages": {"messages": user("a"), "max_tokens": 8},
    "/v1/responses/input_tokens": {"input": "a"},
    "/v1/messages/count_tokens": {"messages": user("a")},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [5]},
}
ANSWERING = list(BODIES)[:2]


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--max-sequences", 1, "--max-queue", 0, "--heartbeat-timeout", 120, "--api-key", KEY)
    with Server("--model", tiny_model, "--engine", free_engine.NAME, *flags, "--cors-origin", f"{PAGE}/") as running:
        yield running
        assert "Traceback" not in running.log()


def post(server, path, headers=BEARER, **fields):
    return requests.post(server.http + path, json=BODIES[path] | fields, headers=headers)


def error_in(reply):
    """Its type and its message, if it has the shape of its route's API."""
    if "/v1/messages" in reply.url:
        error = ErrorResponse.model_validate(reply.json(), strict=True).error
    else:
        assert reply.json().keys() == {"error"}
        error = ErrorObject.model_validate(reply.json()["error"], strict=True)
    return error.type, error.message


@contextlib.contextmanager
def slow_request(server, path, stream=False):
    body = json.dumps(BODIES[path] | {"presence_penalty": 100, "stream": stream})  # seconds between its tokens
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Type: application/json"
    address = urlsplit(server.http)
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        until(lambda: server.metric("tandem_open_streams") == 1)
        if stream:
            assert connection.recv(100).startswith(b"HTTP/1.1 200")
        yield
    until(lambda: post(server, path).status_code == 200, "the worker to be free", seconds=30)


@pytest.mark.parametrize("path", BODIES)
def test_a_route_needs_the_key(server, path):
    for headers in ({}, {"authorization": "Bearer wrong"}, {"x-api-key": "wrong"}):
        refused = post(server, path, headers)
        assert (refused.status_code, "API key" in error_in(refused)[1]) == (401, True)
    assert post(server, path).status_code == 200


def test_anthropics_sdk_sends_the_key_in_either_header(server, tiny_model):
    def count(**key):
        api = anthropic.Anthropic(base_url=server.http, max_retries=0, **key)
        return api.messages.count_tokens(model=tiny_model, messages=user("a")).input_tokens

    assert count(api_key=KEY) == count(auth_token=KEY) > 0
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key"):
        count(api_key="wrong")


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("data", "content_type", "status"),
    [
        (b"{", "application/json", 400),
        (b"[]", "application/json", 400),
        (b"{}", "application/json", 400),
        (b'{"model": "\\ud800"}', "application/json", 400),
        (b"[" * 100_000, "application/json", 400),
        (b"[%s0]" % (b"0," * limits.MAX_BODY_VALUES), "application/json", 400),
        (b"{}", "text/plain", 415),
        (b" " * (limits.MAX_MESSAGE_BYTES + 1), "application/json", 413),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_body_that_cannot_be_read_is_refused_in_its_apis_shape(server, path, data, content_type, status):
    reply = requests.post(server.http + path, data, headers=BEARER | {"content-type": content_type})
    assert (reply.status_code, error_in(reply)[0]) == (status, "invalid_request_error")
    assert len(reply.text) < 600


@pytest.mark.parametrize("path", BODIES)
def test_another_model_is_not_found_and_the_refusal_is_counted_once(server, path):
    before = server.metric("tandem_requests_total", code="INVALID_ARGUMENT")
    reply = post(server, path, model="other")
    assert (reply.status_code, error_in(reply)[1][:7]) == (404, "model: ")
    assert server.metric("tandem_requests_total", code="INVALID_ARGUMENT") == before + 1


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/batches", "/v1/responses/resp_1/input_items"])
def test_a_route_that_an_api_lacks_is_refused_in_its_shape(server, path):
    reply = requests.get(server.http + path, headers=BEARER)
    assert (reply.status_code, "is not a route" in error_in(reply)[1]) == (404, True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ANSWERING)
def test_a_full_queue_gives_429_and_a_client_that_leaves_frees_its_place(server, path, stream):
    before = server.metric("tandem_requests_total", code="CANCELLED")
    with slow_request(server, path, stream):
        refused = post(server, path, stream=stream)
        assert (refused.status_code, error_in(refused)[0]) == (429, "rate_limit_error")
        assert refused.headers["retry-after"] == "1"
    assert server.metric("tandem_requests_total", code="CANCELLED") == before + 1


@pytest.mark.parametrize("path", ANSWERING)
def test_a_stream_goes_on_when_its_worker_is_killed(server, path):
    with tandem.Client(server.grpc, api_key=KEY) as client:
        [worker] = [each for each in client.status().workers if each.ready]
    before = server.metric("tandem_migrations_total")
    expected = free_engine.expected(post(server, "/tokenize", prompt=None, messages=user("a")).json()["tokens"], 8)
    body = BODIES[path] | {"stream": True, "presence_penalty": 0.2, "return_token_ids": True}
    reply = requests.post(server.http + path, json=body, headers=BEARER, stream=True)
    os.kill(worker.pid, signal.SIGKILL)
    if path == "/v1/messages":
        *events, last, _ = sdk_types.message_events(sdk_types.events_in(reply.text))
        texts = [event.delta.text for event in events if event.type == "content_block_delta"]
    else:
        events = sdk_types.response_events(sdk_types.events_in(reply.text))
        last, texts = events[-1].response, [event.delta for event in events if event.type.endswith(".delta")]
    assert (last.token_ids, "".join(texts)) == (expected, free_engine.detokenize(expected))
    assert server.metric("tandem_migrations_total") == before + 1


def test_a_field_that_the_engine_lacks_is_named_as_the_client_named_it(server):
    assert error_in(post(server, "/v1/messages", stop_sequences=["a"]))[1].startswith("stop_sequences: not supported")
    refused = post(server, "/v1/responses", text={"format": {"type": "json_object"}}).json()["error"]
    assert (refused["param"], refused["code"]) == ("text.format", "unsupported_parameter")


def test_the_events_of_a_large_body_are_the_same(server):
    def events(**fields):
        payloads = sdk_types.events_in(post(server, "/v1/responses", stream=True, **fields).text)
        return sdk_types.response_events(payloads)[-1].response

    large = events(metadata={"note": "é\u2028" * 2**16})
    assert (large.output_text, len(large.metadata["note"])) == (events().output_text, 2**17)


@pytest.mark.parametrize("path", ["/v1/chat/completions", *BODIES])
def test_a_page_of_the_given_origin_may_call_a_route_and_read_its_errors(server, path):
    def preflight(origin):
        wanted = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-api-key"}
        return requests.options(server.http + path, headers={"origin": origin, **wanted})

    allowed = preflight(PAGE)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
    assert allowed.headers["access-control-allow-headers"] == "authorization,x-api-key"
    assert "access-control-allow-origin" not in preflight(f"{PAGE}.org").headers
    refused = requests.post(server.http + path, json={}, headers={"origin": PAGE})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, PAGE)


def test_no_page_is_allowed_by_default(smol_server):
    assert (
        "access-control-allow-origin"
        not in requests.get(f"{smol_server.http}/health", headers={"origin": PAGE}).headers
    )


def test_each_sdk_lists_the_model_with_its_own_header_and_in_its_own_shape(server, tiny_model):
    theirs = anthropic.Anthropic(base_url=server.http, api_key=KEY, max_retries=0).models
    [listed] = theirs.list()
    about = anthropic.types.ModelInfo.model_validate(theirs.with_raw_response.retrieve(tiny_model).http_response.json())
    assert (listed.id, listed.to_dict()) == (tiny_model, about.to_dict())
    [ours] = openai.OpenAI(base_url=f"{server.http}/v1", api_key=KEY, max_retries=0).models.list()
    assert (ours.id, ours.object, ours.max_model_len) == (tiny_model, "model", about.max_input_tokens)
    with pytest.raises(anthropic.NotFoundError) as refusal:
        theirs.retrieve("other")
    assert ErrorResponse.model_validate(refusal.value.body).error.type == "not_found_error"
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key"):
        anthropic.Anthropic(base_url=server.http, api_key="wrong", max_retries=0).models.list()
    for path in ("/models", "/v1/models", "/v1/models/other"):
        assert requests.get(server.http + path).json()["error"]["code"] == "invalid_api_key"


@pytest.mark.parametrize("path", ["/tokenize", "/v1/chat/completions"])
def test_a_fault_in_a_call_or_a_tool_is_named_by_its_place_in_the_body(server, path):
    long = "a" * (limits.MAX_PROMPT_CHARS + 1)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": long}}]}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"title": long}}}
    for body, field in (
        ({"messages": [*user("a"), call]}, "messages.1.tool_calls.0.function.arguments"),
        ({"messages": user("a"), "tools": [tool]}, "tools.0.function.parameters"),
    ):
        assert requests.post(server.http + path, json=body, headers=BEARER).json()["error"]["param"] == field
