"""A folder that transformers wrote, as a checkpoint."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tandem.workers.checkpoint.hf_types import PreTrainedConfig, PreTrainedTokenizerBase
from tandem.workers.checkpoint.text_model import text_config
from tandem.workers.errors import StartupError, one_line, quote

if TYPE_CHECKING:
    from tandem.workers.checkpoint.weights import Weights

SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}  # a model_type that transformers knows only under another name


class FolderCheckpoint:
    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        with self._refusing():
            self.config = text_config(_read_config(path))

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """As tokenizer.json has it. `AutoTokenizer` would build it anew from the class that the model names."""
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        loader = PreTrainedTokenizerFast if (self.path / "tokenizer.json").is_file() else AutoTokenizer
        with self._refusing():
            tokenizer = loader.from_pretrained(self.path, trust_remote_code=False, clean_up_tokenization_spaces=False)
        if not getattr(tokenizer, "is_fast", False):
            raise StartupError(f"model {quote(self.name)} needs a tokenizer.json: save its tokenizer with transformers")
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        for name in ("bos_token", "eos_token"):  # some files leave them to that class
            token_id = getattr(self.config.get_text_config(), f"{name}_id", None)
            unstated = name not in tokenizer.init_kwargs and getattr(tokenizer, name) is None
            if unstated and isinstance(token_id, int) and token_id in tokenizer.added_tokens_decoder:
                setattr(tokenizer, name, tokenizer.convert_ids_to_tokens(token_id))
        return tokenizer

    def generation_config(self) -> dict[str, Any]:
        path = self.path / "generation_config.json"
        with self._refusing():
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}

    def weights(self) -> Weights:
        from tandem.workers.checkpoint.weights import Weights

        return Weights(self.name, self.path)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # transformers has no one type for a folder that it cannot read
            raise StartupError(f"model {quote(self.name)} cannot be read: {one_line(error)}") from None


def _read_config(path: Path) -> PreTrainedConfig:
    from transformers import AutoConfig

    settings = json.loads((path / "config.json").read_bytes())
    if known := SAME_ARCHITECTURE.get(settings.pop("model_type", None)):
        return AutoConfig.for_model(known, **settings)
    return AutoConfig.from_pretrained(path, trust_remote_code=False)
