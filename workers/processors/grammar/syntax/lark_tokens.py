"""Splits a Lark grammar into statements, and writes each of their tokens as llguidance reads it."""

import json
import re
import sys
from dataclasses import dataclass

from tandem.workers.errors import quote
from tandem.workers.processors.grammar.schema import enforceable

_TOKEN = re.compile(
    r"""(?P<space>(?:[ \t\r\f]+|(?:\#|//)[^\n]*|\\[ \r]*\n)++)
    |(?P<newline>\n)
    |(?P<string>"(?:\\.|[^"\\\n])*+")i?
    |(?P<regex>/(?:\\[\s\S]|[^/\\])++/)[imslux]*
    |(?P<json>%(?:json|regex|llguidance)\b)\s*
    |[%@]?[A-Za-z_](?:\w|-(?!>))*|<[^<>\s]+>|0[xX]\w+|\.\.|[+-]?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?|->|::|[^"/]""",
    re.VERBOSE | re.ASCII,
)
_STRING_PART = re.compile(
    r"""(\\["\\/bfnrt]|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4})|\\U([0-9a-fA-F]{8})|[\\\x00-\x1f\x7f]"""
)
# An escape, a class, a counted repetition, or any other character.
REGEX_PART = re.compile(r"\\[xupP]\{\w*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]?|\{(?:\d+,?\d*|,\d+)\}|.", re.DOTALL)


@dataclass(slots=True)
class Statement:
    line: int
    tokens: list[str]

    def refusal(self, message: str) -> ValueError:
        return ValueError(f"Lark line {self.line}: {message}")


def statements(text: str) -> list[Statement]:
    """One for each line that holds more than a comment, with the lines that open with `|` after it."""
    found: list[Statement] = []
    at, line, line_ended = 0, 1, True
    while at < len(text):
        if not (match := _TOKEN.match(text, at)):
            raise ValueError(f"Lark line {line}: a string or a regex is not closed (got {quote(text[at : at + 20])})")
        token, end = match[0], match.end()
        if match["json"]:
            token, end = _with_json(match["json"], text, end, line)
        elif literal := match["string"] or match["regex"]:
            written = _STRING_PART.sub(_string_part, literal) if match["string"] else _regex(literal)
            token = written + token[len(literal) :]
        if match["newline"]:
            line_ended = True
        elif not match["space"]:
            if line_ended and not (token == "|" and found):
                found.append(Statement(line, []))
            found[-1].tokens.append(token)
            line_ended = False
        at, line = end, line + text.count("\n", at, end)
    return found


def _with_json(keyword: str, text: str, start: int, line: int) -> tuple[str, int]:
    """The keyword with its value, and where that ends."""
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
        value = enforceable(text[start:end]) if keyword == "%json" else value
    except RecursionError:
        raise ValueError(f"Lark line {line}: {keyword} nests too deeply") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"Lark line {line}: {keyword} is not JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"Lark line {line}: {keyword} {error}") from None
    return f"{keyword} {json.dumps(value, separators=(',', ':'))}", end


def _string_part(match: re.Match[str]) -> str:
    """As in Lark, a backslash that opens no escape stands for itself."""
    if match[2] and int(match[2], 16) <= sys.maxunicode:
        return json.dumps(chr(int(match[2], 16)))[1:-1]
    return match[1] or json.dumps(match[0])[1:-1]


def _regex(literal: str) -> str:
    """With those characters escaped or unescaped that Python's syntax and Rust's read differently."""
    parts = REGEX_PART.findall(literal[1:-1])
    for at, part in enumerate(parts):
        if part.startswith("[") and not any(mark in part for mark in ("[:", "&&", "--[")):  # Rust's nested classes
            parts[at] = "[" + re.sub(r"\\.|\[", lambda found: _unescaped(found[0], "["), part[1:], flags=re.DOTALL)
        elif part.startswith("{,"):
            parts[at] = "{0" + part[1:]
        elif not (part == "{" and parts[at - 1] in (r"\p", r"\P")):
            parts[at] = _unescaped(part, "{")
    return f"/{''.join(parts)}/"


def _unescaped(part: str, special: str) -> str:
    return part[1] if part in (r"\<", r"\>") else "\\" + part if part == special else part
