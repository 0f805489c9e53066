"""Tandem's own engine behind the real gRPC port."""

import json
import math
import re
import subprocess

import grpc
import pytest

from benchmarks.support.server import until, whole
from tandem.cluster import wire
from tandem.protos import inference_pb2 as pb
from tandem.workers import limits

CODE = grpc.StatusCode
USER = [pb.Message(role="user", content="hello")]


def faulty(**params):
    return [pb.Processor(name="faulty", params_json=json.dumps(params))]


def refusal(call):
    """The error of a call that must fail before its first message."""
    with pytest.raises(grpc.RpcError) as raised:
        next(call)
    return raised.value.code(), raised.value.details()


def test_the_pieces_of_a_stream_join_to_the_whole_answer(server):
    request = pb.GenerateRequest(request_id="r", messages=USER, max_tokens=40, seed=1, n=3, logprobs=2, ignore_eos=True)
    messages, at_once = list(server.stub.GenerateStream(request)), whole([server.stub.Generate(request)])
    for streamed, choice in zip(whole(messages).choices, at_once.choices, strict=True):
        assert (streamed.text, streamed.token_ids, streamed.logprobs) == (
            choice.text,
            choice.token_ids,
            choice.logprobs,
        )
        assert (len(choice.origins), choice.finish_reason) == (40, "length")
    assert [message.HasField("usage") for message in messages] == [False] * (len(messages) - 1) + [True]
    assert {message.request_id for message in messages} == {"r"}
    prompt = server.stub.Tokenize(pb.TokenizeRequest(messages=USER)).token_ids
    assert (at_once.usage.prompt_tokens, at_once.usage.completion_tokens) == (len(prompt), 120)


def test_usage_counts_speculation_and_the_cache(server):
    request = pb.GenerateRequest(prompt="usage " * 40, max_tokens=40, temperature=0, draft_tokens=3, ignore_eos=True)
    first, second = (server.stub.Generate(request).usage for _ in range(2))
    assert 0 < first.accepted_tokens <= first.drafted_tokens
    assert first.target_steps < first.completion_tokens
    assert first.cached_tokens == 0 < second.cached_tokens < second.prompt_tokens


def test_status_and_processors_describe_the_deployment(server, tiny_model, tiny_draft):
    status = server.status()
    assert (status.model, status.draft, status.max_context) == (tiny_model, tiny_draft, 1024)
    [worker] = status.workers
    assert (worker.ready, worker.state, worker.node_ip) == (True, "ready", "127.0.0.1")
    assert worker.device and worker.device_memory_bytes and worker.total_blocks and worker.pid != status.router_pid
    listed = {info.name: info for info in server.stub.ListProcessors(pb.ListProcessorsRequest()).processors}
    assert "weight" in json.loads(listed["argmax_penalty"].params_schema_json)["properties"]
    assert "json_schema" in listed


