"""A GGUF file, or the parts of a split one, as a checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf
import numpy as np

from tandem.workers.checkpoint.gguf.config import config_values
from tandem.workers.checkpoint.gguf.header import Damaged, Header, Unsupported, read_header
from tandem.workers.checkpoint.gguf.names import ROPE_FACTORS, views_of
from tandem.workers.checkpoint.gguf.parts import parts_of
from tandem.workers.checkpoint.gguf.tokenizer import StoredVocabulary, build_tokenizer
from tandem.workers.checkpoint.hf_types import PreTrainedConfig, PreTrainedTokenizerBase
from tandem.workers.errors import StartupError, one_line, quote

if TYPE_CHECKING:
    from tandem.workers.checkpoint.gguf.weights import GgufWeights

log = logging.getLogger(__name__)

# Each sampling default: its key after "general.sampling.", and the range in which it means something.
SAMPLING = {
    "temperature": ("temp", 0, 100),
    "top_k": ("top_k", 1, 2**31),
    "top_p": ("top_p", 1e-6, 1),
    "min_p": ("min_p", 0, 1),
    "repetition_penalty": ("penalty_repeat", 1e-6, 100),
}


class GgufCheckpoint:
    """Opening it checks all that its header says, and reads no weight."""

    def __init__(self, name: str, path: Path, *, whole: bool = True) -> None:
        self.name, self.path = name, path
        with self._refusing():
            self._header = _join([path.with_name(part) for part in parts_of(path.name)], whole)
            self.config = _config(config_values(self._header))
            self._views = views_of(self._header.tensors, self.config)
            _check_types(self._header)
            self._vocabulary = StoredVocabulary.read(self._header.metadata)
            if len(self._vocabulary.tokens) != self.config.vocab_size:
                raise Damaged(f"it has {len(self._vocabulary.tokens)} tokens and {self.config.vocab_size} embeddings")

    def tokenizer(self) -> PreTrainedTokenizerBase:
        with self._refusing():
            return build_tokenizer(self._vocabulary, self._header.metadata)

    def generation_config(self) -> dict[str, Any]:
        found: dict[str, Any] = {"eos_token_id": self._vocabulary.end_token_ids()}
        for name, (key, least, most) in SAMPLING.items():
            value = self._header.metadata.get(f"general.sampling.{key}")
            if isinstance(value, int | float) and least <= value <= most:
                found[name] = int(value) if name == "top_k" else round(value, 6)  # it was stored as a float32
        return found

    def weights(self) -> GgufWeights:
        from tandem.workers.checkpoint.gguf.weights import GgufWeights

        with self._refusing():
            weights = GgufWeights(self.name, self._views)
        if ROPE_FACTORS in weights:
            self.config.rope_frequency_factors = weights.read(ROPE_FACTORS, self.config.head_dim // 2).tolist()
        if cost := weights.widening():
            _warn_once(cost)
        return weights

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        model = f"model {quote(self.name)}"
        try:
            yield
        except Damaged as error:
            raise StartupError(f"{model} is damaged: {error}; download it again") from None
        except Unsupported as error:
            raise StartupError(f"{model} is not supported: {error}; see docs/gguf.md") from None
        except OSError as error:
            raise StartupError(f"{model} cannot be read: {error.strerror} ({quote(error.filename)})") from None


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _join(paths: list[Path], whole: bool) -> Header:
    """The first part has the metadata, and each has some of the tensors."""
    headers = [read_header(path, whole=whole) for path in paths]
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        number, count = header.metadata.get("split.no", 0), header.metadata.get("split.count") or 1
        if (number, count) != (index, len(paths)):
            raise Unsupported(
                f"{quote(path.name)} is one of {quote(count)} parts, and not the one that its name says: "
                "their names must end as in -00001-of-00003.gguf"
            )
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    if len(tensors) != sum(len(header.tensors) for header in headers):
        raise Damaged("two of its parts have the same tensor")
    return Header(headers[0].metadata, tensors)


def _check_types(header: Header) -> None:
    for kind in {tensor.type for tensor in header.tensors.values()}:
        try:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
        except NotImplementedError:
            raise Unsupported(f"it has tensors of type {kind.name}, which the gguf package cannot read") from None


def _config(values: dict[str, Any]) -> PreTrainedConfig:
    from transformers import AutoConfig

    try:
        return AutoConfig.for_model(**values)
    except Exception as error:  # transformers has no one type for values that it refuses
        raise Unsupported(f"transformers refuses its sizes ({one_line(error)})") from None
