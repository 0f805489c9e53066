"""An ordinary client, a probe and a memory gauge, in a process of their own so that the senders cannot delay them."""

import contextlib
import http.client
import multiprocessing
import threading
import time
from multiprocessing.connection import Connection
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc
import psutil

from tandem.protos import inference_pb2 as pb
from tandem.protos.inference_pb2_grpc import InferenceStub


class Worst(NamedTuple):
    pause: float  # seconds between two messages of the ordinary stream; infinite if it failed
    livez: float  # seconds
    memory: int  # the gateway's resident bytes


class Watch:
    def __init__(self, grpc_address: str, http_url: str, pid: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs, grpc_address, http_url, pid), daemon=True).start()

    def start(self) -> None:
        """Returns once the ordinary stream is under way."""
        self._pipe.send(None)
        self._pipe.recv()

    def stop(self) -> Worst:
        self._pipe.send(None)
        return self._pipe.recv()


def _serve(pipe: Connection, grpc_address: str, http_url: str, pid: int) -> None:
    stub = InferenceStub(grpc.insecure_channel(grpc_address, [("grpc.enable_http_proxy", 0)]))
    with contextlib.suppress(EOFError):
        while True:
            pipe.recv()
            pipe.send(_watch(pipe, stub, http_url, psutil.Process(pid)))


def _watch(pipe: Connection, stub: InferenceStub, http_url: str, gateway: psutil.Process) -> Worst:
    pauses, flowing, over = [0.0], threading.Event(), threading.Event()
    reader = threading.Thread(target=_read, args=(stub, pauses, flowing, over))
    reader.start()
    flowing.wait()
    pipe.send(None)
    livez, memory, address = 0.0, 0, urlsplit(http_url)
    while not pipe.poll(0.03):
        began = time.monotonic()
        with contextlib.closing(http.client.HTTPConnection(address.hostname, address.port)) as connection:
            connection.request("GET", "/livez")
            connection.getresponse().read()
        livez, memory = max(livez, time.monotonic() - began), max(memory, gateway.memory_info().rss)
    pipe.recv()
    over.set()
    reader.join()
    return Worst(max(pauses), livez, memory)


def _read(stub: InferenceStub, pauses: list[float], flowing: threading.Event, over: threading.Event) -> None:
    """A stream that reaches the end of the context is followed by another, whose time in the queue is no pause."""
    while not over.is_set():
        call, last = stub.GenerateStream(pb.GenerateRequest(prompt="Once", ignore_eos=True, draft_tokens=0)), None
        try:
            for _ in call:
                now = time.monotonic()
                pauses.append(now - (last or now))
                last = now
                flowing.set()
                if over.is_set():
                    break
        except grpc.RpcError:
            pauses.append(float("inf"))
            return flowing.set()
        call.cancel()
    return None
