"""Uploads that stall, against both real ports of a gateway that has no workers."""

import asyncio
import contextlib
import gc
import itertools
import json

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tandem.cluster import wire
from tandem.cluster.api import bounded_reads
from tandem.cluster.api.grpc_server import GrpcServer
from tandem.cluster.api.http import discarding
from tandem.cluster.api.http_server import HttpServer
from tandem.cluster.api.ports import listen
from tandem.cluster.api.value_counts import JsonCounter, count_proto_values
from tandem.cluster.gateway import body_budget
from tandem.cluster.gateway.gateway import Gateway
from tandem.cluster.settings import Settings
from tandem.protos import inference_pb2 as pb
from tandem.workers import limits
from tandem.workers.errors import InvalidRequest, Overloaded
from tandem.workers.request import Request

MIB = 2**20


class Ports:
    async def upload(self, body, missing=0):
        """The HTTP status and the message."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.http_port)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body) + missing}\r\n"
        with contextlib.closing(writer):
            writer.write(f"{head}Content-Type: application/json\r\n\r\n".encode() + body)
            head, _, answer = (await reader.readuntil(b"}}")).partition(b"\r\n\r\n")
        return int(head.split()[1]), json.loads(answer)["error"]["message"]

    async def call(self, message=None):
        """The gRPC status and the message. Without `message`, the call never sends one."""
        call = self.channel.stream_unary(f"/{wire.SERVICE}/Generate")()
        if message is not None:
            await call.write(message)
        return (await call.code()).name, await call.details()

    async def holding(self, size):
        while self.gateway.bodies.used != size:
            await asyncio.sleep(0.01)


def with_ports(scenario):
    async def run():
        ports, listener = Ports(), listen("127.0.0.1", 0, "")
        ports.gateway, ports.http_port = Gateway(Settings(port=0)), listener.getsockname()[1]
        servers = GrpcServer(ports.gateway, None), HttpServer(ports.gateway, listener)
        await servers[0].start()
        options = [("grpc.enable_http_proxy", 0)]
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{servers[0].port}", options) as ports.channel:
                await scenario(ports)
                await ports.holding(0)
        finally:
            await asyncio.gather(*(server.stop(1) for server in servers))

    asyncio.run(asyncio.wait_for(run(), 60))


def test_a_request_that_stalls_is_timed_out_on_both_ports(monkeypatch):
    monkeypatch.setattr(limits, "MAX_READ_SECONDS", 0.3)

    async def scenario(ports):
        message = "the request must arrive whole within 0.3 s"
        assert await ports.upload(b"{", missing=1) == (408, message)
        assert await ports.call() == ("DEADLINE_EXCEEDED", message)

    with_ports(scenario)


def test_stalled_uploads_on_both_ports_share_one_total_and_small_requests_still_pass(monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BODY_BYTES", 24 * MIB)  # 18 for large bodies
    small, large = (pb.GenerateRequest(prompt="a" * size).SerializeToString() for size in (1, MIB))

    async def scenario(ports):
        stalled = [asyncio.create_task(one) for one in (ports.call(), ports.upload(b" " * MIB, missing=MIB))]
        await ports.holding(18 * MIB)
        status, message = await ports.upload(b" " * MIB, missing=1)
        assert (status, f"at most {18 * MIB} bytes" in message) == (429, True)
        refused = await asyncio.gather(ports.call(large), *(ports.call() for _ in range(20)))
        assert {code for code, _ in refused} == {"RESOURCE_EXHAUSTED"}
        monkeypatch.setattr(bounded_reads, "GRACE_SECONDS", 30)  # however busy this machine is
        assert "still starting" in (await ports.call(small))[1]
        assert "still starting" in (await ports.upload(b'{"prompt": "a"}'))[1]
        for task in stalled:
            task.cancel()
        await ports.channel.close()

    with_ports(scenario)


def test_of_a_burst_of_uploads_as_many_as_fit_are_taken_in(monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BODY_BYTES", 16 * MIB)  # 12 for large bodies

    async def scenario(ports):
        uploads = [asyncio.create_task(ports.upload(b" " * (4 * MIB - 1), missing=1)) for _ in range(20)]
        for refused in itertools.islice(asyncio.as_completed(uploads), 17):
            assert (await refused)[0] == 429
        await ports.holding(12 * MIB)
        assert sum(upload.cancel() for upload in uploads) == 3

    with_ports(scenario)


def test_a_refused_upload_is_answered_at_once_and_its_connection_serves_the_next_request(monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BODY_BYTES", MIB)

    async def scenario(ports):
        reader, writer = await asyncio.open_connection("127.0.0.1", ports.http_port)
        with contextlib.closing(writer):
            writer.write(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {8 * MIB}\r\n".encode())
            writer.write(b"Content-Type: application/json\r\n\r\n" + b" " * 2 * MIB)
            assert (await reader.readuntil(b"}}")).startswith(b"HTTP/1.1 429")
            await ports.holding(0)
            writer.write(b" " * 6 * MIB + b"GET /livez HTTP/1.1\r\nHost: x\r\n\r\n")
            assert (await reader.readuntil(b"alive")).startswith(b"HTTP/1.1 200")

    with_ports(scenario)


def test_refused_uploads_take_turns_at_being_discarded(monkeypatch):
    monkeypatch.setattr(discarding, "READS_PER_ROUND", 1)
    received, rounds = discarding.DiscardingInTurns.data_received, []

    def note(self, data):
        if self.cycle and self.cycle.response_complete and not data.strip():
            rounds[-1] += 1
        received(self, data)

    monkeypatch.setattr(discarding.DiscardingInTurns, "data_received", note)

    async def count_rounds():
        while True:
            rounds.append(0)
            await asyncio.sleep(0)

    async def scenario(ports):
        counting = asyncio.create_task(count_rounds())
        connections = [await asyncio.open_connection("127.0.0.1", ports.http_port) for _ in range(6)]
        for reader, writer in connections:
            writer.write(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {4 * MIB}\r\n\r\n".encode())
            await reader.readuntil(b"}}")
        for _, writer in connections:
            writer.write(b" " * 4 * MIB + b"GET /livez HTTP/1.1\r\nHost: x\r\n\r\n")
        for reader, writer in connections:
            assert (await reader.readuntil(b"alive")).startswith(b"HTTP/1.1 200")
            writer.close()
        counting.cancel()

    with_ports(scenario)
    _, *later = filter(None, rounds)  # a connection waits only after its first read
    assert len(later) > 60 and max(later) == 1


def test_a_body_of_millions_of_tiny_values_is_refused_before_it_is_parsed():
    async def scenario(ports):
        status, message = await ports.upload(b'{"x": [' + b"{}," * 2**20 + b"{}]}")
        assert (status, str(limits.MAX_BODY_VALUES) in message) == (400, True)
        code, message = await ports.call(pb.GenerateRequest(messages=[{}]).SerializeToString() * (2**20 + 1))
        assert (code, str(limits.MAX_BODY_VALUES) in message) == ("INVALID_ARGUMENT", True)

    with_ports(scenario)


def test_a_large_bodys_values_count_towards_the_total(monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BODY_BYTES", 4 * MIB)  # 3 for large bodies
    monkeypatch.setattr(bounded_reads, "GRACE_SECONDS", 30)  # however busy this machine is
    ids, text = [1000] * 100_000, "a" * MIB  # the text is the longer of the two

    async def scenario(ports):
        assert (await ports.upload(json.dumps({"prompt": ids}).encode()))[0] == 429
        assert (await ports.call(pb.GenerateRequest(prompt_token_ids=ids).SerializeToString()))[
            0
        ] == "RESOURCE_EXHAUSTED"
        assert "still starting" in (await ports.upload(json.dumps({"prompt": text}).encode()))[1]
        assert "still starting" in (await ports.call(pb.GenerateRequest(prompt=text).SerializeToString()))[1]

    with_ports(scenario)


def test_a_body_that_is_refused_for_its_values_leaves_its_room_to_the_rest_of_a_burst(monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BODY_BYTES", 4 * MIB)  # 3 for large bodies
    budget = body_budget.BodyBudget()
    with budget.hold() as first, budget.hold() as second:
        first.resize(MIB)
        second.resize(2 * MIB)
        with pytest.raises(Overloaded):
            first.add_values(1)
        second.add_values(MIB // body_budget.VALUE_BYTES)
        assert budget.used == 3 * MIB
    assert budget.used == 0


def test_large_requests_that_failed_do_not_pile_up_until_python_collects_them(monkeypatch):
    monkeypatch.setattr(body_budget, "COLLECT_AFTER_BYTES", 4 * MIB)  # two of these
    ids = [1000] * 70_001

    async def scenario(ports):
        for _ in range(8):
            _, message = await ports.call(pb.GenerateRequest(prompt_token_ids=ids).SerializeToString())
            assert "still starting" in message
        await ports.holding(0)
        assert sum(type(each) is Request and len(each.prompt_token_ids) == len(ids) for each in gc.get_objects()) <= 3

    gc.disable()
    try:
        with_ports(scenario)
    finally:
        gc.enable()


@given(st.lists(st.text('\\",[{a', max_size=6), min_size=1), st.integers(1, 5))
def test_punctuation_in_strings_is_not_counted_wherever_the_chunks_end(texts, size):
    body, counter = json.dumps(texts).encode(), JsonCounter()
    for start in range(0, len(body), size):
        counter.feed(body[start : start + size])
    assert counter.values == len(texts)


def test_fields_are_counted_within_messages_and_lists_and_not_within_strings(monkeypatch):
    fields = {"messages": [{"role": "a", "content": "\n\0" * 99}], "prompt_token_ids": [300] * 99}
    data = pb.GenerateRequest(**fields, temperature=1, seed=-1).SerializeToString()
    monkeypatch.setattr(limits, "MAX_BODY_VALUES", 105)
    assert count_proto_values(data, pb.GenerateRequest) == 105
    monkeypatch.setattr(limits, "MAX_BODY_VALUES", 104)
    with pytest.raises(InvalidRequest, match="at most 104 values"):
        count_proto_values(data, pb.GenerateRequest)


@given(st.binary(max_size=64))
def test_counting_leaves_a_malformed_message_to_the_parser(data):
    assert 0 <= count_proto_values(data, pb.GenerateRequest) <= len(data)
