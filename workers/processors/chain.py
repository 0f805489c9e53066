"""The ordered processors of one choice, and the one function that runs many chains over a batch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import inf, isnan
from typing import Any

import torch
from torch import Tensor

from tandem.workers.errors import InvalidRequest, ProcessorError, RequestError
from tandem.workers.processors.base import LogitsProcessor, Tokens
from tandem.workers.processors.builtin.base import Builtin, Stage
from tandem.workers.processors.device.counts import TokenCounts
from tandem.workers.processors.device.histories import Histories, Sources, of_rows
from tandem.workers.processors.device.index_guard import IndexGuard
from tandem.workers.processors.faults import log_survived, to_request_error
from tandem.workers.processors.grammar.guided import Guided
from tandem.workers.processors.plugin_call import call_plugin
from tandem.workers.processors.share import LONG_CALL_SECONDS, UNTIMED_SECONDS, Share, clock
from tandem.workers.transfer import Download, Moment, upload

INF_MARGIN = 1e6  # a logit of +inf becomes this far above all others: finite, yet sampled at any temperature
SHORT_CALL_SECONDS = 0.001  # a plugin's call that takes no longer has not waited for a pass


@dataclass(frozen=True, slots=True)
class ChainEntry:
    name: str
    processor: LogitsProcessor
    order: tuple[Stage, int]  # the stage, and the rank within it
    built_in: bool  # a built-in works on the batch in place; a plugin only ever sees a copy

    @property
    def needs_replay(self) -> bool:
        return not (self.processor.pure or self.built_in)

    @property
    def reads_tokens(self) -> bool:
        """Whether it is a built-in that cannot act on a history with pending tokens."""
        return self.built_in and isinstance(self.processor, Builtin) and self.processor.reads_tokens

    @property
    def kind(self) -> tuple[tuple[Stage, int], int, bool]:
        """Entries of one kind are run in one call. Kinds sort in the order in which they run."""
        return self.order, id(type(self.processor)), self.reads_tokens


class Chain:
    def __init__(self, entries: Iterable[ChainEntry] = (), *, forked: bool = False, share: Share | None = None) -> None:
        self.entries = sorted(entries, key=lambda entry: entry.order)
        self.forked = forked
        self.failures = 0  # on a fork: how many processors failed and were dropped
        self.pure = all(entry.processor.pure for entry in self.entries)
        self.needs_replay = any(entry.needs_replay for entry in self.entries)
        self.constrained = any(entry.order[0] == Stage.GRAMMAR for entry in self.entries)
        self.steady = steady = not self.constrained and all(entry.built_in for entry in self.entries)
        self.share = share or Share(steady, row_seconds=0.0 if steady else UNTIMED_SECONDS)
        self.kinds = _interned(tuple(entry.kind for entry in self.entries))
        self.called_at = -1  # the length of the last history that a stateful plugin was called with

    def __bool__(self) -> bool:
        return bool(self.entries)

    def fork(self) -> "Chain":
        """A chain for the draft's proposals. Running it does not change the state of this one."""
        if self.pure and self.steady:  # it has no state, and nothing in it is ever dropped
            return self
        started = clock()
        entries = [entry if entry.processor.pure else _fork(entry) for entry in self.entries]
        self.share.charge(started)
        forked = Chain(filter(None, entries), forked=True, share=self.share)
        forked.failures = len(self.entries) - len(forked.entries)
        return forked

    def ready(self, tokens: Tokens) -> bool:
        """False if the grammar's mask after this history needs more work than one step should wait for."""
        for entry in self.entries:
            if entry.built_in and isinstance(entry.processor, Guided):
                started = clock()
                try:
                    return entry.processor.ready(tokens)
                except BaseException as error:  # `process` meets it again, and reports it
                    log_survived(entry.name, "ahead of its mask", error)
                finally:
                    self.share.charge(started)
        return True

    def forced(self, tokens: Tokens) -> list[int]:
        """The grammar's jump-forward tokens after this history. Never raises: `process` reports any error."""
        for entry in self.entries:
            if entry.built_in and isinstance(entry.processor, Guided):
                started = clock()
                try:
                    return entry.processor.forced(tokens)
                except BaseException as error:  # a Rust panic in llguidance is not an Exception
                    log_survived(entry.name, "in jump-forward", error)
                finally:
                    self.share.charge(started)
        return []

    def is_satisfied(self, tokens: Tokens) -> bool:
        """Whether its constraint, if it has one, lets the answer end after this history."""
        constraints = (entry.processor for entry in self.entries if entry.built_in)
        return all(each.is_satisfied(tokens) for each in constraints if isinstance(each, Guided))

    def replay(self, tokens: Tokens, logits_row: Tensor, counts: TokenCounts | None = None) -> RequestError | None:
        """Rebuild the stateful plugins after a failover, by repeating their call at this position.

        With the sampler's `counts`, penalties take the kernel that they took the first time, and give the same bits.
        """
        end = max((i + 1 for i, entry in enumerate(self.entries) if entry.needs_replay), default=0)
        head = Chain(self.entries[:end], share=self.share)
        try:
            histories = Histories(Sources([tokens.view], counts=counts), [0], [0]) if counts else [tokens]
            return process([head], histories, logits_row[None].clone()).get(0)
        finally:
            self.called_at = head.called_at

    def drop(self, entry: ChainEntry) -> None:
        if any(kept is entry for kept in self.entries):
            self.entries = [kept for kept in self.entries if kept is not entry]
            self.kinds = tuple(kept.kind for kept in self.entries)
            self.failures += 1


