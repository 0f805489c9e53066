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
from tandem.workers.processors.faults import blame, describe
from tandem.workers.processors.grammar.guided import Guided

CERTAIN = 1e6  # how far a logit of +inf is put above all others: decisive at any temperature, and still finite


@dataclass(frozen=True, slots=True)
class ChainEntry:
    name: str
    processor: LogitsProcessor
    place: tuple[Stage, int]  # the stage, and the rank within it
    built_in: bool  # a built-in works on the batch in place; a plugin only ever sees a copy

    @property
    def needs_replay(self) -> bool:
        return not (self.processor.pure or self.built_in)


class Chain:
    def __init__(self, entries: Iterable[ChainEntry] = (), *, forked: bool = False) -> None:
        self.entries = sorted(entries, key=lambda entry: entry.place)
        self.forked = forked
        self.failures = 0  # on a fork: the processors that the draft goes on without
        self.pure = all(entry.processor.pure for entry in self.entries)
        self.needs_replay = any(entry.needs_replay for entry in self.entries)
        self.constrained = any(entry.place[0] == Stage.GRAMMAR for entry in self.entries)

    def __bool__(self) -> bool:
        return bool(self.entries)

    def fork(self) -> "Chain":
        """A chain for the draft to run ahead on. Nothing that happens to it reaches this one."""
        entries = [entry if entry.processor.pure else _fork(entry) for entry in self.entries]
        twin = Chain(filter(None, entries), forked=True)
        twin.failures = len(self.entries) - len(twin.entries)
        return twin

    def forced(self, tokens: Tokens) -> list[int]:
        """The tokens that the grammar forces after this history. Never raises: a fault is for the mask to report."""
        for entry in self.entries:
            if entry.built_in and isinstance(entry.processor, Guided):
                try:
                    return entry.processor.forced(tokens)
                except BaseException as error:  # a panic in llguidance is no Exception
                    describe(error)
        return []

    def replay(self, tokens: Tokens, logits_row: Tensor) -> RequestError | None:
        """Show the stateful processors what they saw at this position on another worker."""
        end = max((i + 1 for i, entry in enumerate(self.entries) if entry.needs_replay), default=0)
        return process([Chain(self.entries[:end])], [tokens], logits_row[None].clone()).get(0)

    def drop(self, entry: ChainEntry) -> None:
        if any(kept is entry for kept in self.entries):
            self.entries = [kept for kept in self.entries if kept is not entry]
            self.failures += 1


def process(chains: Sequence[Chain], tokens: Sequence[Tokens], logits: Tensor) -> dict[int, RequestError]:
    """Run each row's chain on float32 `logits`, [rows, vocab], in place. Returns the errors by row.

    A row without an error has no NaN, no +inf and at least one finite logit, if it came in that way.
    """
    groups: dict[tuple[tuple[Stage, int], type], dict[int, ChainEntry]] = defaultdict(dict)
    for row, chain in enumerate(chains):
        for entry in chain.entries:
            groups[entry.place, type(entry.processor)][row] = entry
    errors: dict[int, RequestError] = {}
    for key in sorted(groups, key=lambda key: key[0]):
        entries = {row: entry for row, entry in groups[key].items() if row not in errors}
        if not entries:
            continue
        if next(iter(entries.values())).built_in:
            errors |= _run_built_in(entries, tokens, logits)
            continue
        for row, error in _run_plugin(entries, tokens, logits, [chain.forked for chain in chains]).items():
            if chains[row].forked:
                chains[row].drop(entries[row])
            else:
                errors[row] = error
    return errors


