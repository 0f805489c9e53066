"""Ways to send one request to the server under test. Each returns the outcome in a few words."""

import contextlib
import http.client
import json
import socket
import threading
import time
from urllib.parse import urlsplit

import grpc

from benchmarks.support.server import Server
from tandem.cluster import wire
from tandem.protos import inference_pb2 as pb

PATIENCE = 40  # seconds for an answer or a refusal
STALL_SECONDS = 2
ANSWERED, LEFT, NO_OUTCOME = "answered", "its client left", "NO OUTCOME"
CUT_OFF = "CUT OFF"
REFUSALS = {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "400", "413", "429"}


def call(server: Server, data: bytes, method: str = "GenerateStream", seconds: float = PATIENCE) -> str:
    try:
        for _ in server.channel.unary_stream(f"/{wire.SERVICE}/{method}")(data, timeout=seconds):
            pass
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return LEFT if seconds < PATIENCE else NO_OUTCOME
        return f"{error.code().name} {error.details()}"
    return ANSWERED


def message(**fields: object) -> bytes:
    inputs = {} if fields.keys() & {"prompt", "prompt_token_ids"} else {"prompt": "Count: 1, 2,"}
    return pb.GenerateRequest(**{"max_tokens": 6, "seed": 1, **inputs, **fields}).SerializeToString()


def post(server: Server, body: bytes, path: str = "/v1/completions", missing: int = 0) -> str:
    """With `missing`, the body stops that many bytes short, and the client leaves after a while."""
    address = urlsplit(server.http)
    with contextlib.closing(http.client.HTTPConnection(address.hostname, address.port, timeout=PATIENCE)) as connection:
        headers = {"Content-Type": "application/json", "Content-Length": str(len(body) + missing)}
        try:
            connection.request("POST", path, body, headers)
            connection.sock.settimeout(STALL_SECONDS if missing else PATIENCE)
            response = connection.getresponse()
        except TimeoutError:
            return LEFT if missing else NO_OUTCOME
        except ConnectionError:
            return CUT_OFF
        text = response.read()
    return ANSWERED if response.status == 200 else f"{response.status} {json.loads(text)['error']['message']}"


def stalled_call(server: Server, data: bytes) -> str:
    """A gRPC call through a relay that stops shortly before the end of the message."""
    host, _, port = server.grpc.rpartition(":")

    def relay(source: socket.socket, sink: socket.socket, most: float) -> None:
        with contextlib.suppress(OSError):
            while most > 0 and (chunk := source.recv(2**16)):
                sink.sendall(chunk)
                most -= len(chunk)

    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection((host, int(port))) as upstream:
        options = [*wire.CHANNEL_OPTIONS, ("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(f"127.0.0.1:{listener.getsockname()[1]}", options) as channel:
            future = channel.unary_unary(f"/{wire.SERVICE}/Generate").future(data)
            with listener.accept()[0] as client:
                for arguments in ((client, upstream, len(data) - 2**17), (upstream, client, float("inf"))):
                    threading.Thread(target=relay, args=arguments, daemon=True).start()
                time.sleep(STALL_SECONDS)
                outcome = f"{future.code().name} {future.details()}" if future.done() else LEFT
                upstream.shutdown(socket.SHUT_RDWR)
    return outcome


def is_sound(outcome: str) -> bool:
    return outcome in (ANSWERED, LEFT) or outcome.split()[0] in REFUSALS
