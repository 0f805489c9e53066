"""Tokenizes a long text in bounded memory. A tokenizer takes up to 300 bytes for each byte that it is given at once."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from tandem.workers import limits
from tandem.workers.errors import InvalidRequest

Encode = Callable[[str], Sequence[int]]

SHORT_CHARS = 2**16
CONTEXT_CHARS = 512  # on each side of a cut, that are tokenized to check it
CUTS_TRIED = 32

_WORD_END = re.compile(r"\W(?=\w)")  # in reversed text
_one_at_a_time = threading.Lock()


def encode_in_parts(text: str, encode: Encode, field: str) -> tuple[int, ...]:
    """The same ids as `encode(text)`. A long text is cut at the end of a word, where that changes no token."""
    ids: list[int] = []
    for part in _parts(text, encode, field):
        with _one_at_a_time if len(part) > SHORT_CHARS else contextlib.nullcontext():
            ids += encode(part)
    return tuple(ids)


def encode_start(text: str, encode: Encode, most: int) -> tuple[int, ...]:
    """At most that many ids of a text that is only a hint, so that it may be cut anywhere."""
    ids: list[int] = []
    for start in range(0, len(text), SHORT_CHARS):
        if len(ids) < most:
            ids += encode(text[start : start + SHORT_CHARS])
    return tuple(ids[:most])


def _parts(text: str, encode: Encode, field: str) -> Iterator[str]:
    start, most = 0, limits.MAX_UNBROKEN_CHARS
    while len(text) - start > most:
        word_ends = _WORD_END.finditer(text[start : start + most + 1][::-1])
        cuts = (start + most - found.start() for found in islice(word_ends, CUTS_TRIED))
        # A tokenizer that puts a space before its text must not be given that space as well.
        sound = ((cut, at) for cut in cuts for at in (cut, cut + 1) if _changes_nothing(text, cut, at, encode))
        if (found := next(sound, None)) is None:
            raise InvalidRequest(
                f"must have a word's end, at which it can be tokenized in parts, in every {most} characters "
                f"(got none after character {start})",
                field,
            )
        yield text[start : found[0]]
        start = found[1]
    yield text[start:]


def _changes_nothing(text: str, cut: int, resume: int, encode: Encode) -> bool:
    start, end = max(0, cut - CONTEXT_CHARS), cut + CONTEXT_CHARS
    return [*encode(text[start:cut]), *encode(text[resume:end])] == list(encode(text[start:end]))
