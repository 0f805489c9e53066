"""The bytes that each token stands for, for byte-level and SentencePiece tokenizers."""

import json
import re
from typing import Any

from tandem.workers.checkpoint.hf_types import PreTrainedTokenizerBase

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary writes the other bytes as the characters from U+0100 on, in order.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class TokenBytes:
    """Each token's bytes, computed on first use. An id past the tokenizer's last has none."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._added = self._backend.get_added_tokens_decoder()
        self._cache: list[bytes | None] = [None] * vocab_size
        decoder = self._backend.decoder
        steps = _steps(json.loads(decoder.__getstate__())) if decoder else []
        kinds = {step["type"] for step in steps}
        self._byte_level = "ByteLevel" in kinds
        self._byte_fallback = "ByteFallback" in kinds
        # SentencePiece starts a text with a prefix space, which decoding removes.
        prepends = any(step.get("prepend_scheme", "never") != "never" for step in steps)
        self.adds_prefix_space = prepends or "Strip" in kinds

    def token(self, token_id: int) -> bytes:
        """The token's bytes; for a special token, its name."""
        cached = self._cache[token_id]
        if cached is None:
            cached = self._cache[token_id] = self._decode(token_id)
        return cached

    def text(self, token_id: int) -> bytes:
        """What the token adds to an answer: a special token adds nothing."""
        added = self._added.get(token_id)
        return b"" if added is not None and added.special else self.token(token_id)

    def _decode(self, token_id: int) -> bytes:
        name: str = self._backend.id_to_token(token_id) or ""
        if self._byte_level:
            if token_id not in self._added and all(char in _BYTE_OF for char in name):
                return bytes(_BYTE_OF[char] for char in name)
            return name.encode()
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        return name.replace("\u2581", " ").encode()


def _steps(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    return [decoder, *(step for inner in decoder.get("decoders", ()) for step in _steps(inner))]
