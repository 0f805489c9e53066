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
class Link:
    name: str
    processor: LogitsProcessor
    place: tuple[Stage, int]  # the stage, and the rank within it
    built_in: bool  # a built-in works on the batch in place; a plugin only ever sees a copy

    @property
    def needs_replay(self) -> bool:
        return not (self.processor.pure or self.built_in)


class Chain:
    def __init__(self, links: Iterable[Link] = (), *, forked: bool = False) -> None:
        self.links = sorted(links, key=lambda link: link.place)
        self.forked = forked
        self.failures = 0  # on a fork: the processors that the draft goes on without
        self.pure = all(link.processor.pure for link in self.links)
        self.needs_replay = any(link.needs_replay for link in self.links)
        self.constrained = any(link.place[0] == Stage.GRAMMAR for link in self.links)

    def __bool__(self) -> bool:
        return bool(self.links)

    def fork(self) -> "Chain":
        """A chain for the draft to run ahead on. Nothing that happens to it reaches this one."""
        links = [link if link.processor.pure else _fork(link) for link in self.links]
        twin = Chain(filter(None, links), forked=True)
        twin.failures = len(self.links) - len(twin.links)
        return twin

    def forced(self, tokens: Tokens) -> list[int]:
        """The tokens that the grammar forces after this history. Never raises: a fault is for the mask to report."""
        for link in self.links:
            if link.built_in and isinstance(link.processor, Guided):
                try:
                    return link.processor.forced(tokens)
                except BaseException as error:  # a panic in llguidance is no Exception
                    describe(error)
        return []

    def replay(self, tokens: Tokens, logits_row: Tensor) -> RequestError | None:
        """Show the stateful processors what they saw at this position on another worker."""
        end = max((i + 1 for i, link in enumerate(self.links) if link.needs_replay), default=0)
        return process([Chain(self.links[:end])], [tokens], logits_row[None].clone()).get(0)

    def drop(self, link: Link) -> None:
        if any(kept is link for kept in self.links):
            self.links = [kept for kept in self.links if kept is not link]
            self.failures += 1


def process(chains: Sequence[Chain], tokens: Sequence[Tokens], logits: Tensor) -> dict[int, RequestError]:
    """Run each row's chain on float32 `logits`, [rows, vocab], in place. Returns the errors by row.

    A row without an error has no NaN, no +inf and at least one finite logit, if it came in that way.
    """
    groups: dict[tuple[tuple[Stage, int], type], dict[int, Link]] = defaultdict(dict)
    for row, chain in enumerate(chains):
        for link in chain.links:
            groups[link.place, type(link.processor)][row] = link
    errors: dict[int, RequestError] = {}
    for key in sorted(groups, key=lambda key: key[0]):
        links = {row: link for row, link in groups[key].items() if row not in errors}
        if not links:
            continue
        if next(iter(links.values())).built_in:
            errors |= _run_built_in(links, tokens, logits)
            continue
        for row, error in _run_plugin(links, tokens, logits, [chain.forked for chain in chains]).items():
            if chains[row].forked:
                chains[row].drop(links[row])
            else:
                errors[row] = error
    return errors


def _run_built_in(links: dict[int, Link], tokens: Sequence[Tokens], logits: Tensor) -> dict[int, RequestError]:
    rows, first = list(links), next(iter(links.values()))
    instances: list[Any] = [link.processor for link in links.values()]
    try:
        instances[0].apply(instances, [tokens[row] for row in rows], logits, rows)
    except BaseException as error:  # a panic in llguidance is no Exception
        describe(error)
        if len(rows) == 1:
            return {rows[0]: blame(first.name, error)}
        return {r: e for row in rows for r, e in _run_built_in({row: links[row]}, tokens, logits).items()}
    if not Stage.LISTED <= first.place[0] < Stage.MIN_TOKENS:
        return {}  # bounded changes to the model's own logits, or a mask that never empties a row
    peaks = (logits if len(rows) == len(logits) else logits[rows]).amax(1).tolist()
    verdicts = {
        row: _judge(links[row], logits[row], peak)
        for row, peak in zip(rows, peaks, strict=True)
        if not -inf < peak < inf
    }
    return {row: error for row, error in verdicts.items() if error}


def _run_plugin(
    links: dict[int, Link], tokens: Sequence[Tokens], logits: Tensor, forked: Sequence[bool]
) -> dict[int, RequestError]:
    """A row is written only once its result has passed, so a failure leaves it as it was."""
    rows = list(links)
    errors: dict[int, RequestError] = {}
    results = _run_batch([link.processor for link in links.values()], [tokens[row] for row in rows], logits, rows)
    if results is None:
        results = logits[rows]
        for result, (row, link) in zip(results, links.items(), strict=True):
            try:
                returned = link.processor(tokens[row], result.clone())
                if flaw := _flaw(returned, result.shape):
                    errors[row] = ProcessorError(f"processor {link.name!r} returned {flaw}")
                else:
                    result.copy_(returned.detach())
            except BaseException as error:  # sys.exit() too
                errors[row] = blame(link.name, error, quiet=forked[row])
    for result, peak, row in zip(results, results.amax(1).tolist(), rows, strict=True):
        if row in errors:
            continue
        if verdict := _judge(links[row], result, peak):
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


def _judge(link: Link, row: Tensor, peak: float) -> RequestError | None:
    """The fault that a row's greatest logit shows. A logit of +inf is made finite in place."""
    if isnan(peak):
        return ProcessorError(f"processor {link.name!r} left NaN in the logits")
    if peak == -inf:
        source = link.processor if isinstance(link.processor, Builtin) else Builtin
        return InvalidRequest(f"processor {link.name!r}: {source.why_empty}")
    if peak == inf:
        highest = max(row.nan_to_num(posinf=0.0).max().item(), 0.0)
        row.nan_to_num_(posinf=min(2 * highest + CERTAIN, torch.finfo(row.dtype).max), neginf=-inf)
    return None


def _fork(link: Link) -> Link | None:
    try:
        twin = link.processor.fork()
    except BaseException as error:
        describe(error)
        return None
    # A "fork" that is the instance itself would let the draft's guesses into the target's state.
    return replace(link, processor=twin) if isinstance(twin, LogitsProcessor) and twin is not link.processor else None
