"""Divides a step among its requests, so that none holds up the others. What does not fit waits for a later step."""

from math import inf

from tandem.workers import limits
from tandem.workers.processors.share import Share
from tandem.workers.speculation.scheduled import Scheduled

LEAST_ROWS = 8  # of the target's pass, for a request's choices and proposals, however many requests there are
LEAST_STEP_ROWS = 64
MARGIN = 0.8  # of its seconds that a request's rows are planned to take: a row that is then not verified is wasted
MOST_WAITS = 16  # steps that a request sits out because one of its rows takes longer than its share


class Shares:
    def __init__(self) -> None:
        self.request_seconds = limits.MAX_REQUEST_STEP_SECONDS
        self.step_seconds = limits.MAX_SHARED_STEP_SECONDS

    def allot(self, batch: list[Scheduled], step_tokens: int, *, alone: bool = True) -> list[Scheduled]:
        """The batch, less the rows that their requests cannot afford. It is never emptied if no other is in flight."""
        requests: dict[Share, list[Scheduled]] = {}
        for entry in batch:
            if entry.end > entry.sequence.next_row:  # else it only computes its prompt, which the scheduler bounds
                requests.setdefault(entry.sequence.chain.share, []).append(entry)
        if not requests:
            return batch
        seconds = min(self.request_seconds, self.step_seconds / len(requests))
        step_rows = max(step_tokens, LEAST_STEP_ROWS)
        rows = max(LEAST_ROWS, min(step_rows, 2 * step_rows // len(requests)))
        costly = sorted((share for share in requests if share.row_seconds > seconds), key=lambda share: -share.waited)
        waiting = self._sitting_out(costly)
        if alone and len(waiting) == len(requests):
            waiting.remove(costly[0])
        for share, entries in requests.items():
            share.waited = share.waited + 1 if share in waiting else 0
            share.allowance = seconds
            share.begin_phase()
            affordable = max(1.0, MARGIN * seconds / share.row_seconds) if share.row_seconds else inf
            used = _trim(entries, 0 if share in waiting else affordable)
            share.proposals = min(rows - sum([entry.count for entry in entries]), affordable - used)
        return [entry for entry in batch if entry.count]

    def _sitting_out(self, costly: list[Share]) -> set[Share]:
        """Of the requests whose one row exceeds their share, those that have not waited for it or do not fit."""
        left, waiting = self.step_seconds, set()
        for share in costly:
            due = share.waited >= MOST_WAITS or (share.waited + 1) * self.request_seconds >= share.row_seconds
            if due and left > 0:
                left -= share.row_seconds
            else:
                waiting.add(share)
        return waiting


def _trim(entries: list[Scheduled], most: float) -> int:
    """Keep at most that many rows for processors, the choices that are furthest behind first. Returns how many."""
    if len(entries) == 1 == entries[0].count <= most:
        return 1
    used = 0
    for entry in sorted(entries, key=lambda entry: entry.sequence.next_row):
        wanted = entry.end - entry.sequence.next_row
        kept = int(min(wanted, most - used))
        entry.count -= wanted - kept
        used += kept
    return used
