"""Where a client connects, with what, and what a failed call raises."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from tandem.cluster import wire
from tandem.workers import errors

DEFAULT_SERVER = "127.0.0.1:50051"
_LOOPBACK = re.compile(r"(localhost|127\.\d+\.\d+\.\d+|\[::1\]):\d+")
_NOT_REACHED = ("failed to connect", "errors resolving", "DNS resolution failed", "address lookup failed")


class Endpoint:
    """One server, and how to call it."""

    def __init__(self, address: str | None, api_key: str | None, timeout: float | None, tls: bool | str | Path) -> None:
        self.address = address or os.environ.get("TANDEM_SERVER") or DEFAULT_SERVER
        if self.address.startswith(("http://", "https://")):
            raise errors.TandemError(
                f"give the gRPC host and port, like {DEFAULT_SERVER} (got {errors.quote(self.address)})"
            )
        key = (api_key or os.environ.get("TANDEM_API_KEY") or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise errors.Unauthenticated("the API key must be printable ASCII")
        self.call: dict[str, Any] = {"timeout": timeout, "metadata": [("authorization", f"Bearer {key}")] * bool(key)}
        self._credentials = _credentials(tls) if tls else None

    def channel(self, api: Any) -> Any:
        """A channel of `grpc` or of `grpc.aio`. It connects at its first call."""
        options = [
            *wire.CHANNEL_OPTIONS,
            ("grpc.keepalive_time_ms", 30_000),  # so that a stream notices a server that vanished
            ("grpc.max_reconnect_backoff_ms", 2_000),
            ("grpc.use_local_subchannel_pool", 1),  # a new client inherits no other's back-off
            ("grpc.enable_http_proxy", int(not _LOOPBACK.fullmatch(self.address))),
        ]
        if self._credentials:
            return api.secure_channel(self.address, self._credentials, options)
        return api.insecure_channel(self.address, options)

    @contextmanager
    def translated(self) -> Iterator[None]:
        """Raise gRPC's errors as Tandem's."""
        try:
            yield
        except grpc.RpcError as error:
            raise self._translate(error) from error

    def _translate(self, error: grpc.RpcError) -> errors.RequestError:
        code, details = error.code().name, error.details() or ""
        pairs: Any = error.trailing_metadata() or ()
        metadata = {key: value for key, value in pairs if key.startswith("tandem-")}
        if code == "UNAVAILABLE" and any(sign in details for sign in _NOT_REACHED):
            if re.search("ssl|tls|handshake|socket closed|connection reset", details, re.IGNORECASE):
                cause = details.rpartition("last error: ")[2]
                return errors.Unavailable(f"cannot talk to {self.address}: check the port and TLS settings ({cause})")
            return errors.Unavailable(f"no server answers at {self.address}: start one with `tandem serve`")
        if code == "RESOURCE_EXHAUSTED" and "larger than max" in details:
            return errors.InvalidRequest(f"the request is too large: {details}")  # trying again would not help
        if code == "INTERNAL" and details.startswith("processor ") and not metadata:  # from release 0.1.0
            return errors.ProcessorError(details)
        return wire.error_from_code(code, details or code, metadata)


def _credentials(tls: bool | str | Path) -> grpc.ChannelCredentials:
    try:
        return grpc.ssl_channel_credentials(None if isinstance(tls, bool) else Path(tls).read_bytes())
    except OSError as error:
        raise errors.TandemError(f"cannot read the certificate {errors.quote(str(tls))}: {error.strerror}") from None
