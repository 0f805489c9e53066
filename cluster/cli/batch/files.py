"""The two files of `tandem batch`: requests as people write them, and results that survive a kill."""

import codecs
import fcntl
import hashlib
import io
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tandem.cluster.cli.terminal import as_json
from tandem.workers.errors import TandemError, quote

FORMAT = 1
_START = b'{"format": '
_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


@dataclass(frozen=True, slots=True)
class Line:
    """One request. Its key follows from its content and not its place, so the file may be edited between runs."""

    number: int
    key: str
    fields: dict[str, Any]
    fault: str | None = None

    @property
    def is_openai(self) -> bool:
        return _is_openai(self.fields)

    @property
    def custom_id(self) -> str | None:
        name = self.fields.get("custom_id")
        return name if name and isinstance(name, str) and not self.fault else None


def _is_openai(fields: Mapping[str, Any]) -> bool:
    """Whether it is a line for OpenAI's Batch API. No request has these fields."""
    return "custom_id" in fields or "body" in fields


def read_keys(path: Path, defaults: Mapping[str, Any]) -> list[str]:
    """The key of each request. A file of another kind is refused whole, and not once for each of its lines."""
    if path.exists() and not path.is_file():
        raise TandemError(f"{quote(str(path))} must be a regular file, since it is read twice")
    keys, faults = [], []
    for line in read_lines(path, defaults):
        keys.append(line.key)
        if line.fault:
            faults.append(f": line {line.number} {line.fault}; `jq -c '.[]'` turns a JSON array into lines")
    if len(faults) == len(keys):
        raise TandemError(f"{quote(str(path))} holds no requests{''.join(faults[:1])}")
    return keys


def read_lines(path: Path, defaults: Mapping[str, Any]) -> Iterator[Line]:
    """Every line that is not blank. One that cannot be read comes with its `fault`."""
    seen: Counter[str] = Counter()
    custom_ids: dict[str, int] = {}  # each with its first line
    for number, text in enumerate(_texts(path), start=1):
        if not (text := text.strip().lstrip("\ufeff")):  # joined files have a byte-order mark in the middle
            continue
        try:
            fields, fault = _fields(text), None
        except ValueError as error:
            fields, fault = {}, str(error)
        if isinstance(name := fields.get("custom_id"), str) and custom_ids.setdefault(name, number) != number:
            fault = f"has the custom_id of line {custom_ids[name]}, {quote(name)}: give each its own"
        # Sorted at the top only: the order of a schema's properties is the order of the answer's.
        if _is_openai(fields):
            body = fields.get("body")
            content = {**fields, "body": sorted(body.items()) if isinstance(body, dict) else body, "flags": defaults}
        else:
            content = fields = {**defaults, **fields}
        digest = hashlib.sha256(json.dumps(text if fault else sorted(content.items())).encode()).hexdigest()[:32]
        seen[digest] += 1
        yield Line(number, f"{digest}-{seen[digest]}", fields, fault)


def _texts(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            encoding = _ENCODINGS.get(raw.peek(2)[:2], "utf-8-sig")
            yield from io.TextIOWrapper(raw, encoding, "surrogateescape" if encoding == "utf-8-sig" else "strict")
    except OSError as error:
        raise TandemError(f"cannot read {quote(str(path))}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise TandemError(f"{quote(str(path))} starts as UTF-16 but does not go on so: {error.reason}") from None


def _fields(text: str) -> dict[str, Any]:
    try:
        text.encode()
        fields = json.loads(text, object_pairs_hook=_unique)
    except UnicodeEncodeError as error:
        raise ValueError(f"is not UTF-8 at column {error.start + 1}: save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"must be one JSON object: {error.msg} at column {error.colno} (got {quote(text)})") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    if not isinstance(fields, dict):
        raise ValueError(f'must be one JSON object, like {{"prompt": "..."}} (got {quote(text)})')
    return fields


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"has the key {quote(Counter(key for key, _ in pairs).most_common(1)[0][0])} twice")
    return fields


class Results:
    """A file that is only ever appended to, a whole line at a time, by one process."""

    def __init__(self, path: Path) -> None:
        self._name = quote(str(path))
        self.failed: dict[str, bool] = {}  # by key, whether its latest record is an error
        try:
            if path.exists() and not path.is_file():
                raise TandemError(f"{self._name} is not a regular file: name another with --output")
            self._file = path.open("a+b")
        except OSError as error:
            raise TandemError(f"cannot write {self._name}: {error.strerror}") from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._recover()
        except BlockingIOError:
            self._file.close()
            raise TandemError(f"another `tandem batch` is writing {self._name}") from None
        except BaseException:
            self._file.close()
            raise

    def add(self, line: Line, outcome: dict[str, Any]) -> None:
        record = {"format": FORMAT, "key": line.key, "line": line.number}
        if "custom_id" not in outcome:
            record["request_id"] = name if isinstance(name := line.fields.get("request_id"), str) else ""
        data = as_json(record | outcome).encode() + b"\n"
        try:
            while data:
                data = data[os.write(self._file.fileno(), data) :]
            os.fsync(self._file)
        except OSError as error:
            raise TandemError(f"cannot write {self._name}: {error.strerror}; run again to go on") from None
        self.failed[line.key] = outcome.get("error") is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _recover(self) -> None:
        """Read the records, and drop a last line that a kill cut short. Any other bad line is an error."""
        self._file.seek(0)
        end = 0
        for number, data in enumerate(self._file, start=1):
            is_whole = data.endswith(b"\n")
            try:
                if data.strip():
                    self._note(json.loads(data), number)
            except (ValueError, KeyError, TypeError, RecursionError):
                if is_whole or not _START.startswith(data.rstrip(b"\0")[: len(_START)]):
                    raise TandemError(
                        f"line {number} of {self._name} is not a result of `tandem batch`: "
                        "remove that line, or name another file with --output"
                    ) from None
                self._file.truncate(end)
                return
            end += len(data)
            if not is_whole:
                os.write(self._file.fileno(), b"\n")
                return

    def _note(self, record: dict[str, Any], number: int) -> None:
        key = record["key"]
        if record["format"] != FORMAT:
            raise TandemError(f"line {number} of {self._name} has format {quote(record['format'])}: upgrade Tandem")
        self.failed[key] = record.get("error") is not None
