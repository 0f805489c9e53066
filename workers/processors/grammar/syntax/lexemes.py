"""Divides a grammar that has no lexer between llguidance's lexer, which is fast, and its parser.

Every regular part starts as one lexeme. Those that could change the language are split, at most down to single
characters, which never can.
"""

from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import groupby

from tandem.workers.processors.grammar.syntax.automata import Budget, OverBudget, greedy_lexemes
from tandem.workers.processors.grammar.syntax.expressions import (
    Alternation,
    Chars,
    Concatenation,
    Expression,
    Lexeme,
    Reference,
    Repetition,
    Rules,
    Text,
    TokenIds,
    alternation,
    concatenation,
    leaves,
)

ANALYSIS_STEPS = 500_000  # about half a second; past it, the lexemes are single characters


def divide(rules: Rules, root: str) -> tuple[Rules, Rules]:
    """The parser's rules, over lexemes, tokens and each other; and the regular rules, which lexemes refer to."""
    rules = _reachable({name: _without_tail_recursion(name, body) for name, body in rules.items()}, root)
    terminals = _regular(rules)
    if root in terminals:
        return {root: Lexeme(Reference(root))}, terminals
    parsed = {name: _with_lexemes(body, terminals) for name, body in rules.items() if name not in terminals}
    parsed |= {name: _split(body) for name, body in terminals.items()}
    budget = Budget(ANALYSIS_STEPS)
    with suppress(OverBudget):
        while greedy := greedy_lexemes(used := _reachable(parsed, root), root, terminals, budget):
            parsed |= {name: _replaced(body, greedy) for name, body in used.items()}
        return used, terminals
    return {name: _by_character(body) for name, body in rules.items()}, {}


def _without_tail_recursion(name: str, body: Expression) -> Expression:
    """`a ::= x a | y` as `x* y`. That is often regular, and costs an Earley parser nothing for each round."""
    again, last = _split_tail(name, body)
    return body if again is None or last is None else Concatenation((Repetition(again, 0, None), last))


def _split_tail(name: str, expression: Expression) -> tuple[Expression | None, Expression | None]:
    """What comes before a final reference to `name`, and the alternatives that have no such reference."""
    match expression:
        case Reference() if expression.name == name:
            return Text(""), None
        case Repetition(item, 0, 1):
            again, last = _split_tail(name, item)
            return again, Repetition(last, 0, 1) if last else Text("")
        case Concatenation((*head, tail)):
            again, last = _split_tail(name, tail)
            return again and Concatenation((*head, again)), last and Concatenation((*head, last))
        case Alternation(items):
            pairs = [_split_tail(name, item) for item in items]
            agains, lasts = [again for again, _ in pairs if again], [last for _, last in pairs if last]
            return alternation(agains) if agains else None, alternation(lasts) if lasts else None
    return None, expression


def _used(body: Expression) -> list[str]:
    return [leaf.name for leaf in leaves(body) if isinstance(leaf, Reference)]


def _reachable(rules: Rules, root: str) -> Rules:
    found, pending = {}, [root]
    while pending:
        if (name := pending.pop()) not in found:
            found[name] = rules[name]
            pending += _used(rules[name])
    return found


def _regular(rules: Rules) -> Rules:
    """The rules that reach neither a cycle nor a token."""
    order = TopologicalSorter({name: _used(body) for name, body in rules.items()})
    with suppress(CycleError):  # the rules outside the cycles still come in order
        order.prepare()
    regular = {}
    while ready := order.get_ready():
        for name in ready:
            if not any(isinstance(leaf, TokenIds) for leaf in leaves(rules[name])):
                regular[name] = rules[name]
                order.done(name)
    return regular


def _with_lexemes(expression: Expression, terminals: Rules) -> Expression:
    """With each largest regular part as a lexeme."""
    match expression:
        case Reference(name) if name not in terminals:
            return expression
        case TokenIds():
            return expression
        case Repetition(item, least, most):
            if not isinstance(inner := _with_lexemes(item, terminals), Lexeme):
                return Repetition(inner, least, most)
        case Concatenation(items) if items:
            parts: list[Expression] = []
            inners = [_with_lexemes(item, terminals) for item in items]
            for regular, run in groupby(inners, lambda inner: isinstance(inner, Lexeme)):
                some = list(run)
                parts += [Lexeme(concatenation(_bodies(some)))] if regular else some
            return concatenation(parts)
        case Alternation(items):
            inners = [_with_lexemes(item, terminals) for item in items]
            merged = [Lexeme(alternation(bodies))] if (bodies := _bodies(inners)) else []
            return alternation([*merged, *(inner for inner in inners if not isinstance(inner, Lexeme))])
    return Lexeme(expression)


def _bodies(items: list[Expression]) -> list[Expression]:
    return [item.body for item in items if isinstance(item, Lexeme)]


def _split(body: Expression) -> Expression:
    """A lexeme's body, with its outermost operator left to the parser."""
    match body:
        case Concatenation(items) | Alternation(items):
            return type(body)(tuple(map(Lexeme, items)))
        case Repetition(item, least, most):
            return Repetition(Lexeme(item), least, most)
    return _by_character(body)


def _replaced(expression: Expression, greedy: set[Lexeme]) -> Expression:
    match expression:
        case Lexeme(body) if expression in greedy:
            return _split(body)
        case Concatenation(items) | Alternation(items):
            return type(expression)(tuple([_replaced(item, greedy) for item in items]))
        case Repetition(item, least, most):
            return Repetition(_replaced(item, greedy), least, most)
    return expression


def _by_character(expression: Expression) -> Expression:
    match expression:
        case Text(text):
            return concatenation(Lexeme(Text(char)) for char in text)
        case Chars():
            return Lexeme(expression)
        case Concatenation(items) | Alternation(items):
            return type(expression)(tuple([_by_character(item) for item in items]))
        case Repetition(item, least, most):
            return Repetition(_by_character(item), least, most)
    return expression
