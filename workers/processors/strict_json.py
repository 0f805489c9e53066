"""Parses a client's JSON text, refusing NaN, infinity and nesting past the limit."""

import json
import math
from typing import Any

from tandem.workers import limits
from tandem.workers.errors import quote


def read_json(text: str) -> Any:
    """The value, or a `ValueError` that says what is wrong with the text."""
    too_deep = f"must nest at most {limits.MAX_SCHEMA_DEPTH} levels deep"
    try:
        value = json.loads(text, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise ValueError(too_deep) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON: {error} (got {quote(text)})") from None
    level = [value]
    for _ in range(limits.MAX_SCHEMA_DEPTH):
        level = [child for parent in level for child in _children(parent)]
    if any(isinstance(deepest, dict | list) for deepest in level):
        raise ValueError(too_deep)
    return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"every number must be finite (got {quote(text)})")
    return number


def _children(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
