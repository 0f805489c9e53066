"""The bytes that each token stands for, as the tokenizer's decoder writes it."""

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
_BEFORE = "a"  # any token after which another is decoded as it is in the middle of a text


class TokenBytes:
    """Each token's bytes, computed on first use. An id past the tokenizer's last has none."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._added = self._backend.get_added_tokens_decoder()
        self._cache: list[bytes | None] = [None] * vocab_size
        self._decoder = self._backend.decoder
        kinds = {step["type"] for step in _steps(self._decoder)}
        self._byte_level = "ByteLevel" in kinds
        self._byte_fallback = "ByteFallback" in kinds
        # SentencePiece and WordPiece put a space before each word, which decoding removes from the first.
        words = [
            "a",
            "\u2581a",
            *(step["replacement"] + "a" for step in _steps(self._decoder) if "replacement" in step),
        ]
        self.adds_prefix_space = any(self._within_text(word) == " " + self._join([word]) for word in words)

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
        if not name or (token_id in self._added and self._added[token_id].special):
            return name.encode()
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        return self._within_text(name).encode()

    def _within_text(self, name: str) -> str:
        return self._join([_BEFORE, name]).removeprefix(_BEFORE)

    def _join(self, names: list[str]) -> str:
        return str(self._decoder.decode(names)) if self._decoder else " ".join(names)


def unsupported_decoder(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """The step of its decoder, if any, that lets a token's text depend on its neighbours. Streams cannot follow it."""
    steps, is_fused = _steps(tokenizer.backend_tokenizer.decoder), False
    for step in steps:
        kind = step["type"]
        if kind == "Strip":  # of the whole text's first space, or of each token
            follows = not is_fused or (step["content"], step["start"], step["stop"]) == (" ", 1, 0)
        elif kind == "Replace":
            follows = not is_fused or len(step["pattern"].get("String", "")) == 1
        elif kind == "ByteLevel":
            follows = all(each["type"] in ("ByteLevel", "Fuse") for each in steps)
        else:
            follows = kind in ("ByteFallback", "Fuse", "Metaspace", "WordPiece")
        if not follows:
            return str(kind)
        is_fused |= kind == "Fuse"
    return None


def _steps(decoder: Any) -> list[dict[str, Any]]:
    def flat(step: dict[str, Any]) -> list[dict[str, Any]]:
        return [each for inner in step["decoders"] for each in flat(inner)] if "decoders" in step else [step]

    return flat(json.loads(decoder.__getstate__())) if decoder else []
