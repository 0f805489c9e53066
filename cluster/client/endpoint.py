"""Where a client connects, with what, and what a failed call raises."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc

from tandem.cluster import wire
from tandem.workers import errors

DEFAULT_SERVER = "127.0.0.1:50051"
_LOOPBACK = re.compile(r"(localhost|127\.\d+\.\d+\.\d+|\[::1\]):\d+")
_NOT_REACHED = ("failed to connect", "errors resolving", "DNS resolution failed", "address lookup failed")
# A proxy that loses a gateway resets the stream, or ends it without a status.
_CUT_BY_PROXY = ("RST_STREAM", "Stream removed", "No status received")
_OWN_COMMAS = ("ipv4:", "ipv6:", "unix:")  # targets of gRPC's that are one address whatever they hold
# Of the addresses that one DNS name has, each new connection tries another first.
_SHUFFLE = '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}'


class Endpoint:
    """The gateways of one deployment, and how to call them."""

    def __init__(
        self,
        address: str | Sequence[str] | None,
        api_key: str | None,
        timeout: float | None,
        tls: bool | str | Path,
        resume_timeout: float,
        heartbeat_timeout: float,
    ) -> None:
        if address is None or address == "":
            address = os.environ.get("TANDEM_SERVER") or DEFAULT_SERVER
        self.addresses = _addresses(address)
        key = (api_key or os.environ.get("TANDEM_API_KEY") or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise errors.Unauthenticated("the API key must be printable ASCII")
        if not resume_timeout >= 0:
            raise errors.TandemError(f"resume_timeout must be at least 0 (got {errors.quote(resume_timeout)})")
        if not 3 <= heartbeat_timeout <= 10**6:
            raise errors.TandemError(f"heartbeat_timeout must be 3 to 1000000 (got {errors.quote(heartbeat_timeout)})")
        self.metadata = [("authorization", f"Bearer {key}")] * bool(key)
        self.timeout, self.resume_timeout = timeout, resume_timeout
        self._heartbeat_ms = int(1000 * heartbeat_timeout)
        self._credentials = _credentials(tls) if tls else None

    def channel(self, api: Any, address: str) -> Any:
        """A channel of `grpc` or of `grpc.aio`. It connects at its first call."""
        options = [
            *wire.CHANNEL_OPTIONS,
            # A gateway that is frozen or cut off closes no connection, so only a ping shows it.
            ("grpc.keepalive_time_ms", self._heartbeat_ms // 3),
            ("grpc.keepalive_timeout_ms", 2 * self._heartbeat_ms // 3),
            ("grpc.http2.ping_timeout_ms", 2 * self._heartbeat_ms // 3),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.min_reconnect_backoff_ms", self._heartbeat_ms),  # despite its name, the time that connecting gets
            ("grpc.max_reconnect_backoff_ms", 2_000),
            ("grpc.use_local_subchannel_pool", 1),  # a new channel shares no other's connection or back-off
            ("grpc.service_config", _SHUFFLE),
            ("grpc.enable_http_proxy", int(not _LOOPBACK.fullmatch(address))),
        ]
        if self._credentials:
            return api.secure_channel(address, self._credentials, options)
        return api.insecure_channel(address, options)

    def translate(self, error: grpc.RpcError, address: str) -> errors.RequestError:
        code, details, metadata = error.code().name, error.details() or "", _own_metadata(error)
        if was_not_reached(error):
            if re.search("ssl|tls|handshake|socket closed|connection reset", details, re.IGNORECASE):
                cause = details.rpartition("last error: ")[2]
                return errors.Unavailable(f"cannot talk to {address}: check the port and TLS settings ({cause})")
            return errors.Unavailable(
                f"no server answers at {' or '.join(self.addresses)}: start one with `tandem serve`"
            )
        if code == "RESOURCE_EXHAUSTED" and "larger than max" in details:
            return errors.InvalidRequest(f"the request is too large: {details}")  # trying again would not help
        if code == "INTERNAL" and details.startswith("processor ") and not metadata:  # from release 0.1.0
            return errors.ProcessorError(details)
        if was_cut_off(error):
            return errors.Unavailable(f"the connection to {address} was lost ({details or code})")
        return wire.error_from_code(code, details or code, metadata)


def was_not_reached(error: grpc.RpcError) -> bool:
    details = error.details() or ""
    return _is_from_transport(error, grpc.StatusCode.UNAVAILABLE) and any(sign in details for sign in _NOT_REACHED)


def was_cut_off(error: grpc.RpcError) -> bool:
    """Whether the call ended on its way, with no word from a gateway."""
    if _is_from_transport(error, grpc.StatusCode.INTERNAL, grpc.StatusCode.CANCELLED, grpc.StatusCode.UNKNOWN):
        return any(sign in (error.details() or "") for sign in _CUT_BY_PROXY)
    return _is_from_transport(error, grpc.StatusCode.UNAVAILABLE) and not was_not_reached(error)


def _is_from_transport(error: grpc.RpcError, *codes: grpc.StatusCode) -> bool:
    return error.code() in codes and not _own_metadata(error)


def _own_metadata(error: grpc.RpcError) -> dict[str, Any]:
    pairs: Any = error.trailing_metadata() or ()
    return {key: value for key, value in pairs if key.startswith("tandem-")}


def _addresses(given: str | Sequence[str]) -> list[str]:
    listed = ([given] if given.startswith(_OWN_COMMAS) else given.split(",")) if isinstance(given, str) else given
    addresses = [address for each in listed if (address := str(each).strip())]
    if not addresses or any(address.startswith(("http://", "https://")) for address in addresses):
        raise errors.TandemError(f"give the gRPC host and port, like {DEFAULT_SERVER} (got {errors.quote(given)})")
    return addresses


def _credentials(tls: bool | str | Path) -> grpc.ChannelCredentials:
    try:
        return grpc.ssl_channel_credentials(None if isinstance(tls, bool) else Path(tls).read_bytes())
    except OSError as error:
        raise errors.TandemError(f"cannot read the certificate {errors.quote(str(tls))}: {error.strerror}") from None