@dataclass(slots=True)
class _Call:
    """The rows that have one kind of processor."""

    rows: list[int] = field(default_factory=list)
    entries: list[ChainEntry] = field(default_factory=list)


class Faults:
    """The rows whose processors failed. What a processor left in a row on a GPU is known only once that has run."""

    def __init__(self, chains: Sequence[Chain], *, deferred: bool) -> None:
        self.known: dict[int, RequestError] = {}
        self.deferred = deferred
        self._chains = chains
        self._checks: list[tuple[_Call, Download]] = []

    def read(self) -> dict[int, RequestError]:
        """The first error of each row. This waits for the device, unless something later has been read."""
        while self._checks:
            self._judge(*self._checks.pop())  # the earliest comes last, and prevails
        return self.known

    def add(self, row: int, entry: ChainEntry, error: RequestError) -> None:
        if self._chains[row].forked and not entry.built_in:
            self._chains[row].drop(entry)
        else:
            self.known[row] = error

    def check(self, call: _Call, peaks: Tensor) -> None:
        """`peaks` has the maximum of each of the call's rows."""
        self._checks.append((call, Download(peaks)))
        if not self.deferred:
            self.read()

    def _judge(self, call: _Call, peaks: Download) -> None:
        for row, entry, peak in zip(call.rows, call.entries, peaks.read().tolist(), strict=True):
            if peak == -inf:
                source = entry.processor if isinstance(entry.processor, Builtin) else Builtin
                self.add(row, entry, InvalidRequest(f"processor {entry.name!r}: {source.no_token_message}"))
            elif isnan(peak):
                self.add(row, entry, ProcessorError(f"processor {entry.name!r} left NaN in the logits"))


def process(chains: Sequence[Chain], tokens: Sequence[Tokens], logits: Tensor) -> dict[int, RequestError]:
    """Run each row's chain on float32 `logits`, [rows, vocab], in place. Returns the errors by row.

    A row without an error has no NaN, no +inf and at least one finite logit, if it came in that way.
    """
    return launch(chains, tokens, logits, on_gpu=logits.device.type != "cpu").read()


def launch(chains: Sequence[Chain], tokens: Sequence[Tokens], logits: Tensor, *, on_gpu: bool) -> Faults:
    """`process`, which `on_gpu` waits for the device only where a plugin does. Raises `torch.OutOfMemoryError`."""
    faults = Faults(chains, deferred=on_gpu)
    are_read = not isinstance(tokens, Histories) or tokens.are_read
    for call in _calls(chains):
        if faults.known:
            kept = [index for index, row in enumerate(call.rows) if row not in faults.known]
            call = _Call([call.rows[index] for index in kept], [call.entries[index] for index in kept])
        if not call.rows or (call.entries[0].reads_tokens and not are_read):
            continue
        started = clock()
        if call.entries[0].built_in:
            _run_built_in(call, tokens, logits, faults)
            seconds = clock() - started
        else:
            turn = Moment(logits.device)
            _run_plugin(call, tokens, logits, faults, chains)
            seconds = clock() - started
            if logits.is_cuda and seconds > SHORT_CALL_SECONDS and turn.has_come():
                seconds = Moment(logits.device).since(turn)  # it may have waited for the pass, which is not its cost
        each, is_long = seconds / len(call.rows), seconds > LONG_CALL_SECONDS
        for row in call.rows:
            share = chains[row].share
            share.spent += each
            share.suspect |= is_long
    return faults


