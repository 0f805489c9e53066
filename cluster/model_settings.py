"""The models of a deployment and the settings of each: all that a live change can alter."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, ValidationError, field_validator, model_validator

from tandem.cluster.engine_class import DEFAULT_ENGINE
from tandem.workers.checkpoint.hub import is_local
from tandem.workers.config import EngineConfig, model_flag, worker_flag
from tandem.workers.errors import StartupError, explain, quote
from tandem.workers.limits import MAX_MODEL_CHARS

MOST_MODELS = 64
CHANGE_TIMEOUT = 1800.0  # seconds for a change's workers to be ready, downloads included
# The router alone acts on these, so a model keeps its workers when they change.
RESIZABLE = frozenset({"workers", "max_workers", "max_queue", "outage_timeout", "scale_up_after", "scale_down_after"})
_WHICH_MODEL = ("model", "revision", "served_model_name", "models")

Seconds = Annotated[float, Field(ge=0, le=10**7)]
Timeout = Annotated[float, Field(ge=1, le=10**7)]
Spec = dict[str, Any]  # one model's settings as JSON, which mean the same in every process


class ModelSettings(EngineConfig):
    """What each model of a deployment has for itself."""

    model_config = ConfigDict(allow_inf_nan=False)

    engine: str = model_flag(DEFAULT_ENGINE, "An engine of your own. Default: Tandem's.", metavar="MODULE:CLASS")

    workers: int | None = worker_flag(None, "The fewest. Default: 1, or one per GPU of this machine.", ge=1, le=4096)
    max_workers: int | None = worker_flag(None, "Scale up to this many with the queue.", ge=1, le=4096)
    worker_gpus: float = worker_flag(1.0, "The part of a GPU that each gets.", ge=0.01, le=1)
    max_queue: int = worker_flag(1024, "Most requests that wait for a worker.", ge=0)
    heartbeat_timeout: Timeout = worker_flag(15.0, "Replace a worker that is silent this long.", metavar="S")
    step_timeout: Timeout = worker_flag(120.0, "The longest step.", metavar="S")
    outage_timeout: Timeout = worker_flag(600.0, "Longest wait with no worker.", metavar="S")
    scale_up_after: Seconds = worker_flag(5.0, "Add a worker once requests have queued this long.", metavar="S")
    scale_down_after: Seconds = worker_flag(300.0, "Remove a worker that is spare this long.", metavar="S")

    @field_validator("device", "quantize", mode="before")
    @classmethod
    def _lower(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        if self.max_workers and self.max_workers < (self.workers or 1):
            raise ValueError(f"max_workers: must be at least workers, {self.workers} (got {self.max_workers})")
        return self

    def spec(self) -> Spec:
        """A path is given in full, since workers and other gateways start in other folders."""
        spec = self.model_dump(mode="json", include=set(ModelSettings.model_fields))
        for name, source in (("model", self.model), ("draft", self.draft_model), ("chat_template", self.chat_template)):
            if source and is_local(source):
                spec[name] = os.path.abspath(os.path.expanduser(source))
        return spec if "memory_share" in self.model_fields_set else spec | {"memory_share": None}

    @classmethod
    def of_spec(cls, spec: Mapping[str, Any]) -> Self:
        return cls.model_validate({name: value for name, value in spec.items() if value is not None})


class FleetSettings(ModelSettings):
    """One model, or several under `models`. The settings of one are then the defaults of each."""

    served_model_name: str | None = model_flag(None, "What requests call it. Default: --model.", metavar="NAME")
    models: dict[str, dict[str, Any]] | None = None

    @classmethod
    def for_change(cls, from_file: Mapping[str, Any], flags: Mapping[str, Any]) -> "FleetSettings":
        """A file's models, with the `flags` of the deployment's first gateway for what the file leaves out."""
        values = {name: value for name, value in from_file.items() if name in FleetSettings.model_fields}
        if "models" in values:
            flags = {name: value for name, value in flags.items() if name not in _WHICH_MODEL}
        elif "model" in values:
            flags = {name: value for name, value in flags.items() if name not in ("revision", "models")}
        try:
            return FleetSettings.model_validate({**flags, **values})
        except ValidationError as error:
            raise StartupError(explain(error)) from None

    @property
    def names_a_model(self) -> bool:
        return bool(self.models) or "model" in self.model_fields_set

    def served(self) -> dict[str, ModelSettings]:
        """The models by name. The first is the one for requests that name none."""
        defaults = self.model_dump(include=self.model_fields_set & ModelSettings.model_fields.keys())
        if self.models is None:
            return {self.served_model_name or self.model: ModelSettings.of_spec(defaults)}
        return {name: _entry(name, defaults | own) for name, own in self.models.items()}

    def specs(self) -> dict[str, Spec]:
        """What all gateways of one deployment must agree on."""
        return {name: model.spec() for name, model in self.served().items()}

    @model_validator(mode="after")
    def _check_models(self) -> Self:
        if self.served_model_name is not None:
            _check_name("served_model_name", self.served_model_name)
        if self.models is None:
            return self
        if not 1 <= len(self.models) <= MOST_MODELS:
            raise ValueError(f"models: must hold 1 to {MOST_MODELS} models (got {len(self.models)})")
        if self.served_model_name:
            raise ValueError("served_model_name: each key under models is a name already: remove one of the two")
        if "model" in self.model_fields_set and all("model" in own for own in self.models.values()):
            raise ValueError(f"model: {quote(self.model)} would not be served: list it under models, or remove it")
        for name in self.models:
            _check_name("models", name)
        self.served()
        return self


def _entry(name: str, values: Mapping[str, Any]) -> ModelSettings:
    if not values.get("model"):
        raise ValueError(f"models.{name}: needs a model, which is a hub id, a folder or a GGUF file")
    try:
        return ModelSettings.of_spec(values)
    except ValidationError as error:
        raise ValueError(explain(error, f"models.{name}")) from None


def _check_name(field: str, name: str) -> None:
    if not (0 < len(name) <= MAX_MODEL_CHARS and name.isprintable() and name == name.strip()):
        raise ValueError(
            f"{field}: a name is 1 to {MAX_MODEL_CHARS} printable characters, with no space at an end "
            f"(got {quote(name)})"
        )
