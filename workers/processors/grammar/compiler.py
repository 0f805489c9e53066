"""A constraint's way to a matcher: the gateway translates and tries it under the guard, and a worker compiles that."""

import json
import re
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from llguidance import LLMatcher

from tandem.workers.processors.grammar import matchers
from tandem.workers.processors.grammar.guard import Guard, holding
from tandem.workers.processors.grammar.json_schema.keywords import CONSTRAINING
from tandem.workers.processors.grammar.syntax.gbnf_parser import TokenTable
from tandem.workers.processors.grammar.translation import Translate
from tandem.workers.processors.vocabulary import SLICES, Vocabulary

CACHED_GRAMMARS = 64

_ONE_TOKEN = re.compile(r"<\[([0-9]{1,9})(?:-\1)?\]>")

T = TypeVar("T")
Source = str | tuple[str, ...]

_guards: WeakValueDictionary[Vocabulary, Guard] = WeakValueDictionary()


class Compiled:
    """A grammar's matchers before their first token, shared: only ever call `deep_copy` on them.

    A copy still shares the lexer, with its cache of states and its error.
    """

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        self.vocabulary, self.grammar = vocabulary, grammar
        self.matcher = matchers.started(vocabulary.ll_tokenizer, grammar, matchers.STEP_LOOP_LIMITS)
        if self.matcher.is_error():
            matchers.check(vocabulary.ll_tokenizer, grammar)
        self.byte_matcher = LLMatcher(matchers.BYTES, grammar, log_level=0, limits=matchers.STEP_LOOP_LIMITS)
        self.named_tokens = [int(found[1]) for found in _ONE_TOKEN.finditer(grammar) if int(found[1]) < vocabulary.size]
        self.exhausted = False  # a copy has reached a limit, which may have left a lexer in error


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: Any = None


def checked(vocabulary: Vocabulary, translate: Translate, source: Source) -> str:
    """The translation, if it can be enforced and is safe to compile. Raises `ValueError`, or `OSError`."""
    guard = guard_of(vocabulary)
    return _once((checked, vocabulary, translate, source), lambda: guard.run("translate", translate.__name__, source))


def relaxed(vocabulary: Vocabulary, schemas: Sequence[dict[str, Any]]) -> list[tuple[dict[str, Any], list[str]]]:
    """`schema.relax` for each of a client's schemas, under the guard. At its limits less is kept, down to nothing."""

    def work() -> str:
        for shapes_only in (False, True):
            with suppress(ValueError):
                return json.dumps(guard_of(vocabulary).run("relax", schemas, shapes_only))
        return json.dumps([({"type": "object"}, sorted(CONSTRAINING & schema.keys() - {"type"})) for schema in schemas])

    return [(schema, names) for schema, names in json.loads(_once((relaxed, vocabulary, json.dumps(schemas)), work))]


def translated(vocabulary: Vocabulary, translate: Translate, source: Source) -> str:
    """In this process and with no limits, for a constraint that no gateway has seen. Raises `ValueError`."""
    return _once((translated, vocabulary, translate, source), lambda: translate(source, _token_table(vocabulary)))


def compiled(vocabulary: Vocabulary, grammar: str) -> Compiled:
    """Raises `ValueError`."""
    key = compiled, vocabulary, grammar
    if (cached := slot_of(key).value) and cached.exhausted:
        slot_of(key).value = None
    return _once(key, lambda: Compiled(vocabulary, grammar))


@lru_cache(maxsize=4)
def guard_of(vocabulary: Vocabulary) -> Guard:
    """The same one for as long as anyone holds it, however many models there are."""
    fresh = Guard(lambda: (vocabulary.grammar_tokens, SLICES, _token_table(vocabulary)))
    return _guards.setdefault(vocabulary, fresh)


@lru_cache(maxsize=CACHED_GRAMMARS)
def slot_of(key: Hashable) -> _Slot:
    return _Slot()


def _once(key: Hashable, work: Callable[[], T]) -> T:
    """A cached result. Threads that ask for the same one wait for the first. An error is not kept."""
    slot = slot_of(key)
    with holding(slot.lock):
        value: T = work() if slot.value is None else slot.value
        slot.value = value
    return value


@lru_cache(maxsize=4)
def _token_table(vocabulary: Vocabulary) -> TokenTable:
    texts = map(vocabulary.model_info.token_bytes.token, range(vocabulary.size))
    named = {text.decode(errors="replace"): at for at, text in enumerate(texts) if text[:1] + text[-1:] == b"<>"}
    return TokenTable(vocabulary.size, named)
