"""Finds the lexemes of a grammar that could make llguidance's lexer reject one of its sentences.

The lexer runs all the lexemes that the parser expects, goes on while any of them can take the next character, and
never backs up. So a sentence is lost if one lexeme has ended, what follows it starts with some character, and an
expected lexeme can take that character too. Both automata here admit more than the grammar does, so no case is missed.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_

from tandem.workers.processors.grammar.syntax.expressions import (
    Alternation,
    Chars,
    Concatenation,
    Expression,
    Lexeme,
    Ranges,
    Reference,
    Repetition,
    Rules,
    Text,
    leaves,
)

MAX_UNROLLED = 4  # a repetition with a higher count is taken to have no bound
MAX_DEPTH = 600

# A set of lexemes, or of intervals of characters, is an integer with one bit for each.
State = frozenset[int]


class OverBudget(Exception):
    """The analysis would take too many steps."""


class Budget:
    def __init__(self, steps: int) -> None:
        self._left = steps

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise OverBudget


class _Nfa:
    """A node either takes one symbol of its label and goes to its one target, or goes to any target for free."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.labels: list[int | None] = []
        self.targets: list[list[int]] = []

    def add(self, label: int | None, *targets: int) -> int:
        self.budget.spend(1)
        self.labels.append(label)
        self.targets.append([*targets])
        return len(self.labels) - 1

    def build(self, expression: Expression, then: int, depth: int = 0) -> int:
        """The node from which the expression leads to `then`."""
        self.budget.spend(1)
        if depth > MAX_DEPTH:
            raise OverBudget
        match expression:
            case Concatenation(items):
                for item in reversed(items):
                    then = self.build(item, then, depth + 1)
                return then
            case Alternation(items):
                return self.add(None, *[self.build(item, then, depth + 1) for item in items])
            case Repetition(item, least, most) if most is not None and most <= MAX_UNROLLED:
                start = then
                for count in reversed(range(most)):
                    start = self.build(item, start, depth + 1)
                    start = start if count < least else self.add(None, start, then)
                return start
            case Repetition(item, least):
                loop = self.add(None, then)
                self.targets[loop].append(start := self.build(item, loop, depth + 1))
                return start if least else loop
        return self.build_leaf(expression, then, depth)

    def build_leaf(self, leaf: Expression, then: int, depth: int) -> int:
        raise NotImplementedError

    def closure(self, nodes: Iterable[int]) -> State:
        """The labelled nodes that these reach for free."""
        seen = set(nodes)
        pending = list(seen)
        while pending:
            if self.labels[node := pending.pop()] is None:
                pending += (fresh := set(self.targets[node]) - seen)
                seen |= fresh
        self.budget.spend(len(seen))
        return frozenset(node for node in seen if self.labels[node] is not None)


@dataclass(frozen=True, slots=True)
class _Ending:
    """A point at which the text so far is a whole lexeme."""

    ended: int  # the lexemes that match it
    onward: frozenset[tuple[int, int]]  # characters, and the lexemes that can take them


