"""The clients over real gRPC, while their gateways are cut off, frozen or draining behind a TCP balancer."""

import asyncio
import contextlib
import time

import grpc
import pytest
from typer.testing import CliRunner

import tandem
from benchmarks.support.free_engine import FreeEngine, detokenize, expected
from tandem.cluster.api.grpc_server import GrpcServer
from tandem.cluster.cli import app
from tandem.protos import inference_pb2 as pb
from tandem.protos.inference_pb2_grpc import InferenceStub
from tandem.workers.config import EngineConfig
from tandem.workers.frontend.preprocessor import Preprocessor
from tests.cluster.gateway.local import LocalWorker, gateway_of

ASKED = {"max_tokens": 12, "n": 2, "logprobs": 1}


class Balancer:
    """Gives each new connection to the next of its ports."""

    def __init__(self, *ports):
        self.ports, self.connections = ports, 0
        self.flowing = asyncio.Event()
        self.flowing.set()
        self._writers = []

    async def start(self):
        self.listener = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self.listener.sockets[0].getsockname()[1]}"
        return self

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    def tell_first_client(self, frame):
        self._writers[0].write(frame)

    def kill(self):
        self.listener.close()
        self.flowing.set()
        self.cut()

    async def _relay(self, reader, writer):
        self.connections += 1
        far_reader, far = await asyncio.open_connection(
            "127.0.0.1", self.ports[(self.connections - 1) % len(self.ports)]
        )
        self._writers += writer, far
        await asyncio.gather(self._copy(reader, far), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                await self.flowing.wait()
                writer.write(data)
        writer.close()


class Deployment:
    """Its worker stops after three steps, until `go_on`."""

    def __init__(self, preprocessor):
        engine = FreeEngine()
        engine.setup(EngineConfig())
        self.worker, self._preprocessor = LocalWorker(engine), preprocessor
        self.worker.steps_left = 3
        self.gateways, self.servers, self.balancers = [], [], []

    async def add_gateway(self, **how):
        """Returns a balancer that stands for the way to it."""
        self.gateways.append(gateway_of(self.worker, self._preprocessor, **how))
        self.servers.append(server := GrpcServer(self.gateways[-1], None))
        await server.start()
        return await self.balance(server)

    async def balance(self, *servers):
        self.balancers.append(await Balancer(*(server.port for server in servers)).start())
        return self.balancers[-1]

    async def stalled(self):
        while self.worker.steps_left:
            await asyncio.sleep(0.005)

    def go_on(self, steps=float("inf")):
        self.worker.steps_left = steps


@pytest.fixture(scope="module")
def preprocessor(tiny_model):
    return Preprocessor.load(EngineConfig(model=tiny_model))


@pytest.fixture
def run(preprocessor):
    async def around(scenario):
        deployment = Deployment(preprocessor)
        try:
            async with asyncio.timeout(60):
                await scenario(deployment)
        finally:
            for balancer in deployment.balancers:
                balancer.kill()
            for server in deployment.servers:
                await server.stop(0)

    return lambda scenario: asyncio.run(around(scenario))


class InThreads:
    """`Client` with the calls of `AsyncClient`, so that one test serves both."""

    def __init__(self, *arguments, **options):
        self._client = tandem.Client(*arguments, **options)

    def generate(self, *arguments, **options):
        return asyncio.to_thread(self._client.generate, *arguments, **options)

    def stream(self, *arguments, **options):
        stream = self._client.stream(*arguments, **options)

        class Pieces:
            def __anext__(self):
                return asyncio.to_thread(next, stream)

            def result(self):
                return asyncio.to_thread(stream.result)

        return Pieces()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        self._client.close()


both = pytest.mark.parametrize("kind", [tandem.AsyncClient, InThreads])


def assert_whole(answer, resumes):
    for index, choice in enumerate(answer.choices):
        tokens = expected([5], 12, index=index)
        assert (choice.token_ids, choice.text) == (tokens, detokenize(tokens))
        assert [entry.token_id for entry in choice.logprobs] == tokens
    assert (answer.usage.completion_tokens, answer.usage.resumes) == (24, resumes)


@both
def test_a_stream_goes_on_at_the_next_address_and_so_do_later_calls(run, kind):
    async def scenario(deployment):
        first, gone, last = [await deployment.add_gateway() for _ in range(3)]
        gone.kill()
        async with kind([first.address, gone.address, last.address]) as client:
            await anext(stream := client.stream([5], **ASKED))
            first.cut()
            deployment.go_on()
            assert_whole(await stream.result(), resumes=1)
            assert_whole(await client.generate([5], **ASKED), resumes=0)
        assert (first.connections, last.connections) == (1, 1)

    run(scenario)


@both
def test_a_whole_answer_is_asked_for_again(run, kind):
    async def scenario(deployment):
        first, second = await deployment.add_gateway(), await deployment.add_gateway()
        async with kind(f"{first.address}, {second.address}") as client:
            answer = asyncio.ensure_future(client.generate([5], **ASKED))
            await deployment.stalled()
            first.kill()
            deployment.go_on()
            assert_whole(await answer, resumes=0)

    run(scenario)


@both
def test_a_stream_goes_on_when_its_gateways_port_is_stopped_without_grace(run, kind):
    async def scenario(deployment):
        first, second = await deployment.add_gateway(), await deployment.add_gateway()
        async with kind([first.address, second.address]) as client:
            await anext(stream := client.stream([5], **ASKED))
            await deployment.servers[0].stop(0)
            deployment.go_on()
            assert_whole(await stream.result(), resumes=1)

    run(scenario)


@pytest.mark.parametrize(
    "frame",
    ["000004 03 00 00000001 00000002", "000004 03 00 00000001 00000008", "000000 00 01 00000001"],
    ids=["RST_STREAM with INTERNAL_ERROR", "RST_STREAM with CANCEL", "DATA with END_STREAM"],
)
def test_a_stream_goes_on_when_a_proxy_ends_it_without_a_status(run, frame):
    async def scenario(deployment):
        proxy = await deployment.add_gateway()
        deployment.go_on(1)
        async with tandem.AsyncClient(proxy.address) as client:
            await anext(stream := client.stream([5], **ASKED))
            proxy.tell_first_client(bytes.fromhex(frame))
            answer = asyncio.ensure_future(stream.result())
            while len(deployment.worker.attempts) < 2 and not answer.done():
                await asyncio.sleep(0.005)
            deployment.go_on()
            assert_whole(await answer, resumes=1)

    run(scenario)


def test_a_frozen_gateway_is_left_after_the_heartbeat_timeout(run):
    async def scenario(deployment):
        first, second = await deployment.add_gateway(), await deployment.add_gateway()
        async with tandem.AsyncClient([first.address, second.address], heartbeat_timeout=3) as client:
            await anext(stream := client.stream([5], **ASKED))
            first.flowing.clear()
            deployment.go_on()
            assert_whole(await asyncio.wait_for(stream.result(), 15), resumes=1)

    run(scenario)


@both
def test_behind_one_address_a_draining_gateway_keeps_its_streams_until_it_ends_and_gets_no_new_ones(run, kind):
    async def scenario(deployment):
        await deployment.add_gateway(), await deployment.add_gateway()
        balanced, (old, new) = await deployment.balance(*deployment.servers), deployment.gateways
        async with kind(balanced.address) as client:
            await anext(early := client.stream([5], **ASKED))
            draining = asyncio.create_task(old.drain(0))
            await asyncio.sleep(0.01)
            late = asyncio.ensure_future(client.stream([5], **ASKED).result())
            while not new.model().streams:
                await asyncio.sleep(0.005)
            assert len(old.model().streams) == 1
            old.abandon("its time to drain is over")
            deployment.go_on()
            assert_whole(await early.result(), resumes=1)
            assert_whole(await late, resumes=0)
            await draining

    run(scenario)


def test_a_resume_waits_out_a_full_queue_and_skips_a_gateway_with_other_weights(run):
    async def scenario(deployment):
        ways = [await deployment.add_gateway(weights=weights) for weights in ("old", "new", "old")]
        async with tandem.AsyncClient([way.address for way in ways]) as client:
            await anext(stream := client.stream([5], **ASKED))
            deployment.worker.refusals = 2
            ways[0].kill()
            deployment.go_on()
            assert_whole(await stream.result(), resumes=1)

    run(scenario)


@pytest.mark.parametrize(
    ("first", "second", "options", "error", "said"),
    [
        ({}, {"weights": "new"}, {}, tandem.ModelChanged, "'tiny' has other weights"),
        ({"can_resume": False}, {}, {}, tandem.Unavailable, "was lost"),
        ({}, {}, {"resume_timeout": 0}, tandem.Unavailable, "was lost"),
        ({}, None, {"resume_timeout": 0.2}, tandem.Unavailable, "was lost"),
        ({}, None, {"timeout": 1.5}, (tandem.Unavailable, tandem.DeadlineExceeded), "was lost|Deadline"),
    ],
)
def test_a_stream_that_cannot_go_on_raises_and_says_why(run, first, second, options, error, said):
    async def scenario(deployment):
        ways = [await deployment.add_gateway(**how) for how in (first, second) if how is not None]
        async with tandem.AsyncClient([way.address for way in ways], **options) as client:
            await anext(stream := client.stream([5], **ASKED))
            ways[0].kill()
            deployment.go_on()
            began = time.monotonic()
            with pytest.raises(error, match=said):
                await stream.result()
            assert time.monotonic() - began < 20  # and so not at the default `resume_timeout`

    run(scenario)


def test_the_command_line_resumes_too(run):
    async def scenario(deployment):
        first, second = await deployment.add_gateway(), await deployment.add_gateway()
        arguments = ["generate", "--raw", "a", "--max-tokens=12", "-q", f"--server={first.address},{second.address}"]
        disturbed = asyncio.ensure_future(asyncio.to_thread(CliRunner().invoke, app, arguments))
        await deployment.stalled()
        await asyncio.sleep(0.2)
        first.kill()
        deployment.go_on()
        result = await disturbed
        calm = await asyncio.to_thread(CliRunner().invoke, app, arguments)
        assert (result.exit_code, result.stdout, len(result.stdout.split())) == (0, calm.stdout, 12)

    run(scenario)


def test_a_client_made_from_the_proto_alone_resumes_as_the_manual_says(run):
    async def scenario(deployment):
        way, request = await deployment.add_gateway(), pb.GenerateRequest(prompt_token_ids=[5], max_tokens=12)
        async with grpc.aio.insecure_channel(way.address, [("grpc.enable_http_proxy", 0)]) as channel:
            stub = InferenceStub(channel)
            message = await (call := stub.GenerateStream(request)).read()
            call.cancel()
            deployment.go_on()
            had = pb.ReceivedChoice(index=0, token_ids=message.choices[0].token_ids)
            resume = pb.ResumeRequest(request=request, resume_token=message.resume_token, choices=[had])
            messages = [message, *[each async for each in stub.ResumeStream(resume)]]
            assert "".join(each.choices[0].text for each in messages) == detokenize(expected([5], 12))
            assert not messages[-1].resume_token
            resume.choices.append(had)
            for bad, said in ((resume, "an index of its own"), (pb.ResumeRequest(request=request), "got 0 bytes")):
                with pytest.raises(grpc.RpcError, match=said) as refusal:
                    await stub.ResumeStream(bad).read()
                assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT

    run(scenario)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"address": []}, "gRPC host and port"),
        ({"address": "a:1,http://b:2"}, "gRPC host and port"),
        ({"resume_timeout": -1}, "resume_timeout"),
        ({"heartbeat_timeout": 0}, "heartbeat_timeout"),
    ],
)
def test_a_bad_argument_is_refused_by_name(arguments, said):
    with pytest.raises(tandem.TandemError, match=said):
        tandem.Client(**arguments)
