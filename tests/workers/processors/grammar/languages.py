"""Asks a translated grammar about strings, byte by byte or token by token, with no engine."""

import random

from llguidance import LLMatcher

from tandem.workers.processors.grammar.matchers import BYTES, LIMITS
from tandem.workers.processors.grammar.syntax.gbnf_parser import TokenTable
from tandem.workers.processors.grammar.translation import from_grammar
from tests.workers.processors.rows import check


def matcher_of(grammar, tokenizer=BYTES, table=TokenTable()):  # noqa: B008
    matcher = LLMatcher(tokenizer, from_grammar(grammar, table), log_level=0, limits=LIMITS)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(start, text):
    """Whether each byte of a text, or each id of a list, is in the mask before it, and the answer may then end."""
    matcher = start.deep_copy()
    for token_id in text.encode() if isinstance(text, str) else text:
        if not matcher.compute_logit_bias()[token_id]:
            assert not matcher.is_error() or "NoExtension" in matcher.get_error(), matcher.get_error()
            return False
        matcher.consume_token(token_id)
    return matcher.is_accepting()


def random_sentences(count, **constraint):
    """Seeded answers to a constraint that the gateway accepts. Closing marks are favoured, so that answers end."""
    start, rng, found = LLMatcher(BYTES, check(**constraint), log_level=0, limits=LIMITS), random.Random(0), []
    for _ in range(20 * count):
        matcher, text = start.deep_copy(), bytearray()
        while len(text) < 300:
            allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:255]) if bias]
            if matcher.is_accepting() and (not allowed or rng.random() < 0.3):
                found.append(text.decode())
                break
            assert allowed, matcher.get_error()
            closing = [byte for byte in allowed if byte in b"\"'}])>,@."]
            text.append(rng.choice(closing if closing and rng.random() < 0.3 else allowed))
            matcher.consume_token(text[-1])
        if len(found) == count:
            return found
    raise AssertionError(f"only {len(found)} answers ended")
