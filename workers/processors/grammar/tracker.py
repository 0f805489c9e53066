"""Keeps a cursor at the end of an answer, with a bounded amount of work on the step loop.

A sequence starts on a shared cursor, whose limits keep a mask short. When it reaches one of those, it moves to a
private cursor on a background thread, which goes over the answer from its start and computes every mask on the way.
Only that cursor's limits end an answer, so neither a failover nor another request changes where one ends. The clock
decides only in which step a mask is ready.
"""

import copy
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import monotonic
from typing import Self

from tandem.workers.processors.grammar.compiler import Compiled
from tandem.workers.processors.grammar.cursor import Cursor, PrivateCursor
from tandem.workers.processors.history import View

CATCH_UP_SECONDS = 0.05  # of one call, as after a failover
BACKGROUND_SECONDS = 0.5  # of one turn on a background thread
WAIT_SECONDS = 0.01  # for that thread, in one call
MAX_FORK_BACKLOG = 128  # tokens; a fork that is further behind gives no mask

_background = ThreadPoolExecutor(2, "tandem-grammar")


class Tracker:
    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        self._forked = False
        self._turn: Future[bool] | None = None  # while there is one, its thread owns the cursor and the backlog
        self.private = False
        self._cursor: Cursor | None = Cursor(compiled)  # None until a private one is compiled
        self._seen: View | None = None
        self._backlog: deque[int] = deque()  # the tokens of `_seen` that the cursor has not consumed

    def fork(self) -> Self:
        """For proposals. It never waits, and gives no cursor where the original would need a private one."""
        forked = copy.copy(self)
        forked._forked, forked._turn = True, None
        if not self.private and self._cursor:
            forked._cursor, forked._backlog = self._cursor.fork(), self._backlog.copy()
        return forked

    def ready(self, view: View) -> bool:
        """Work towards the mask after `view`. False if it takes another call."""
        if not self._turn:
            self._follow(view)
            if not self.private:
                if not self._catch_up(CATCH_UP_SECONDS):
                    return False
                if self._cursor and not self._cursor.at_limit:
                    return True
                self._compiled.exhausted = True
                self.private, self._cursor, self._backlog = True, None, deque(view.last(view.produced))
            elif self._cursor and not self._backlog:
                return True
            self._turn = _background.submit(self._catch_up, BACKGROUND_SECONDS)
        if not wait([self._turn], WAIT_SECONDS).done:
            return False
        turn, self._turn = self._turn, None
        return turn.result() and self.ready(view)

    def cursor(self, view: View) -> Cursor | None:
        """The cursor after `view`, however long that takes. None from a fork that cannot have it at once."""
        if not self._forked:
            while not self.ready(view):
                pass
            return self._cursor
        if self.private:
            return None
        self._follow(view)
        if not self._cursor or len(self._backlog) > MAX_FORK_BACKLOG:
            return None
        while self._backlog and not self._cursor.broken:
            self._cursor.advance(self._backlog.popleft())
        return self._cursor

    def _follow(self, view: View) -> None:
        if self._seen and not view.extends(self._seen):
            self.private, self._cursor, self._seen, self._backlog = False, Cursor(self._compiled), None, deque()
        self._backlog += view.last(view.produced - (self._seen.produced if self._seen else 0))
        self._seen = view

    def _catch_up(self, seconds: float) -> bool:
        """The same calls of llguidance, however they are divided among turns. False if the time ran out."""
        deadline = monotonic() + seconds
        cursor = self._cursor = self._cursor or PrivateCursor(self._compiled)
        cursor.mask()
        while self._backlog and not (cursor.broken or cursor.at_limit):
            cursor.advance(self._backlog.popleft())
            cursor.mask()
            if self._backlog and monotonic() > deadline:
                return False
        self._backlog.clear()
        return True
