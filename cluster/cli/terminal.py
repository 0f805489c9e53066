"""Answers on a terminal. Whatever a model or a server wrote is shown as text, with its control characters escaped."""

from __future__ import annotations

import json
import re
import sys
import time
from collections import deque
from itertools import groupby
from typing import Any

import tandem

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and line feed
_COLORS = {"ACCEPTED": 32, "RECOVERED": 31, "BONUS": 34}


def as_text(text: str) -> str:
    """Control characters become visible escapes, so none can move the cursor or start a sequence."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def as_json(value: object) -> str:
    """One line of JSON that holds no control character, and reads back exactly."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", text)


def complain(error: Exception | str) -> None:
    print("Error:", as_text(" ".join(str(error).split())), file=sys.stderr)


def paint(text: str, origin: str) -> str:
    return f"\x1b[{_COLORS[origin]}m{text}\x1b[0m" if origin in _COLORS else text


class Painter:
    """Colours a choice's text by the origin of its tokens. Text may lag behind the tokens that it comes from."""

    def __init__(self) -> None:
        self._tokens: deque[tuple[bytes, str]] = deque()

    def __call__(self, piece: tandem.Choice[Any]) -> str:
        pairs = zip(piece.logprobs, piece.origins, strict=False)
        self._tokens.extend((entry.token, origin.name) for entry, origin in pairs)
        self._origins_of_bytes(piece.reasoning_content.encode())  # which is not painted
        origins = iter(self._origins_of_bytes(piece.text.encode()))
        by_char = [(char, [next(origins, "") for _ in char.encode()][-1]) for char in piece.text]
        runs = groupby(by_char, key=lambda pair: pair[1])
        return "".join(paint(as_text("".join(char for char, _ in run)), origin) for origin, run in runs)

    def _origins_of_bytes(self, data: bytes) -> list[str]:
        origins: list[str] = []
        while data and self._tokens:
            token, origin = self._tokens.popleft()
            if token.startswith(b" ") and not data.startswith(b" "):
                token = token[1:]  # SentencePiece's space before the first word
            size = min(len(token), len(data))
            if token[:size] != data[:size]:
                continue  # a special token, which adds no text
            origins += [origin] * size
            data = data[size:]
            if token[size:]:
                self._tokens.appendleft((token[size:], origin))
        return origins


def show(stream: tandem.Stream[Any], *, color: bool, stats: bool) -> tandem.Completion[Any]:
    """Print the first choice as it comes, then any others. Thoughts and figures go to standard error."""
    start, first_at, painter, last = time.perf_counter(), None, Painter(), "\n"
    is_thinking = False
    try:
        for piece in stream:
            first_at = first_at or time.perf_counter()
            for choice in piece.choices:
                if choice.index == 0:
                    if choice.reasoning_content:
                        print(as_text(choice.reasoning_content), end="", file=sys.stderr, flush=True)
                        is_thinking = True
                    if is_thinking and (choice.text or choice.finish_reason):
                        print("\n", file=sys.stderr, flush=True)
                        is_thinking = False
                    print(painter(choice) if color else as_text(choice.text), end="", flush=True)
                    last = choice.text or last
    finally:
        stream.close()
        print(end="" if last.endswith("\n") else "\n", flush=True)
    seconds, whole = time.perf_counter() - start, stream.result()
    for choice in whole.choices:
        if choice.index:
            if choice.reasoning_content:
                print(as_text(choice.reasoning_content), end="\n\n", file=sys.stderr)
            print(f"--- choice {choice.index}\n{Painter()(choice) if color else as_text(choice.text)}")
        for call in choice.tool_calls:
            print(as_text(f"{call.name}({call.arguments})"))
    if whole.unenforced:
        print(as_text(f"Not enforced: {', '.join(whole.unenforced)}"), file=sys.stderr)
    if color:
        print(*(paint(origin.lower(), origin) for origin in _COLORS), file=sys.stderr)
    if stats:
        print(_figures(whole, seconds, (first_at or start) - start), file=sys.stderr)
    return whole


def _figures(whole: tandem.Completion[Any], seconds: float, first_seconds: float) -> str:
    usage = whole.usage
    figures = [
        f"{usage.completion_tokens} tokens in {seconds:.1f} s",
        f"{usage.completion_tokens / seconds:.1f} tokens/s",
        f"first after {first_seconds:.2f} s",
    ]
    if usage.acceptance is not None:
        figures.append(f"{usage.acceptance:.0%} of {usage.drafted_tokens} proposals accepted")
    if any(choice.finish_reason == "length" for choice in whole.choices):
        figures.append("cut off by --max-tokens or the context")
    return f"[{', '.join(figures)}]"
