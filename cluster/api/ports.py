"""What the gRPC and HTTP servers need in order to listen."""

import os
import socket
import ssl
from dataclasses import dataclass, field

from tandem.cluster.settings import Settings
from tandem.workers.errors import StartupError

BACKLOG = 4096


@dataclass(frozen=True, slots=True)
class Tls:
    cert: bytes
    key: bytes = field(repr=False)

    @classmethod
    def load(cls, settings: Settings) -> "Tls | None":
        cert, key = settings.tls_cert, settings.tls_key
        if not (cert and key):
            return None
        try:
            tls = cls(cert.read_bytes(), key.read_bytes())
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password=lambda: "")
        except ssl.SSLError:
            raise StartupError(
                f"tls_cert {cert} and tls_key {key} must be a PEM certificate and its own key, with no passphrase"
            ) from None
        except OSError as error:
            raise StartupError(f"TLS file {error.filename} cannot be read: {error.strerror}") from None
        return tls


def join_host(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def cannot_listen(host: str, port: int, flag: str, cause: str) -> StartupError:
    return StartupError(f"cannot listen on {join_host(host, port)} ({cause}): choose another {flag} or --host")


def listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host.strip("[]"), port), family=family, backlog=BACKLOG, dualstack_ipv6=host.strip("[]") == "::"
        )
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "no such host on this machine"
        raise cannot_listen(host, port, flag, cause.lower()) from None
    # Connections inherit it. asyncio sets it only on sockets that it has made itself; without it tokens are delayed.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