class _Lexer(_Nfa):
    """All the lexemes at once. Each ends in a node with an empty label."""

    def __init__(self, lexemes: list[Expression], terminals: Rules, budget: Budget) -> None:
        super().__init__(budget)
        self._terminals = terminals
        found = [leaf for body in (*lexemes, *terminals.values()) for leaf in leaves(body)]
        ranges = {pair for leaf in found if isinstance(leaf, Chars) for pair in leaf.ranges}
        ranges.update((ord(char),) * 2 for leaf in found if isinstance(leaf, Text) for char in leaf.text)
        budget.spend(len(found) + len(ranges) ** 2 // 512)
        self._edges = sorted({edge for low, high in ranges for edge in (low, high + 1)})
        self._owners: list[int] = []  # each node's lexeme
        self.starts = []
        for index, body in enumerate(lexemes):
            self.starts.append(self.closure([self.build(body, self.add(0))]))
            self._owners += [1 << index] * (len(self.labels) - len(self._owners))
        self.first_chars = [reduce(or_, (self.labels[node] or 0 for node in start), 0) for start in self.starts]

    def build_leaf(self, leaf: Expression, then: int, depth: int) -> int:
        if isinstance(leaf, Reference):
            return self.build(self._terminals[leaf.name], then, depth + 1)
        if isinstance(leaf, Chars):
            return self.add(self._label(leaf.ranges), then)
        assert isinstance(leaf, Text)
        for char in reversed(leaf.text):
            then = self.add(1 << bisect_left(self._edges, ord(char)), then)
        return then

    def matches_empty(self, index: int) -> bool:
        return any(not self.targets[node] for node in self.starts[index])

    def endings(self) -> set[_Ending]:
        """By the subset construction."""
        endings, seen = set(), {after for _, after in self._moves(frozenset().union(*self.starts))}
        pending = list(seen)
        while pending:
            moves = list(self._moves(state := pending.pop()))
            if ended := self._lexemes(node for node in state if not self.targets[node]):
                endings.add(_Ending(ended, frozenset((chars, self._lexemes(after)) for chars, after in moves)))
            pending += (fresh := {after for _, after in moves} - seen)
            seen |= fresh
        return endings

    def _moves(self, state: State) -> Iterator[tuple[int, State]]:
        """Disjoint sets of characters, each with the state that it leads to."""
        by_label: dict[int, list[int]] = {}
        for node in state:
            if label := self.labels[node]:
                by_label.setdefault(label, []).extend(self.targets[node])
        parts: list[tuple[int, list[int]]] = []
        covered = 0
        for label, nodes in sorted(by_label.items()):
            if label & covered:
                inside = [(chars & label, others + nodes) for chars, others in parts if chars & label]
                parts = inside + [(chars & ~label, others) for chars, others in parts if chars & ~label]
                self.budget.spend(len(parts) + sum(len(others) for _, others in inside))
            parts += [(label & ~covered, nodes)] if label & ~covered else []
            covered |= label
        return ((chars, self.closure(nodes)) for chars, nodes in parts)

    def _lexemes(self, nodes: Iterable[int]) -> int:
        return reduce(or_, (self._owners[node] for node in nodes), 0)

    def _label(self, ranges: Ranges) -> int:
        self.budget.spend(len(ranges))
        edges = self._edges
        return sum((1 << bisect_left(edges, high + 1)) - (1 << bisect_left(edges, low)) for low, high in ranges)


class _Parser(_Nfa):
    """The rules without their stack: a rule may return to any place that uses it. A label is a lexeme's index."""

    TOKEN = -1

    def __init__(self, rules: Rules, indices: dict[Lexeme, int], lexer: _Lexer) -> None:
        super().__init__(lexer.budget)
        self._indices = indices
        self._optional = [lexer.matches_empty(index) for index in range(len(lexer.starts))]
        self.entries = {name: self.add(None) for name in rules}
        self._exits = {name: self.add(None) for name in rules}
        for name, body in rules.items():
            self.targets[self.entries[name]].append(self.build(body, self._exits[name]))

    def build_leaf(self, leaf: Expression, then: int, depth: int) -> int:
        if isinstance(leaf, Reference):
            self.targets[self._exits[leaf.name]].append(then)
            return self.entries[leaf.name]
        if not isinstance(leaf, Lexeme):
            return self.add(self.TOKEN, then)
        node = self.add(index := self._indices[leaf], then)
        return self.add(None, node, then) if self._optional[index] else node

    def after(self, nodes: Iterable[int]) -> State:
        return self.closure(self.targets[node][0] for node in nodes)

    def expected(self, state: State) -> dict[int, int]:
        """Each node's lexeme."""
        return {node: index for node in state if (index := self.labels[node]) is not None and index != self.TOKEN}


def greedy_lexemes(rules: Rules, root: str, terminals: Rules, budget: Budget) -> set[Lexeme]:
    """Those that can take a character which belongs to what follows. `terminals` are the rules that lexemes use."""
    lexemes = [*dict.fromkeys(leaf for body in rules.values() for leaf in leaves(body) if isinstance(leaf, Lexeme))]
    lexer = _Lexer([lexeme.body for lexeme in lexemes], terminals, budget)
    parser = _Parser(rules, {lexeme: index for index, lexeme in enumerate(lexemes)}, lexer)
    endings, greedy = lexer.endings(), 0
    seen = {parser.closure([parser.entries[root]])}
    pending = list(seen)
    while pending:
        nodes = parser.expected(state := pending.pop())
        expected = reduce(or_, (1 << index for index in nodes.values()), 0)
        following = {parser.after(state - nodes.keys())}  # after one of the model's tokens
        by_ended: dict[int, list[_Ending]] = {}
        for ending in endings:
            by_ended.setdefault(ending.ended & expected, []).append(ending)
        by_ended.pop(0, None)
        budget.spend((len(endings) + len(by_ended) * len(nodes)) // 4)
        for ended, some in by_ended.items():
            following.add(after := parser.after(node for node, index in nodes.items() if ended >> index & 1))
            first = reduce(or_, (lexer.first_chars[index] for index in parser.expected(after).values()), 0)
            onward = [pair for ending in some for pair in ending.onward]
            budget.spend(len(onward) // 4)
            greedy |= reduce(or_, (takers & expected for chars, takers in onward if chars & first), 0)
        pending += following - seen
        seen |= following
    return {lexeme for index, lexeme in enumerate(lexemes) if greedy >> index & 1}
