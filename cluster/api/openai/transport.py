"""The part of the HTTP transport that chat and plain completions use."""

from tandem.cluster.api.http.transport import EventStream, event, large_json, read_body, while_connected

__all__ = ["EventStream", "event", "large_json", "read_body", "while_connected"]
