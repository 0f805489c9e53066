"""Fuzzes what reads a client's constraint: python -m benchmarks.fuzz_grammars gbnf|lark|schema --seconds 600

Inputs are mutations of a few samples and of earlier inputs that were read without a refusal. Each must be translated,
or refused with a `ValueError`, within the guard's time and memory. One that is not is printed, with exit status 1.
"""

import argparse
import json
import random
import resource
import signal
import sys
import time
from collections import Counter
from typing import Any, NoReturn

from llguidance import LLMatcher

from tandem.workers import limits
from tandem.workers.processors.grammar import guard, matchers, translation
from tandem.workers.processors.grammar.json_schema.keywords import CONSTRAINING
from tandem.workers.processors.grammar.json_schema.subschemas import subschemas
from tandem.workers.processors.grammar.schema import enforceable, relax
from tandem.workers.processors.grammar.syntax.gbnf_parser import TokenTable, is_gbnf

TOKENS = TokenTable(256, {"<a>": 7})
SAMPLES = {
    "gbnf": [
        'root ::= ws (pair ("," ws pair)*)? # note\npair ::= key "=" (root ";" | [0-9]{1,3})\n'
        'key ::= [^\\x00-\\x1f=]+ | "\\u00e9\\n"\nws ::= ([ \\t] ws)?',
        'root ::= <a> (!<[7,9-12]>)* <[7]> | . "x"{2,} root [a\\-c] |\n  ("\\U0001F600" | )',
    ],
    "lark": [
        '?start: sum\n!sum.2: _list{term, "+"} -> add // note\n  | "(" sum ")"~1..2\n_list{x, s}: x (s x)*\n'
        'term: [NUMBER] NAME\nNAME.1: /[a-z[]{,3}/i | "a".."f" | /<.*?>/\n%extend term: ESCAPED_STRING\n'
        '%import common (NUMBER, WS, ESCAPED_STRING)\n%ignore WS\n%override start: sum "\\d"',
        'start: head <[7]> %json {"type": "array", "items": {"not": {}}}\nhead[lazy]: /.*/ "x" \\\n  "y"',
    ],
    "schema": [
        '{"type": "object", "propertyNames": {"$ref": "#/$defs/k"}, "additionalProperties": {"oneOf": [{"type":'
        ' "null"}, {"required": ["a"], "type": "object"}]}, "$defs": {"k": {"pattern": "^[^a]+$", "maxLength": 3}}}',
        '{"properties": {"a": {"anyOf": [{"not": {}}, {"format": "date"}]}, "b": {"minimum": 1, "multipleOf": 2}},'
        ' "propertyNames": {"enum": ["a", "c"]}, "items": {"$ref": "#"}}',
    ],
}
PIECES = [*'()[]{}|*+?"\\/<>!^-,.:#%~ \n\r\0aZ09é😀', "::=", "root", "\\u", "\\x", "{9999999999}", "{0}"]
VALUES = [None, True, False, 0, -1, 1.5, 2**70, "", "a", "#", "(", "string", "uuid", [], {}, ["a"], [{}], [[]]]


class TooSlow(BaseException):
    pass


def mutated_text(text: str, other: str, rng: random.Random) -> str:
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(text))
        end, at = start + rng.choice([0, 0, 1, 2, 8, 40]), rng.randint(0, len(other))
        insert = rng.choice([rng.choice(PIECES), other[at : at + rng.randint(1, 40)], text[start:end] * 2, ""])
        text = text[:start] + insert * (rng.choice([300, 20_000]) if rng.random() < 0.004 else 1) + text[end:]
    return text[: limits.MAX_CONSTRAINT_CHARS]


def mutated_schema(text: str, other: str, rng: random.Random) -> str:
    schema, donors = json.loads(text), list(subschemas(json.loads(other)))
    node = rng.choice(list(subschemas(schema)))
    key = rng.choice([*node, *node, rng.choice(sorted(CONSTRAINING)), rng.choice(["$id", "$schema", "$defs", "x"])])
    node[key] = rng.choice([rng.choice(VALUES), rng.choice(donors), rng.choice(donors).get(key), donors[-2:]])
    return json.dumps(schema)


def read(kind: str, text: str) -> str:
    """The outcome. Beyond not crashing, GBNF must give Lark that parses, and `relax` a schema that is enforceable."""
    if kind == "schema":
        relaxed = enforceable(json.dumps(relax(json.loads(text))[0]))
        assert not matchers.byte_matcher(json_schema=relaxed).is_error()
    try:
        grammar = (translation.from_json_schema if kind == "schema" else translation.from_grammar)(text, TOKENS)
    except ValueError:
        return "refused"
    if is_gbnf(text) and len(text) < 1000:  # llguidance has no limits of its own outside the guard
        error = LLMatcher.validate_grammar(grammar, matchers.BYTES)
        assert not error or any(limit in error for limit in ("too big", "too many", "fuel")), error
    return "translated"


def _too_slow(*_: Any) -> NoReturn:
    raise TooSlow


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=SAMPLES)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (guard.MEMORY_BYTES, guard.MEMORY_BYTES))
    signal.signal(signal.SIGPROF, _too_slow)
    rng, pool, outcomes = random.Random(arguments.seed), list(SAMPLES[arguments.kind]), Counter[str]()
    mutated = mutated_schema if arguments.kind == "schema" else mutated_text
    deadline, slowest = time.monotonic() + arguments.seconds, 0.0
    while time.monotonic() < deadline:
        text, started = mutated(rng.choice(pool), rng.choice(pool), rng), time.process_time()
        signal.setitimer(signal.ITIMER_PROF, guard.CPU_SECONDS)
        try:
            outcome = read(arguments.kind, text)
        except (Exception, TooSlow) as error:
            outcome = "failed"
            if outcomes[outcome] < 10:
                print(f"{error!r:.300} on {len(text)} characters: {text!r:.600}")
        signal.setitimer(signal.ITIMER_PROF, 0)
        outcomes[outcome] += 1
        slowest = max(slowest, time.process_time() - started)
        if outcome == "translated" and len(text) < 600:
            pool.append(text)
    print(f"{outcomes.total()} inputs: {dict(outcomes)}; the slowest took {slowest:.2f} s of CPU time")
    return int("failed" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