def _run_built_in(entries: dict[int, ChainEntry], tokens: Sequence[Tokens], logits: Tensor) -> dict[int, RequestError]:
    rows, first = list(entries), next(iter(entries.values()))
    instances: list[Any] = [entry.processor for entry in entries.values()]
    try:
        instances[0].apply(instances, [tokens[row] for row in rows], logits, rows)
    except BaseException as error:  # a panic in llguidance is no Exception
        describe(error)
        if len(rows) == 1:
            return {rows[0]: blame(first.name, error)}
        return {r: e for row in rows for r, e in _run_built_in({row: entries[row]}, tokens, logits).items()}
    if not Stage.LISTED <= first.place[0] < Stage.MIN_TOKENS:
        return {}  # bounded changes to the model's own logits, or a mask that never empties a row
    peaks = (logits if len(rows) == len(logits) else logits[rows]).amax(1).tolist()
    verdicts = {
        row: _judge(entries[row], logits[row], peak)
        for row, peak in zip(rows, peaks, strict=True)
        if not -inf < peak < inf
    }
    return {row: error for row, error in verdicts.items() if error}


def _run_plugin(
    entries: dict[int, ChainEntry], tokens: Sequence[Tokens], logits: Tensor, forked: Sequence[bool]
) -> dict[int, RequestError]:
    """A row is written only once its result has passed, so a failure leaves it as it was."""
    rows = list(entries)
    errors: dict[int, RequestError] = {}
    results = _run_batch([entry.processor for entry in entries.values()], [tokens[row] for row in rows], logits, rows)
    if results is None:
        results = logits[rows]
        for result, (row, entry) in zip(results, entries.items(), strict=True):
            try:
                returned = entry.processor(tokens[row], result.clone())
                if flaw := _flaw(returned, result.shape):
                    errors[row] = ProcessorError(f"processor {entry.name!r} returned {flaw}")
                else:
                    result.copy_(returned.detach())
            except BaseException as error:  # sys.exit() too
                errors[row] = blame(entry.name, error, quiet=forked[row])
    for result, peak, row in zip(results, results.amax(1).tolist(), rows, strict=True):
        if row in errors:
            continue
        if verdict := _judge(entries[row], result, peak):
            errors[row] = verdict
        else:
            logits[row] = result
    return errors


def _run_batch(
    instances: list[LogitsProcessor], tokens: list[Tokens], logits: Tensor, rows: list[int]
) -> Tensor | None:
    """The rows after the class's own batched form; None if it has none, or if that fails on any of them."""
    cls = type(instances[0])
    if not (all(each.pure for each in instances) and has_batch(cls)):
        return None
    try:
        returned = cls.batch(instances, tokens, logits[rows])
        if not _flaw(returned, (len(rows), logits.shape[1])):
            return logits.new_empty(returned.shape).copy_(returned.detach())
    except BaseException as error:
        describe(error)
    return None


def has_batch(cls: type) -> bool:
    """A batched form counts only if no subclass has overridden `__call__` since."""
    owner = next(base for base in cls.__mro__ if "batch" in vars(base) or "__call__" in vars(base))
    return "batch" in vars(owner) and owner is not LogitsProcessor


def _flaw(returned: object, shape: tuple[int, ...]) -> str | None:
    if not isinstance(returned, Tensor):
        return f"{type(returned).__name__}, not the logits as a torch.Tensor"
    if returned.shape != shape:
        return f"logits of shape {list(returned.shape)}, not {list(shape)}"
    return None if returned.is_floating_point() else f"{returned.dtype}, not floating-point logits"


def _judge(entry: ChainEntry, row: Tensor, peak: float) -> RequestError | None:
    """The fault that a row's greatest logit shows. A logit of +inf is made finite in place."""
    if isnan(peak):
        return ProcessorError(f"processor {entry.name!r} left NaN in the logits")
    if peak == -inf:
        source = entry.processor if isinstance(entry.processor, Builtin) else Builtin
        return InvalidRequest(f"processor {entry.name!r}: {source.why_empty}")
    if peak == inf:
        highest = max(row.nan_to_num(posinf=0.0).max().item(), 0.0)
        row.nan_to_num_(posinf=min(2 * highest + CERTAIN, torch.finfo(row.dtype).max), neginf=-inf)
    return None


def _fork(entry: ChainEntry) -> ChainEntry | None:
    try:
        twin = entry.processor.fork()
    except BaseException as error:
        describe(error)
        return None
    # A "fork" that is the instance itself would let the draft's guesses into the target's state.
    return replace(entry, processor=twin) if isinstance(twin, LogitsProcessor) and twin is not entry.processor else None
