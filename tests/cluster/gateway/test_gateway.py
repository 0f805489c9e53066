"""Admission and back-pressure, on a server with room for 8 running requests and 8 waiting ones."""

import contextlib
import time

import grpc
import pytest

from benchmarks.support import free_engine
from benchmarks.support.free_engine import ask
from benchmarks.support.server import until, whole
from tandem.protos.inference_pb2_grpc import InferenceStub

CODE = grpc.StatusCode


@contextlib.contextmanager
def filled(server, count):
    """That many requests that would run for hours."""
    calls = [server.stub.GenerateStream(ask(1000, pace=100)) for _ in range(count)]
    try:
        until(lambda: (now := server.status()).queued_requests + now.workers[0].running_requests == count)
        yield calls
    finally:
        for call in calls:
            call.cancel()
        until(server.is_idle)


def test_past_the_queues_bound_a_request_is_refused_at_once(free_server):
    with filled(free_server, 16):
        assert free_server.metric("tandem_queued_requests") == 8
        with pytest.raises(grpc.RpcError, match="max_queue of 8") as raised:
            free_server.stub.Generate(ask())
        assert raised.value.code() == CODE.RESOURCE_EXHAUSTED
    assert free_server.stub.Generate(ask()).choices[0].token_ids == free_engine.expected([5], 5)


def test_a_queued_request_leaves_the_queue_with_its_client_and_the_next_one_runs(free_server):
    timed_out = free_server.metric("tandem_requests_total", code="DEADLINE_EXCEEDED")
    with filled(free_server, 8) as running:
        expiring, cancelled = (
            free_server.stub.Generate.future(ask(), timeout=3),
            free_server.stub.Generate.future(ask()),
        )
        waiting = free_server.stub.Generate.future(ask())
        assert expiring.code() == CODE.DEADLINE_EXCEEDED
        cancelled.cancel()
        until(lambda: free_server.status().queued_requests == 1)
        running[0].cancel()
        assert waiting.result().usage.completion_tokens == 5
    assert free_server.metric("tandem_requests_total", code="DEADLINE_EXCEEDED") == timed_out + 1


def test_a_client_that_does_not_read_holds_no_worker_and_loses_nothing(free_server):
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    parked = free_server.metric("tandem_parked_streams_total")
    with grpc.insecure_channel(free_server.grpc, small_window) as channel:
        call = InferenceStub(channel).GenerateStream(ask(600, pace=0.001, n=8, logprobs=20))
        until(lambda: free_server.metric("tandem_parked_streams_total") > parked and free_server.is_idle())
        assert free_server.stub.Generate(ask(n=8)).usage.completion_tokens == 40
        for index, choice in enumerate(whole(call).choices):
            assert choice.token_ids == free_engine.expected([5], 600, index=index)


def test_a_connection_holds_while_its_client_pings_and_no_token_comes(free_server):
    """gRPC's default ends a connection at the third ping within five minutes."""
    pinging = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(free_server.grpc, pinging) as channel:
        began = time.monotonic()
        assert whole(InferenceStub(channel).GenerateStream(ask(2, pace=6))).usage.completion_tokens == 2
        assert time.monotonic() - began > 5


def test_a_field_that_the_engine_does_not_honour_is_refused_by_name(free_server):
    with pytest.raises(grpc.RpcError, match="min_p: not supported") as raised:
        free_server.stub.Generate(ask(min_p=0.1))
    assert raised.value.code() == CODE.UNIMPLEMENTED


def test_a_late_failure_comes_after_the_tokens_that_went_before_it(free_server):
    messages = []
    with pytest.raises(grpc.RpcError, match="refused as asked") as raised:
        messages.extend(free_server.stub.GenerateStream(ask(9, top_k=free_engine.REFUSE)))
    assert raised.value.code() == CODE.INVALID_ARGUMENT
    assert whole(messages).choices[0].token_ids == free_engine.expected([5], 4)
