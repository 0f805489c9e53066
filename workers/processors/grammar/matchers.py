"""llguidance's matchers: the form of their grammars, their limits and their errors."""

import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# All count work, never time. Past these an answer fails.
LIMITS = LLParserLimits(
    max_items_in_row=2000,
    step_max_items=200_000,
    step_lexer_fuel=2_000_000,
    max_lexer_states=250_000,
    verbose_errors=False,
)
# Past these its masks are computed off the step loop. An ambiguous row's time grows with the cube of its items.
STEP_LOOP_LIMITS = LLParserLimits(
    max_items_in_row=400,
    step_max_items=50_000,
    step_lexer_fuel=200_000,
    max_lexer_states=200_000,
    verbose_errors=False,
)
BYTES = LLTokenizer("byte", slices=[])

# The option holds for all the grammars of a list once one of them sets it, so a client's grammar cannot unset it.
_NO_FORCING = {"name": "no_forcing", "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}


def serialize(**grammar: Any) -> str:
    """In llguidance's form, with its own jump-forward search switched off: nothing bounds that search."""
    return json.dumps({"grammars": [grammar, _NO_FORCING]})


def byte_matcher(**grammar: Any) -> LLMatcher:
    """A matcher whose tokens are single bytes. It does not raise: an error stays in the matcher."""
    return LLMatcher(BYTES, serialize(**grammar), log_level=0, limits=LIMITS)


def started(tokenizer: LLTokenizer, grammar: str, limits: LLParserLimits) -> LLMatcher:
    """A matcher that has computed its first mask, which detects a grammar that admits no text. It does not raise."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher


def check(tokenizer: LLTokenizer, grammar: str) -> None:
    if (matcher := started(tokenizer, grammar, LIMITS)).is_error():
        raise ValueError(f"cannot be enforced: {error_message(matcher)}")


def error_message(matcher: LLMatcher) -> str:
    """The matcher's error as one printable line."""
    message = matcher.get_error().partition("<non-verbose")[0].partition(" Enable 'coerce_one_of'")[0]
    message = "no text that this model can write satisfies it" if message.strip() == "NoExtensionBias" else message
    message = " ".join("".join(char if char.isprintable() else " " for char in message).split())
    return message if len(message) <= 400 else f"{message[:200]} ... {message[-200:]}"
