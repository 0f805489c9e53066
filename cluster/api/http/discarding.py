"""Refused uploads are read to their end, so that their clients can read the refusal. They take turns at that."""

import asyncio
from collections import deque
from typing import Any

import h11
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.h11_impl import H11Protocol

READS_PER_ROUND = 8  # of the event loop. Each read is at most 256 KiB.


class Turns:
    """The connections of one server that wait to discard more."""

    def __init__(self) -> None:
        self._waiting: deque[FlowControl] = deque()

    def wait(self, flow: FlowControl) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._resume)
        flow.pause_reading()
        self._waiting.append(flow)

    def _resume(self) -> None:
        for _ in range(min(READS_PER_ROUND, len(self._waiting))):
            self._waiting.popleft().resume_reading()
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._resume)


class DiscardingInTurns(H11Protocol):
    """uvicorn's own reads from every such connection in each round, so a burst of them delays streams and probes.

    It is the one on h11, since httptools has no limit on headers.
    """

    def __init__(self, turns: Turns, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._turns = turns

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.conn.our_state is h11.DONE and self.conn.their_state is h11.SEND_BODY:
            self._turns.wait(self.flow)
