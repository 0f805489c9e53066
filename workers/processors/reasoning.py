"""The processors of an answer with a thought: a constraint that starts after it, and its budget."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from torch import Tensor

from tandem.workers.processors.base import Tokens
from tandem.workers.processors.builtin.base import Builtin, RequestInfo, Stage, as_ids, flat_index, keep_only
from tandem.workers.processors.chain import ChainEntry
from tandem.workers.processors.grammar.guided import Bits, Forced, Guided
from tandem.workers.processors.history import History, View
from tandem.workers.processors.thought import Phase, ThoughtTracker


class _Follower:
    """A tracker that catches up with whatever output it is given, and reads nothing of the answer."""

    def __init__(self, info: RequestInfo) -> None:
        assert info.layout
        self._vocabulary = info.vocabulary
        self._start = ThoughtTracker(info.layout, info.vocabulary.model_info.token_bytes)
        self._tracker = self._start
        self._read: View | None = None
        self._answer: History | None = None

    def after(self, tokens: Tokens) -> ThoughtTracker:
        view = tokens.view
        tracker = self._tracker if self._read and view.extends(self._read) else self._start
        if tracker.phase is not Phase.ANSWER:
            tracker = tracker.copy()  # a fork shares the old one
            for token in view.since(len(view.history.prompt) + tracker.read):
                tracker.push(token)
                if tracker.phase is Phase.ANSWER:
                    break
        self._tracker, self._read = tracker, view
        return tracker

    def answer(self, tokens: Tokens) -> Tokens:
        """The tokens last given to `after`, with all before the answer counted as the prompt."""
        history, committed, draft = tokens.view
        start = len(history.prompt) + self._tracker.answer_start
        if start > committed:
            return Tokens((), tuple(draft[start - committed :]))
        if not (self._answer and self._answer.ids is history.ids and len(self._answer.prompt) == start):
            self._answer = History(tuple(history.ids[:start]), history.ids)
        return Tokens.of(View(self._answer, committed, draft))

    def first_token(self, encoded: str) -> int:
        part = next(self._start.markers.split(encoded))
        return part if isinstance(part, int) else self._vocabulary.tokenize(part)[0]


class AfterThought(Guided):
    """Applies a constraint to the answer. The thought before it is free, except that it cannot end the output."""

    def __init__(self, constraint: Guided) -> None:
        self.request_info = constraint.request_info
        self._constraint, self._follower = constraint, _Follower(self.request_info)

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._constraint, forked._follower = self._constraint.fork(), copy.copy(self._follower)
        return forked

    def ready(self, tokens: Tokens) -> bool:
        return not self._follower.after(tokens).may_answer or self._constraint.ready(self._follower.answer(tokens))

    def forced(self, tokens: Tokens) -> list[int]:
        tracker = self._follower.after(tokens)
        return self._constraint.forced(self._follower.answer(tokens)) if tracker.phase is Phase.ANSWER else []

    def is_satisfied(self, tokens: Tokens) -> bool:
        tracker = self._follower.after(tokens)
        return tracker.may_answer and self._constraint.is_satisfied(self._follower.answer(tokens))

    def mask(self, tokens: Tokens) -> Bits | Forced:
        tracker, vocabulary = self._follower.after(tokens), self.request_info.vocabulary
        if closing := tracker.closing():
            return vocabulary.bits([self._follower.first_token(closing)])
        if tracker.phase is Phase.THOUGHT:
            assert self.request_info.layout and self.request_info.layout.thought
            close = tracker.markers.split(tracker.markers.encode(self.request_info.layout.thought[1]))
            return vocabulary.text_bits | vocabulary.bits([part for part in close if isinstance(part, int)])
        allowed: Bits | Forced = np.zeros_like(vocabulary.text_bits)
        if tracker.may_answer:
            allowed = self._constraint.mask(self._follower.answer(tokens))
            self.no_token_message = self._constraint.no_token_message
        if tracker.phase is Phase.ANSWER:
            return allowed
        if isinstance(allowed, Forced):
            allowed = vocabulary.bits(allowed.prefixes.tolist())
        allowed = allowed | vocabulary.bits(list(map(self._follower.first_token, tracker.expected())))
        return allowed | vocabulary.white_space_bits if tracker.takes_white_space else allowed


class ThinkingBudget(Builtin):
    """Closes the thought once it has spent its budget. It runs last, so that no other processor can ban the close."""

    pure = False
    stage = Stage.THINKING_BUDGET

    def prepare(self) -> None:
        self._follower = _Follower(self.request_info)

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked._follower = copy.copy(self._follower)
        return forked

    @classmethod
    def apply(cls, instances: Sequence[Self], tokens: Sequence[Tokens], logits: Tensor, rows: Sequence[int]) -> None:
        forced = {
            row: as_ids([each._follower.first_token(closing)])
            for row, each, seen in zip(rows, instances, tokens, strict=True)
            if (closing := each._follower.after(seen).closing())
        }
        if forced:
            index = flat_index(logits, list(forced), list(forced.values()))
            keep_only(logits, list(forced), index, logits.new_zeros(len(forced)))


def with_thought(entries: list[ChainEntry], info: RequestInfo) -> list[ChainEntry]:
    """The entries of a chain whose answer has `info.layout`."""
    assert info.layout
    if info.layout.thought or info.layout.answer_openings:
        entries = [
            replace(each, processor=AfterThought(each.processor))
            if each.built_in and isinstance(each.processor, Guided)
            else each
            for each in entries
        ]
    if info.layout.thinking_budget is None:
        return entries
    budget = ThinkingBudget(info.vocabulary.model_info.tokenizer, None, info)
    return [*entries, ChainEntry("thinking_budget", budget, (budget.stage, 0), built_in=True)]
