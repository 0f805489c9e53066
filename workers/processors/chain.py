"""The ordered processors of one choice, and the one function that runs many chains over a batch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf, isnan
from typing import Any

import torch
from torch import Tensor

from tandem.workers.errors import InvalidRequest, ProcessorError, RequestError
from tandem.workers.processors.base import LogitsProcessor, Tokens
from tandem.workers.processors.builtin.base import Builtin, Stage
from tandem.workers.processors.faults import log_survived, to_request_error
from tandem.workers.processors.grammar.guided import Guided
from tandem.workers.processors.share import LONG_CALL_SECONDS, UNTIMED_SECONDS, Share, clock

INF_MARGIN = 1e6  # a logit of +inf becomes this far above all others: finite, yet sampled at any temperature


@dataclass(frozen=True, slots=True)
class ChainEntry:
    name: str
    processor: LogitsProcessor
    order: tuple[Stage, int]  # the stage, and the rank within it
    built_in: bool  # a built-in works on the batch in place; a plugin only ever sees a copy

    @property
    def needs_replay(self) -> bool:
        return not (self.processor.pure or self.built_in)


class Chain:
    def __init__(self, entries: Iterable[ChainEntry] = (), *, forked: bool = False, share: Share | None = None) -> None:
        self.entries = sorted(entries, key=lambda entry: entry.order)
        self.forked = forked
        self.failures = 0  # on a fork: how many processors failed and were dropped
        self.pure = all(entry.processor.pure for entry in self.entries)
        self.needs_replay = any(entry.needs_replay for entry in self.entries)
        self.constrained = any(entry.order[0] == Stage.GRAMMAR for entry in self.entries)
        steady = not self.constrained and all(entry.built_in for entry in self.entries)
        self.share = share or Share(steady, row_seconds=0.0 if steady else UNTIMED_SECONDS)

    def __bool__(self) -> bool:
        return bool(self.entries)

    def fork(self) -> "Chain":
        """A chain for the draft's proposals. Running it does not change the state of this one."""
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

    def replay(self, tokens: Tokens, logits_row: Tensor) -> RequestError | None:
        """Rebuild the stateful plugins after a failover, by repeating their call at this position."""
        end = max((i + 1 for i, entry in enumerate(self.entries) if entry.needs_replay), default=0)
        return process([Chain(self.entries[:end], share=self.share)], [tokens], logits_row[None].clone()).get(0)

    def drop(self, entry: ChainEntry) -> None:
        if any(kept is entry for kept in self.entries):
            self.entries = [kept for kept in self.entries if kept is not entry]
            self.failures += 1


def process(chains: Sequence[Chain], tokens: Sequence[Tokens], logits: Tensor) -> dict[int, RequestError]:
    """Run each row's chain on float32 `logits`, [rows, vocab], in place. Returns the errors by row.

    A row without an error has no NaN, no +inf and at least one finite logit, if it came in that way.
    """
    groups: dict[tuple[tuple[Stage, int], type, Share | None], dict[int, ChainEntry]] = defaultdict(dict)
    for row, chain in enumerate(chains):
        apart = chain.share if chain.share.apart else None
        for entry in chain.entries:
            groups[entry.order, type(entry.processor), apart][row] = entry
    errors: dict[int, RequestError] = {}
    for key in sorted(groups, key=lambda key: key[0]):
        entries = {row: entry for row, entry in groups[key].items() if row not in errors}
        if not entries:
            continue
        built_in, started = next(iter(entries.values())).built_in, clock()
        failed = _run_built_in(entries, tokens, logits) if built_in else _run_plugin(entries, tokens, logits, chains)
        seconds = clock() - started
        for row in entries:
            chains[row].share.spent += seconds / len(entries)
            chains[row].share.suspect |= seconds > LONG_CALL_SECONDS
        for row, error in failed.items():
            if chains[row].forked and not built_in:
                chains[row].drop(entries[row])
            else:
                errors[row] = error
    return errors


