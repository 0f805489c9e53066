"""Everything that `tandem serve` can be told: by flag, else by `TANDEM_*` variable, else by YAML file."""

import ipaddress
import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError

from tandem.cluster.model_settings import FleetSettings, ModelSettings, Seconds
from tandem.cluster.settings_file import read_settings
from tandem.workers.config import EngineConfig
from tandem.workers.errors import StartupError, explain, quote
from tandem.workers.fields import FlagGroup

PREFIX = "TANDEM_"

Port = Annotated[int, Field(ge=0, le=65535)]
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:\d{1,5})?")
_COLLECTOR = re.compile(r"https?://[^\s/@]+(/\S*)?|grpc://[^\s/@]+/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_ports, _ray = FlagGroup("Ports"), FlagGroup("Ray")


class GatewaySettings(BaseModel):
    """What one gateway may choose for itself. All gateways of a deployment agree on the rest."""

    host: str = _ports("127.0.0.1", "Where to listen.", metavar="ADDRESS", min_length=1)
    port: Port = _ports(50051, "gRPC; 0 picks a free one.")
    http_port: Port = _ports(8000, "The HTTP APIs, probes and metrics.")
    api_key: SecretStr | None = _ports(None, "What clients must send. Safer as TANDEM_API_KEY.", metavar="KEY")
    api_key_file: Path | None = _ports(None, "A file that holds the key.", metavar="FILE")
    tls_cert: Path | None = _ports(None, "A PEM certificate chain, for both ports.", metavar="FILE")
    tls_key: Path | None = _ports(None, "Its private key.", metavar="FILE")
    cors_origins: Annotated[tuple[str, ...] | None, NoDecode] = _ports(
        None, "Let web pages of this origin call the HTTP port; * is any. Default: none.", metavar="ORIGIN"
    )
    drain_delay: Seconds = _ports(0.0, "Keep accepting after SIGTERM. Default: 0.", metavar="S")
    drain_timeout: Seconds = _ports(60.0, "Then wait for streams.", metavar="S")
    log_level: Literal["debug", "info", "warning", "error"] = _ports(
        "info", "debug, info, warning or error.", metavar="LEVEL"
    )
    otlp_traces_endpoint: str | None = _ports(
        None, "Send OpenTelemetry traces to this collector. Default: no traces.", metavar="URL"
    )

    address: str | None = _ray(
        None, "A cluster to join. Default: a private Ray.", metavar="auto|HOST:PORT", min_length=1
    )
    name: str = _ray(
        "default", "Which deployment on that cluster.", metavar="NAME", pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$"
    )


class Settings(BaseSettings, GatewaySettings, FleetSettings):
    """Each field but `models` is a flag, a variable and a key of the file. See `docs/configuration.md`."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, extra="forbid", frozen=True, allow_inf_nan=False
    )

    @classmethod
    def load(cls, flags: Mapping[str, Any], file: Path | None = None) -> "Settings":
        """Flags that are None were not given. Any fault is a `StartupError`."""
        file = config_file(file)
        return cls.combine(flags, read_settings(file, cls.model_fields) if file else {})

    @classmethod
    def combine(cls, flags: Mapping[str, Any], from_file: Mapping[str, Any]) -> "Settings":
        values = {key: value for key, value in from_file.items() if not _has_variable(key)}
        values |= {key: value for key, value in flags.items() if value is not None}
        try:
            return cls(**values)
        except ValidationError as error:
            raise StartupError(explain(error)) from None
        except SettingsError as error:  # the two variables that hold JSON
            if '"models"' in str(error):
                raise StartupError(f'{PREFIX}MODELS must be JSON, such as {{"chat": {{"model": "ID"}}}}') from None
            raise StartupError(f'{PREFIX}PLUGINS must be JSON, such as {{"boost": "my_plugin:Boost"}}') from None

    @field_validator("log_level", mode="before")
    @classmethod
    def _lower_level(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @field_validator("api_key_file", "tls_cert", "tls_key")
    @classmethod
    def _expand(cls, path: Path | None) -> Path | None:
        return path and Path(os.path.expanduser(path))

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _read_origins(cls, given: object) -> object:
        if not isinstance(given, str | list | tuple):
            return given
        text = given if isinstance(given, str) else ",".join(map(str, given))
        return tuple(map(_origin, text.replace(",", " ").split())) or None

    @field_validator("otlp_traces_endpoint")
    @classmethod
    def _check_collector(cls, url: str | None) -> str | None:
        if url is not None and not _COLLECTOR.fullmatch(url := url.strip()):
            raise ValueError("must be like http://HOST:4317 for OTLP/gRPC, or http://HOST:4318/v1/traces for OTLP/HTTP")
        return url

    @field_validator("address")
    @classmethod
    def _check_address(cls, address: str | None) -> str | None:
        if address and ("://" in address or (address != "auto" and not address.rpartition(":")[2].isdigit())):
            raise ValueError("must be 'auto' or the HOST:PORT of Ray's head, from a node of that cluster")
        return address

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.api_key is not None and self.api_key_file:
            raise ValueError("set at most one of api_key and api_key_file")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("set both of tls_cert and tls_key, or neither")
        if self.port and self.port == self.http_port:
            raise ValueError(f"http_port: must differ from port (got {self.port} for both)")
        return self

    def with_model(self, model: ModelSettings) -> "Settings":
        """One of the deployment's models, on this gateway's Ray."""
        given = {name: getattr(model, name) for name in model.model_fields_set}
        return Settings.model_construct(address=self.address, name=self.name, **given)

    def engine_config(self) -> EngineConfig:
        spec: dict[str, Any] = self.spec() | {"memory_share": self.memory_share}
        return EngineConfig(**{name: spec[name] for name in EngineConfig.model_fields})

    def outside_file(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        """The settings of models that came from `flags` or from variables, as JSON."""
        values = self.model_dump(mode="json", include=set(FleetSettings.model_fields)) | self.spec()
        values["model"] = self.model  # as it was typed, since it may be the model's name too
        return {name: value for name, value in values.items() if flags.get(name) is not None or _has_variable(name)}

    def read_api_key(self) -> str | None:
        """The key that clients must send, if there is one. No message ever holds it."""
        if self.api_key_file:
            try:
                key = self.api_key_file.read_text(encoding="utf-8-sig", errors="replace").strip()
            except OSError as error:
                raise StartupError(f"api_key_file {self.api_key_file} cannot be read: {error.strerror}") from None
        elif self.api_key is not None:
            key = self.api_key.get_secret_value().strip()
        else:
            for name, value in os.environ.items():  # as a template leaves it when its secret is missing
                if name.upper() in (f"{PREFIX}API_KEY", f"{PREFIX}API_KEY_FILE") and not value:
                    raise StartupError(f"{name} is empty: give it a value, or unset it to serve without a key")
            return None
        if not (key and key.isascii() and key.isprintable()):
            raise StartupError("the API key must be one line of printable ASCII, and not empty: it travels in a header")
        return key

    def warnings(self) -> list[str]:
        """What is allowed, but probably not meant."""
        found = []
        known = [name.upper() for name in (*type(self).model_fields, "config")]
        for variable in sorted(os.environ):
            name = variable.removeprefix(PREFIX)
            if name != variable and name not in known and (near := get_close_matches(name, known, 1, 0.8)):
                found.append(f"{quote(variable)} is not a setting and has no effect: did you mean {PREFIX}{near[0]}?")
        keyed = self.api_key is not None or self.api_key_file
        if "*" in (self.cors_origins or ()) and not keyed:
            found.append("cors_origins has * and there is NO API KEY: any web page that you open can use this server")
        if not _is_loopback(self.host) and not keyed:
            exposed = "" if self.tls_cert else " AND NO TLS"
            found.append(f"LISTENING ON {self.host} WITH NO API KEY{exposed}: anyone who can reach it can use it")
        elif not _is_loopback(self.host) and not self.tls_cert:
            found.append(f"listening on {self.host} without TLS: the API key and all text travel unencrypted")
        return found


def config_file(flag: Path | None) -> Path | None:
    return flag or (Path(name) if (name := os.environ.get(f"{PREFIX}CONFIG")) else None)


def _has_variable(setting: str) -> bool:
    return any(value and name.upper() == PREFIX + setting.upper() for name, value in os.environ.items())


def _origin(given: str) -> str:
    """As a browser writes it in its `Origin` header, with which it is compared letter by letter."""
    origin = given.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise ValueError("each must be * or like https://example.com or http://localhost:3000, with no path or pattern")
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
