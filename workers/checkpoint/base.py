"""What a checkpoint gives, whether it is a folder of safetensors or a GGUF file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tandem.workers.checkpoint.eagle import HeadConfig, head_settings
from tandem.workers.checkpoint.folder import FolderCheckpoint
from tandem.workers.checkpoint.hf_types import PreTrainedConfig, PreTrainedTokenizerBase
from tandem.workers.checkpoint.hub import locate
from tandem.workers.errors import StartupError, quote

if TYPE_CHECKING:
    import torch

    from tandem.workers.checkpoint.quantized import Weight


class StoredWeights(Protocol):
    """A checkpoint's tensors, under their names in transformers."""

    name: str
    shapes: dict[str, tuple[int, ...]]  # of every tensor; a quantized one's ends in [outputs, inputs]
    parameters: int
    stored_bytes: int  # in memory, without rounding

    @property
    def dtype(self) -> torch.dtype: ...

    def __contains__(self, key: str) -> bool: ...

    def read(self, key: str, *shape: int) -> torch.Tensor: ...

    def read_weight(self, key: str, *shape: int) -> Weight: ...


class Checkpoint(Protocol):
    """Whatever is wrong with its files is a `StartupError`."""

    name: str  # as the user gave it
    path: Path
    config: PreTrainedConfig

    def tokenizer(self) -> PreTrainedTokenizerBase: ...

    def generation_config(self) -> dict[str, Any]:
        """End tokens and sampling defaults, under their keys in generation_config.json."""

    def weights(self) -> StoredWeights: ...


def open_checkpoint(name: str, revision: str | None = None, *, weights: bool = True) -> Checkpoint:
    """Without `weights`, none are downloaded, and none may be read."""
    files = locate(name, revision, weights=weights)
    if files.path.is_dir():
        if head_settings(files.path):
            raise StartupError(f"model {quote(name)} is a draft head, not a whole model: give it as --draft")
        return FolderCheckpoint(name, files.path)
    from tandem.workers.checkpoint.gguf.checkpoint import GgufCheckpoint

    return GgufCheckpoint(name, files.path, whole=files.has_weights)


def open_head(name: str | None) -> HeadConfig | None:
    """The config of a draft that is an EAGLE-3 head, and None for any other. No weights are downloaded."""
    settings = head_settings(locate(name, weights=False).path) if name else None
    return HeadConfig.parse(name, settings) if name and settings else None