def _run_built_in(entries: dict[int, ChainEntry], tokens: Sequence[Tokens], logits: Tensor) -> dict[int, RequestError]:
    rows, first = list(entries), next(iter(entries.values()))
    instances: list[Any] = [entry.processor for entry in entries.values()]
    try:
        instances[0].apply(instances, [tokens[row] for row in rows], logits, rows)
    except BaseException as error:  # a Rust panic in llguidance is not an Exception
        if len(rows) == 1:
            return {rows[0]: to_request_error(first.name, error)}
        log_survived(first.name, "on a batch", error)
        return {r: e for row in rows for r, e in _run_built_in({row: entries[row]}, tokens, logits).items()}
    if not Stage.LISTED <= first.order[0] < Stage.MIN_TOKENS:
        return {}  # bounded changes to the model's own logits, or a mask that never empties a row
    peaks = (logits if len(rows) == len(logits) else logits[rows]).amax(1).tolist()
    checked = {
        row: _check_row(entries[row], logits[row], peak)
        for row, peak in zip(rows, peaks, strict=True)
        if not -inf < peak < inf
    }
    return {row: error for row, error in checked.items() if error}


def _run_plugin(
    entries: dict[int, ChainEntry], tokens: Sequence[Tokens], logits: Tensor, chains: Sequence[Chain]
) -> dict[int, RequestError]:
    """A row is written only once its result is validated, so a failure leaves it unchanged."""
    rows = list(entries)
    errors: dict[int, RequestError] = {}
    results = _run_batch(list(entries.values()), [tokens[row] for row in rows], logits, rows)
    if results is None:
        results = logits[rows]
        for result, (row, entry) in zip(results, entries.items(), strict=True):
            try:
                returned = entry.processor(tokens[row], result.clone())
                if problem := _describe_invalid(returned, result.shape):
                    errors[row] = ProcessorError(f"processor {entry.name!r} returned {problem}")
                else:
                    result.copy_(returned.detach())
            except BaseException as error:  # sys.exit() too
                errors[row] = to_request_error(entry.name, error, quiet=chains[row].forked)
    for result, peak, row in zip(results, results.amax(1).tolist(), rows, strict=True):
        if row in errors:
            continue
        if invalid := _check_row(entries[row], result, peak):
            errors[row] = invalid
        else:
            logits[row] = result
    return errors


def _run_batch(entries: list[ChainEntry], tokens: list[Tokens], logits: Tensor, rows: list[int]) -> Tensor | None:
    """The result of the class's `batch`; None if it has none, or if it fails."""
    instances = [entry.processor for entry in entries]
    cls = type(instances[0])
    if not (all(each.pure for each in instances) and has_batch(cls)):
        return None
    try:
        returned = cls.batch(instances, tokens, logits[rows])
        if not _describe_invalid(returned, (len(rows), logits.shape[1])):
            return logits.new_empty(returned.shape).copy_(returned.detach())
    except BaseException as error:
        log_survived(entries[0].name, "on a batch", error)
    return None


def has_batch(cls: type) -> bool:
    """Whether the class has its own `batch`, and no later subclass has overridden `__call__`."""
    owner = next(base for base in cls.__mro__ if "batch" in vars(base) or "__call__" in vars(base))
    return "batch" in vars(owner) and owner is not LogitsProcessor


def _describe_invalid(returned: object, shape: tuple[int, ...]) -> str | None:
    if not isinstance(returned, Tensor):
        return f"{type(returned).__name__}, not the logits as a torch.Tensor"
    if returned.shape != shape:
        return f"logits of shape {list(returned.shape)}, not {list(shape)}"
    return None if returned.is_floating_point() else f"{returned.dtype}, not floating-point logits"


def _check_row(entry: ChainEntry, row: Tensor, peak: float) -> RequestError | None:
    """The error, if any, that the row's maximum `peak` reveals. A logit of +inf is made finite in place."""
    if isnan(peak):
        return ProcessorError(f"processor {entry.name!r} left NaN in the logits")
    if peak == -inf:
        source = entry.processor if isinstance(entry.processor, Builtin) else Builtin
        return InvalidRequest(f"processor {entry.name!r}: {source.no_token_message}")
    if peak == inf:
        highest = max(row.nan_to_num(posinf=0.0).max().item(), 0.0)
        row.nan_to_num_(posinf=min(2 * highest + INF_MARGIN, torch.finfo(row.dtype).max), neginf=-inf)
    return None


def _fork(entry: ChainEntry) -> ChainEntry | None:
    try:
        fork = entry.processor.fork()
    except BaseException as error:
        log_survived(entry.name, "in fork", error)
        return None
    # A "fork" that is the instance itself would let unverified proposals change the target's state.
    return replace(entry, processor=fork) if isinstance(fork, LogitsProcessor) and fork is not entry.processor else None