@pytest.mark.parametrize(
    ("fields", "parts"),
    [
        ({"prompt": None}, ["exactly one of prompt, messages, prompt_token_ids", "none"]),
        ({"messages": USER}, ["prompt and messages"]),
        ({"prompt": ""}, ["prompt", "at least 1"]),
        ({"prompt": None, "prompt_token_ids": [5] * 1024}, ["prompt_token_ids", "1023", "got 1024"]),
        ({"prompt": "\x01" * 2000}, ["prompt", "1023", "got 2000"]),
        ({"prompt": "x" * 6_000_000}, ["prompt", str(limits.MAX_PROMPT_CHARS)]),
        ({"prompt": None, "prompt_token_ids": [10_000_000]}, ["prompt_token_ids", "10000000"]),
        ({"prompt": None, "prompt_token_ids": [2**32 - 1]}, ["prompt_token_ids", "4294967295"]),
        ({"prompt": None, "messages": [pb.Message(content="no role")]}, ["messages.0.role"]),
        ({"stop_token_ids": [10_000_000]}, ["stop_token_ids", "10000000"]),
        ({"allowed_token_ids": [10_000_000]}, ["allowed_token_ids", "10000000"]),
        ({"logit_bias": {10_000_000: 1}}, ["logit_bias", "10000000"]),
        ({"logit_bias": {1: math.inf}}, ["logit_bias", "inf"]),
        ({"temperature": math.nan}, ["temperature", "nan"]),
        ({"temperature": -1}, ["temperature", "-1", "0"]),
        ({"top_p": 1.5}, ["top_p", "1.5"]),
        ({"max_tokens": 0}, ["max_tokens", "got 0"]),
        ({"n": 0}, ["n: ", "got 0"]),
        ({"n": limits.MAX_CHOICES + 1}, ["n: ", str(limits.MAX_CHOICES)]),
        ({"stop": ["a"] * 33}, ["stop", "32"]),
        ({"stop": ["a"] * 1_000_000}, ["stop", "32", "1000000"]),
        ({"bad_words": ["a"] * 1025}, ["bad_words", "1024"]),
        ({"processors": faulty() * 17}, ["processors", "16"]),
        ({"processors": [pb.Processor(name="argmax_penalt")]}, ["'argmax_penalt'", "did you mean 'argmax_penalty'"]),
        ({"processors": faulty(fail_at="soon")}, ["fail_at", "soon"]),
        ({"processors": faulty(padding="x" * 2**18)}, ["params_json", str(limits.MAX_PARAMS_CHARS)]),
        ({"json_schema": "{not json"}, ["json_schema"]),
        ({"json_schema": '{"items":' * 100 + "{}" + "}" * 100}, ["json_schema", str(limits.MAX_SCHEMA_DEPTH)]),
        ({"json_schema": "{}", "regex": "a"}, ["json_schema and regex"]),
        ({"regex": "(", "request_id": "😀" * 256}, ["regex"]),
    ],
    ids=lambda value: list(value)[-1],
)
def test_bad_input_is_refused_before_any_output_with_the_field_the_value_and_the_limit(server, fields, parts):
    code, details = refusal(server.stub.GenerateStream(pb.GenerateRequest(**{"prompt": "hello"} | fields)))
    assert (code, [part for part in parts if part not in details]) == (CODE.INVALID_ARGUMENT, []), details


def test_tokenize_wants_exactly_one_input(server):
    for request in (pb.TokenizeRequest(), pb.TokenizeRequest(prompt="a", messages=USER)):
        with pytest.raises(grpc.RpcError, match="exactly one of prompt, messages "):
            server.stub.Tokenize(request)


def test_a_malformed_message_and_a_field_from_a_later_release_are_refused(server):
    call = server.channel.unary_stream(f"/{wire.SERVICE}/GenerateStream")
    assert refusal(call(b"\x12\x02\xff\xfe"))[0] == CODE.INVALID_ARGUMENT
    code, details = refusal(call(pb.GenerateRequest(prompt="a").SerializeToString() + b"\xa0\x06\x01"))
    assert (code, "field 100 " in details) == (CODE.UNIMPLEMENTED, True)


def test_a_stated_limit_decides_on_a_large_request(server):
    six_megabytes = pb.GenerateRequest(prompt="a", max_tokens=1, prediction="😀" * 2**20, bad_words=["b"])
    six_megabytes.processors.extend(
        pb.Processor(name="faulty", params_json="{" + " " * 250_000 + "}") for _ in range(8)
    )
    assert six_megabytes.ByteSize() > 6_000_000
    assert server.stub.Generate(six_megabytes).usage.completion_tokens == 1
    code, details = refusal(server.stub.GenerateStream(pb.GenerateRequest(prompt="x" * limits.MAX_MESSAGE_BYTES)))
    assert (code, str(limits.MAX_MESSAGE_BYTES) in details) == (CODE.RESOURCE_EXHAUSTED, True)


def test_a_prompt_three_tokens_short_of_the_context_ends_with_length(server):
    request = pb.GenerateRequest(prompt_token_ids=[5] * 1021, max_tokens=50, draft_tokens=8, ignore_eos=True)
    [choice] = server.stub.Generate(request).choices
    assert (len(choice.token_ids), choice.finish_reason) == (3, pb.FINISH_REASON_LENGTH)