@lru_cache(maxsize=256)
def _interned(kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    return kinds


def _calls(chains: Sequence[Chain]) -> list[_Call]:
    """In the order in which they run."""
    alike: dict[tuple[tuple[Any, ...], Share | None], list[int]] = defaultdict(list)
    last, rows = None, list[int]()
    for row, chain in enumerate(chains):
        if chain.share.apart:
            alike[chain.kinds, chain.share].append(row)
            continue
        if chain.kinds is not last:  # else the hash is spared
            last, rows = chain.kinds, alike[chain.kinds, None]
        rows.append(row)
    calls: dict[tuple[Any, Share | None], _Call] = defaultdict(_Call)
    for (kinds, apart), rows in alike.items():
        for place, kind in enumerate(kinds):
            calls[kind, apart].rows += rows
            calls[kind, apart].entries += [chains[row].entries[place] for row in rows]
    return [calls[key] for key in sorted(calls, key=lambda key: key[0][0])]


def _run_built_in(call: _Call, tokens: Sequence[Tokens], logits: Tensor, faults: Faults) -> None:
    rows, first = call.rows, call.entries[0]
    instances: list[Any] = [entry.processor for entry in call.entries]
    try:
        instances[0].apply(instances, of_rows(tokens, rows), logits, rows)
    except torch.OutOfMemoryError:  # no row's fault: the engine tries them all again in a smaller step
        raise
    except BaseException as error:  # a Rust panic in llguidance is not an Exception
        if len(rows) == 1:
            return faults.add(rows[0], first, to_request_error(first.name, error))
        log_survived(first.name, "on a batch", error)
        for row, entry in zip(rows, call.entries, strict=True):
            _run_built_in(_Call([row], [entry]), tokens, logits, faults)
        return None
    # The others make bounded changes to the model's own logits, or are masks that never empty a row.
    if Stage.LISTED <= first.order[0] < Stage.MIN_TOKENS:
        index = upload(rows, logits.device)
        few = not faults.deferred and len(rows) < len(logits)
        peaks = logits.index_select(0, index).amax(1) if few else logits.amax(1).index_select(0, index)
        faults.check(call, peaks)
        # A listed penalty can make a plugin's large logit infinite. A GPU is not asked whether it has.
        if first.order[0] == Stage.LISTED if faults.deferred else inf in peaks.tolist():
            logits.index_copy_(0, index, _without_inf(logits.index_select(0, index)))
    return None


def _run_plugin(call: _Call, tokens: Sequence[Tokens], logits: Tensor, faults: Faults, chains: Sequence[Chain]) -> None:
    """A row is written only if its result is valid, so a failure leaves it unchanged."""
    index, seen = upload(call.rows, logits.device), of_rows(tokens, call.rows)
    results = logits.index_select(0, index)
    for place, (row, entry) in enumerate(zip(call.rows, call.entries, strict=True)):
        if entry.needs_replay:
            chains[row].called_at = seen[place].view.length
    names, instances = [entry.name for entry in call.entries], [entry.processor for entry in call.entries]
    with IndexGuard() if faults.deferred else nullcontext():
        errors = call_plugin(names, instances, seen, results, [chains[row].forked for row in call.rows])
    peaks = results.amax(1)
    faults.check(call, peaks)
    for place, error in errors.items():
        faults.add(call.rows[place], call.entries[place], error)
    if faults.deferred or not all(-inf < peak < inf for peak in peaks.tolist()):
        results = _without_inf(results).where(peaks[:, None] > -inf, logits.index_select(0, index))
    logits.index_copy_(0, index, results)


def _without_inf(rows: Tensor) -> Tensor:
    highest = rows.nan_to_num(posinf=0.0).amax(1, keepdim=True).clamp_min(0)
    return rows.where(rows != inf, (2 * highest + INF_MARGIN).clamp_max(torch.finfo(rows.dtype).max))


def _fork(entry: ChainEntry) -> ChainEntry | None:
    try:
        fork = entry.processor.fork()
    except BaseException as error:
        log_survived(entry.name, "in fork", error)
        return None
    # A "fork" that is the instance itself would let unverified proposals change the target's state.
    return replace(entry, processor=fork) if isinstance(fork, LogitsProcessor) and fork is not entry.processor else None
