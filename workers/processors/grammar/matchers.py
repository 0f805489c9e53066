"""llguidance's matchers: the form of their grammars, their limits and their errors."""

import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

LIMITS = LLParserLimits(verbose_errors=False)
BYTES = LLTokenizer("byte", slices=[])

# The option holds for all the grammars of a list once one of them sets it, so a client's grammar cannot unset it.
_NO_FORCING = {"name": "no_forcing", "lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}


def serialize(**grammar: Any) -> str:
    """In llguidance's form, with its own jump-forward search switched off: nothing bounds that search."""
    return json.dumps({"grammars": [grammar, _NO_FORCING]})


def byte_matcher(**grammar: Any) -> LLMatcher:
    """A matcher whose tokens are single bytes. It does not raise: an error stays in the matcher."""
    return LLMatcher(BYTES, serialize(**grammar), log_level=0, limits=LIMITS)