def test_a_processor_that_raises_ends_its_own_request_only(server):
    [worker] = server.status().workers
    bystander = server.stub.GenerateStream(pb.GenerateRequest(prompt="a", max_tokens=200, ignore_eos=True))
    with pytest.raises(grpc.RpcError) as raised:
        server.stub.Generate(pb.GenerateRequest(prompt="a", ignore_eos=True, processors=faulty(fail_at=3)))
    assert (raised.value.code(), "faulty" in raised.value.details()) == (CODE.INTERNAL, True)
    assert whole(bystander).usage.completion_tokens == 200
    assert server.status().workers[0].pid == worker.pid


@pytest.mark.parametrize("how", ["cancels", "times out", "disconnects"])
def test_a_client_that_leaves_frees_its_blocks_and_the_others_go_on(server, how):
    calm = pb.GenerateRequest(prompt="calm", max_tokens=30, seed=1, ignore_eos=True)
    truth = server.stub.Generate(calm).choices[0].token_ids
    slow = pb.GenerateRequest(prompt="a", ignore_eos=True, processors=faulty(seconds=0.5), draft_tokens=0)
    with grpc.insecure_channel(server.grpc, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        stream = channel.unary_stream(f"/{wire.SERVICE}/GenerateStream")
        call = stream(slow.SerializeToString(), timeout=2 if how == "times out" else None)
        if how == "times out":
            assert call.code() == CODE.DEADLINE_EXCEEDED
        else:
            next(call)
            assert server.status().workers[0].used_blocks
        bystander = server.stub.Generate.future(calm)
        if how == "cancels":
            call.cancel()
            until(server.is_idle)
    assert bystander.result().choices[0].token_ids == truth
    until(server.is_idle)  # left to run, it would take over 500 s


def test_metrics_follow_requests_tokens_speculation_and_failed_forks(server):
    def read():
        names = ("time_to_first_token_seconds_count", "completion_tokens_total", "worker_fork_failures_total")
        return [server.metric(f"tandem_{name}") for name in names] + [
            server.metric("tandem_requests_total", code=code) for code in ("OK", "INVALID_ARGUMENT")
        ]

    until(lambda: not server.metric("tandem_open_streams"))
    before = read()
    forkless = faulty(forks=False)
    server.stub.Generate(
        pb.GenerateRequest(prompt="a", max_tokens=20, ignore_eos=True, processors=forkless, draft_tokens=2)
    )
    refusal(server.stub.GenerateStream(pb.GenerateRequest()))
    first_tokens, tokens, forks, answered, refused = (now - then for now, then in zip(read(), before, strict=True))
    assert (first_tokens, tokens, answered, refused) == (1, 20, 1, 1)
    assert forks > 0
    assert server.metric("tandem_proposals_verified_total", position="0") > 0
    assert server.metric("tandem_worker_kv_blocks") == server.status().workers[0].total_blocks


def test_the_log_has_the_request_id_as_one_line_of_text_and_never_the_prompt(server):
    server.stub.Generate(pb.GenerateRequest(request_id="mine\nERROR forged", prompt="a private matter", max_tokens=1))
    refusal(server.stub.GenerateStream(pb.GenerateRequest(prompt="a private matter" * 10**6)))
    until(lambda: r"request 'mine\nERROR forged' OK" in server.log())
    assert "private matter" not in server.log()


def test_grpcurl_lists_the_service_and_streams_an_answer_with_no_proto_file(server, tool):
    def grpcurl(*arguments):
        return subprocess.run(
            [tool("grpcurl"), "-plaintext", *arguments], capture_output=True, text=True, check=True
        ).stdout

    assert {wire.SERVICE, "grpc.health.v1.Health"} <= set(grpcurl(server.grpc, "list").split())
    assert "SERVING" in grpcurl(server.grpc, "grpc.health.v1.Health/Check")
    request = '{"prompt": "hello", "max_tokens": 30, "ignore_eos": true}'
    streamed = grpcurl("-d", request, server.grpc, f"{wire.SERVICE}/GenerateStream")
    assert re.search(r'"completion_?[tT]okens": 30', streamed) and "FINISH_REASON_LENGTH" in streamed
