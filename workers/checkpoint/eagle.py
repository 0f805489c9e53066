"""The config of an EAGLE-3 head, and whether it fits a target.

The `speculators` package nests the decoder layer's config in the head's. EAGLE's own code, SpecForge and ModelOpt write
one flat config.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError, model_validator

from tandem.workers.checkpoint.hf_types import PreTrainedConfig
from tandem.workers.errors import StartupError, explain, one_line, quote

LAYER_TYPES = ("llama", "qwen3")


class _Verifier(BaseModel):
    name_or_path: str | None = None
    architectures: list[str] | None = None


class _Speculators(BaseModel):
    verifier: _Verifier = _Verifier()


class _EagleConfig(BaseModel):
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt] | None = None  # these name layers by their outputs
    norm_before_fc: bool = False
    use_aux_hidden_state: Literal[True] = True
    use_input_layernorm_in_first_layer: Literal[True] = True
    use_last_layernorm: Literal[True] = True
    use_mtp_layernorm: Literal[False] = False


class HeadOptions(BaseModel):
    """What a head's config.json has besides its decoder layer's settings."""

    speculators_model_type: Literal["eagle3"] = "eagle3"
    speculators_config: _Speculators | None = None
    eagle_config: _EagleConfig = _EagleConfig()
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt] | None = None  # these name layers by their inputs
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    embed_requires_grad: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # one norm over all the target's states
    fc_norm: bool = False  # a norm for each
    norm_output: bool = False  # the next depth reads the state after the last norm

    @model_validator(mode="after")
    def _has_one_norm_before_fc(self) -> Self:
        self.norm_before_fc |= self.eagle_config.norm_before_fc
        if self.norm_before_fc and self.fc_norm:
            raise ValueError("it sets both norm_before_fc and fc_norm")
        return self


@dataclass(frozen=True)
class HeadConfig:
    name: str  # as the user gave it
    options: HeadOptions
    layer: PreTrainedConfig  # of its decoder layers; `vocab_size` is the target's

    @classmethod
    def parse(cls, name: str, settings: dict[str, Any]) -> Self:
        from transformers import AutoConfig

        try:
            options = HeadOptions.model_validate(settings)
            layer = dict(settings["transformer_layer_config"] if "speculators_model_type" in settings else settings)
            if (kind := layer.pop("model_type", "llama")) not in LAYER_TYPES:
                raise ValueError(f"its layer is {quote(kind)}, and not one of {', '.join(LAYER_TYPES)}")
            if "sliding_attention" in (rope := layer.get("rope_parameters") or {}):  # a set for each type of layer
                layer["rope_parameters"] = rope["sliding_attention"]
            return cls(name, options, AutoConfig.for_model(kind, **layer))
        except ValidationError as error:
            raise unsupported(name, explain(error)) from None
        except KeyError as error:
            raise unsupported(name, f"its config.json lacks {one_line(error)}") from None
        except Exception as error:  # transformers has no one type for a config that it cannot read
            raise unsupported(name, one_line(error)) from None

    @property
    def draft_vocab_size(self) -> int:
        return self.options.draft_vocab_size or self.layer.vocab_size

    @property
    def target_hidden_size(self) -> int:
        return self.options.target_hidden_size or self.layer.hidden_size

    def aux_layers(self, target: PreTrainedConfig) -> tuple[int, ...]:
        """The target's layers whose inputs it reads. One past the last layer stands for that layer's output.

        They ascend whatever the config's order, because that is how a target gave them in training.
        """
        options, count = self.options, target.get_text_config().num_hidden_layers
        after = [index + 1 for index in options.eagle_config.eagle_aux_hidden_state_layer_ids or ()]
        return tuple(sorted(options.eagle_aux_hidden_state_layer_ids or after or (2, count // 2, count - 3)))

    def check_target(self, name: str, target: PreTrainedConfig) -> None:
        """The names are not compared: a quantized copy of the target, or one in a folder, has another."""
        text, layers = target.get_text_config(), self.aux_layers(target)
        for what, own, given in (
            ("hidden size", self.target_hidden_size, text.hidden_size),
            ("vocabulary size", self.layer.vocab_size, text.vocab_size),
        ):
            if own != given:
                raise self.mismatch(name, f"it expects a {what} of {own}, and that has {given}")
        if layers[0] < 0 or layers[-1] > text.num_hidden_layers or len(set(layers)) < len(layers):
            reason = f"it reads the layers {quote(list(layers))}, which are not distinct layers among that one's"
            raise self.mismatch(name, f"{reason} {text.num_hidden_layers}")

    def check_class(self, name: str, target: PreTrainedConfig) -> None:
        """Models of two families can have the same sizes. Either config may leave its class unnamed."""
        made_for, given = self._verifier.architectures, target.architectures
        if made_for and given and not set(made_for) & set(given):
            raise self.mismatch(name, f"it was made for a {quote(made_for[0])}, and that is a {quote(given[0])}")

    @property
    def _verifier(self) -> _Verifier:
        return (self.options.speculators_config or _Speculators()).verifier

    def mismatch(self, target: str, reason: str) -> StartupError:
        made_for = self._verifier.name_or_path
        return StartupError(
            f"draft {quote(self.name)} is an EAGLE-3 head for another target than {quote(target)}: {reason}; "
            f"use it with {quote(made_for) if made_for else 'the model that it was trained on'}"
        )


def unsupported(name: str, reason: str) -> StartupError:
    return StartupError(f"draft {quote(name)} is not a supported EAGLE-3 head: {reason}; see docs/speculation.md")


def head_settings(folder: Path) -> dict[str, Any] | None:
    """The folder's config.json, if it is that of a head. Other speculators count, so that they are refused by name."""
    try:
        settings = dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):  # reported by whatever then reads it as a model
        return None
    is_named = "speculators_model_type" in settings or "eagle3" in str(settings.get("architectures")).lower()
    return settings if is_named or ("draft_vocab_size" in settings and settings.get("num_hidden_layers") == 1) else None
