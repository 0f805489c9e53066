"""Counts a body's values before it is parsed. A parser holds the GIL, and takes up to 100 bytes for a value of two."""

from typing import Any

from google.protobuf.message import Message

from tandem.workers import limits
from tandem.workers.errors import InvalidRequest

_LENGTH_DELIMITED = 2
_CONTINUATIONS = bytes(range(128, 256))  # all but the last byte of a varint
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


class JsonCounter:
    """Takes a body chunk by chunk. It checks no syntax."""

    def __init__(self) -> None:
        self.values = 0
        self._in_string = 0
        self._backslash = b""

    def feed(self, chunk: bytes) -> None:
        text = (self._backslash + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        parts = text.split(b'"')
        self.values += sum(map(b"".join(parts[self._in_string :: 2]).count, (b",", b"[", b"{")))
        self._in_string ^= (len(parts) - 1) % 2
        self._backslash = b"\\" if text.endswith(b"\\") else b""
        if self.values > limits.MAX_BODY_VALUES:
            raise InvalidRequest(f"the body must hold at most {limits.MAX_BODY_VALUES} JSON values")


def count_proto_values(data: bytes, kind: type[Message]) -> int:
    """Raises `InvalidRequest` beyond the limit. What is malformed is left for the parser to refuse."""
    values = _count_fields(data, 0, len(data), kind.DESCRIPTOR, limits.MAX_BODY_VALUES)
    if values > limits.MAX_BODY_VALUES:
        raise InvalidRequest(f"the message must hold at most {limits.MAX_BODY_VALUES} values")
    return values


def _count_fields(data: bytes, at: int, end: int, descriptor: Any, most: int) -> int:
    """It stops once they are more than `most`. No request's message holds one of its own type, so depth is bounded."""
    fields = 0
    while at < end and fields <= most:
        fields += 1
        tag, at = _varint(data, at)
        if tag & 7 == _LENGTH_DELIMITED:
            length, at = _varint(data, at)
            field = length and descriptor.fields_by_number.get(min(tag >> 3, 2**29))
            if field and field.message_type:
                fields += _count_fields(data, at, min(end, at + length), field.message_type, most - fields)
            elif field and field.is_packed:
                fields += len(data[at : min(end, at + length)].translate(None, _CONTINUATIONS))
            at += length
        else:
            at = _varint(data, at)[1] if tag & 7 == 0 else at + _FIXED_BYTES.get(tag & 7, 0)
    return fields


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and the position after it."""
    if at < len(data) and data[at] < 128:
        return data[at], at + 1
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    return value, at + 10
