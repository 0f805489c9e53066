"""How a client's call outlives its gateway: which one it asks next, with what, and for how long.

Nothing here waits, so `Client` and `AsyncClient` share all of it.
"""

import logging
import random
import threading
import time
from typing import Any, Self

import grpc

from tandem.cluster import wire
from tandem.cluster.answer import Answer, Received
from tandem.cluster.client.endpoint import Endpoint, was_cut_off, was_not_reached
from tandem.protos import inference_pb2 as pb
from tandem.protos.inference_pb2_grpc import InferenceStub
from tandem.workers.errors import ModelChanged, Overloaded, RequestError, Unavailable, UnknownModel

log = logging.getLogger(__name__)

FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1.0
# A call that no gateway has taken is tried at each address, and so many times more, in case an address is balanced.
FURTHER_TRIES, FURTHER_SECONDS = 3, 5.0
SWITCH_SECONDS = 3.0  # in a live change, the gateways switch to the new models within this of each other
MOST_CUTS = 3  # with nothing received between them, that each get a whole `resume_timeout`

_jitter = random.Random()


class Connection:
    def __init__(self, endpoint: Endpoint, api: Any, place: int) -> None:
        self.place, self.address = place, endpoint.addresses[place]
        self.channel = endpoint.channel(api, self.address)
        self.stub = InferenceStub(self.channel)
        self.calls: set[Call] = set()  # a finalizer may remove one at any moment, so that takes no lock


class Connections:
    """New calls share one connection until it fails one of them. Then they get a new one, to the next address.

    It is new even for the same address, since a balancer chooses a gateway only when a connection is made.
    """

    def __init__(self, endpoint: Endpoint, api: Any) -> None:
        self.endpoint, self.closed = endpoint, False
        self._api, self._lock = api, threading.Lock()
        self._current = Connection(endpoint, api, 0)
        self._replaced: list[Connection] = []  # a draining gateway still finishes their streams

    def join(self, call: "Call") -> Connection:
        with self._lock:
            self._current.calls.add(call)
            return self._current

    def replace(self, failed: Connection) -> None:
        with self._lock:
            if failed is self._current and not self.closed:
                self._replaced.append(failed)
                self._current = Connection(self.endpoint, self._api, (failed.place + 1) % len(self.endpoint.addresses))

    def take_unused(self) -> list[Any]:
        """The replaced channels whose last call has ended, for the caller to close."""
        with self._lock:
            unused = [connection for connection in self._replaced if not connection.calls]
            self._replaced = [connection for connection in self._replaced if connection not in unused]
        return [connection.channel for connection in unused]

    def take_all(self) -> list[Any]:
        """Every channel, for the caller to close. No call is tried again after this."""
        with self._lock:
            self.closed = True
            return [connection.channel for connection in (self._current, *self._replaced)]


class Call:
    """One call of a user's, over as many attempts as it takes. Its deadline covers them all."""

    def __init__(self, connections: Connections, method: str, message: Any) -> None:
        self._connections, self._endpoint = connections, connections.endpoint
        self._method, self._message = method, message
        timeout = self._endpoint.timeout
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._connection: Connection | None = None
        self._ended = False
        self._under_way = False  # a gateway has taken it
        self._failures = self._cuts = 0  # since anything was received
        self._failing_since = 0.0
        self._clearest: RequestError | None = None

    def attempt(self) -> Any:
        """What the stub's method returns."""
        self._connection = self._connections.join(self)
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        method = getattr(self._connection.stub, self._method)
        return method(self._message, timeout=timeout, metadata=self._endpoint.metadata)

    def pause_after(self, failure: grpc.RpcError) -> float:
        """The seconds until the next attempt. If there is to be none, this raises the call's `RequestError`."""
        assert self._connection
        self._connection.calls.discard(self)
        error = self._endpoint.translate(failure, self._connection.address)
        if self._ended or self._connections.closed or not self._may_pass(error):
            raise error from failure
        if not isinstance(error, Overloaded):
            self._connections.replace(self._connection)
        self._count(failure, error)
        beyond_first_round = self._failures - len(self._endpoint.addresses)
        pause = 0.0 if beyond_first_round < 0 else min(FIRST_PAUSE * 2 ** min(beyond_first_round, 16), LONGEST_PAUSE)
        pause *= _jitter.uniform(0.5, 1)
        if not self._goes_on(error, time.monotonic() + pause):
            raise (self._clearest if was_not_reached(failure) and self._clearest else error) from failure
        log.info("%s failed a call (%s): trying again", self._connection.address, error.code)
        return pause

    def end(self) -> None:
        self._ended = True
        if self._connection:
            self._connection.calls.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def _may_pass(self, error: RequestError) -> bool:
        return isinstance(error, Unavailable)

    def _can_repeat(self) -> bool:
        return True

    def _count(self, failure: grpc.RpcError, error: RequestError) -> None:
        is_cut = was_cut_off(failure)
        self._under_way |= is_cut
        self._cuts += is_cut
        if not self._failures or (is_cut and self._cuts <= MOST_CUTS):
            self._failures, self._failing_since = 0, time.monotonic()
        self._failures += 1
        if not was_not_reached(failure):
            self._clearest = error

    def _goes_on(self, error: RequestError, moment: float) -> bool:
        """Whether there is to be an attempt at that moment."""
        waited, beyond_first_round = moment - self._failing_since, self._failures - len(self._endpoint.addresses)
        patience = self._endpoint.resume_timeout
        if not self._can_repeat() or (self._under_way and not patience):
            return False
        if self._deadline is not None and moment >= self._deadline:
            return False
        if self._under_way:
            if isinstance(error, ModelChanged | UnknownModel):
                patience = min(patience, SWITCH_SECONDS)
            return waited <= patience or (beyond_first_round < 0 and self._cuts <= MOST_CUTS)
        return beyond_first_round < 0 or (beyond_first_round < FURTHER_TRIES and waited <= FURTHER_SECONDS)


class StreamCall(Call):
    """`GenerateStream`, and then `ResumeStream` with what has been received."""

    def __init__(self, connections: Connections, request: pb.GenerateRequest) -> None:
        super().__init__(connections, "GenerateStream", request)
        self.is_complete = False
        self._request = request
        self._received: Received | None = None
        self._is_resuming = False  # the attempt is a `ResumeStream` that has given nothing yet
        self._rpc: Any = None

    def attempt(self) -> Any:
        if self._received:
            self._method, self._message = "ResumeStream", wire.resume_to_proto(self._request, self._received)
            self._is_resuming = True
        self._rpc = super().attempt()
        if self._ended:  # from another thread or task, during the pause
            self.end()
        return self._rpc

    def receive(self, message: pb.GenerateResponse) -> Answer:
        part = wire.answer_from_proto(message)
        self._received = self._received or Received()
        self._received.add(part)
        self.is_complete = part.usage is not None
        self._under_way, self._is_resuming, self._failures, self._cuts, self._clearest = True, False, 0, 0, None
        return part

    def end(self) -> None:
        super().end()
        if self._rpc is not None:
            self._rpc.cancel()

    def _may_pass(self, error: RequestError) -> bool:
        """A full queue empties, and during a live change another gateway may have the stream's weights."""
        on_resuming = Overloaded | ModelChanged | UnknownModel
        return isinstance(error, Unavailable) or (self._is_resuming and isinstance(error, on_resuming))

    def _can_repeat(self) -> bool:
        return self._received is None or bool(self._received.resume_token)
